"""A Pyro model and guide over an embedded support set."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pyro import poutine
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import effectful
from torch import Tensor
from torch.distributions import Distribution

from ppl_meta.component.base import Part
from ppl_meta.errors import IncompatibleError
from ppl_meta.guides.automatic import AutomaticGuide
from ppl_meta.models.likelihoods.base import Likelihood
from ppl_meta.models.sites import EnumerationMessenger, Site, has_density, require_full_plate
from ppl_meta.models.structure import DEFAULT_STRUCTURE, ModelStructure
from ppl_meta.structures.gaussians import Prototypes, Support


@effectful(type="guide_input")
def get_guide_input(support: Support) -> Support:
    """Return `support` as the input of a guide. It is unchanged unless an effect handler replaces it."""
    return support


class GuideInputShiftMessenger(Messenger):
    """Shifts the embedding means that guides receive. The model's input is unchanged.

    Args:
        shift: The offset of each class, [task, class, latent], or None for no shift.
    """

    def __init__(self, shift: Tensor | None) -> None:
        super().__init__()
        self.shift = shift

    def _pyro_guide_input(self, msg: dict[str, Any]) -> None:
        if self.shift is not None:
            (support,) = msg["args"]
            msg["value"] = support._replace(loc=support.loc + self.shift[:, :, None])


def require_latent_event_shape(distribution: Distribution, support: Support, role: str) -> Distribution:
    """Return `distribution` after checking that its event shape is the embedding size of `support`.

    Raises:
        IncompatibleError: If it is not. `role`, such as "prior", names the component in the message.
    """
    shape = getattr(distribution, "event_shape", None)
    if shape != support.loc.shape[-1:]:
        actual = f"a {type(distribution).__name__}" if shape is None else f"event shape {list(shape)}"
        raise IncompatibleError(
            f"The {role} must give a distribution over prototypes, with event shape "
            f"[{support.loc.shape[-1]}]; it gave {actual}. Is a .to_event(1) missing?"
        )
    return distribution


class Program(Part):
    """The base class of an unscaled Pyro model with a guide for any subset of its latents.

    The automatic guide infers the remaining latents.
    """

    kind = "program"
    likelihood: Likelihood | None
    """An optional closed form that classifies queries from the guide's prototypes."""
    automatic: AutomaticGuide
    structure: ModelStructure = DEFAULT_STRUCTURE
    """The result of inspecting the model, which the learner sets when it is built."""
    autoguide_state: Any = None
    """The automatic guide's fit to one support set. If None, every run of the guide fits it."""
    inference_version = 2
    """The learner's setting of this name."""
    reads_unadapted = False
    side_size = 0

    def __init__(self) -> None:
        super().__init__()
        self.automatic = AutomaticGuide()

    @property
    def has_own_guide(self) -> bool:
        """Whether `guide` defines the posterior of the prototypes, instead of the automatic guide."""
        return True

    def build(self, latent: int) -> None:
        """Create the parameters for embeddings of size `latent`."""
        if self.likelihood is not None:
            self.likelihood.build(latent)

    def model(self, support: Support) -> None:
        """Run the Pyro model of `support`, the embedded support sets of a batch of tasks."""
        raise NotImplementedError

    def guide(self, support: Support) -> Prototypes | None:
        """Run the Pyro guide on `support`.

        Returns:
            The prototypes for a closed-form likelihood, or None to take them from the site "prototypes".
        """
        raise NotImplementedError

    def is_explained_by_likelihood(self) -> bool:
        """Return whether, by construction, a query depends on no latent other than the prototypes."""
        return False

    @contextmanager
    def left_to_automatic_guide(self) -> Iterator[None]:
        """Return a context in which the guide can run part of the model.

        Its unsampled continuous latents are passed to the automatic guide. Other sample sites are blocked.
        """

        def is_hidden(msg: Site) -> bool:
            require_full_plate(msg)
            return msg["type"] == "sample" and (msg["value"] is not None or not has_density(msg))

        with (
            poutine.infer_config(config_fn=lambda site: {"automatic": True}),
            poutine.block(hide_fn=is_hidden),
            EnumerationMessenger(self.structure.task_dim - 2),
        ):
            yield
