"""The base class of priors over prototypes."""

from pyro import poutine
from torch.distributions import Distribution

from ppl_meta.component.base import Part
from ppl_meta.models.overrides import is_method_stale
from ppl_meta.structures.gaussians import Support


class Prior(Part):
    """The base class of priors, which define p(prototypes).

    `forward` runs in the task plate, and may add latents and a class plate.
    """

    kind = "prior"
    reads_unadapted = False
    """Whether it needs `support.unadapted`, which can cost an additional encoder pass."""
    covers_unseen_classes = True
    """Whether it also applies to a class without support images, which a novelty score requires."""
    side_size = 0
    """The length of each class's vector in `support.side`, or 0 if the prior uses no side information."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # An inherited `guide` would return the base class's p(prototypes), and ignore the new `forward`.
        if cls.guide is not Prior.guide and is_method_stale(cls, "guide", "forward"):
            cls.guide = Prior.guide  # type: ignore[method-assign]

    def build(self, latent: int) -> None:
        """Create the parameters for prototypes of size `latent`."""

    def trains_at(self, shots: int) -> None:
        """Receive the number of `shots` of the training episodes, for a prior whose form depends on it."""

    def forward(self, support: Support) -> Distribution:
        """Return the prior of the prototypes.

        Args:
            support: The embedded support sets of a batch of tasks.

        Returns:
            A distribution with event shape [latent] and a batch shape that broadcasts to [task, class].
        """
        raise NotImplementedError

    def guide(self, support: Support) -> Distribution:
        """Sample the prior's own latents from an approximate posterior given `support`.

        Override this to define that posterior; otherwise the automatic guide infers the latents. A subclass
        that overrides `forward` does not inherit the override.

        Returns:
            p(prototypes) conditioned on the samples, with the shapes of `forward`.
        """
        with poutine.block(hide_types=["observe"]):
            return self(support)

    @property
    def has_guide(self) -> bool:
        """Whether the class overrides `guide`."""
        return type(self).guide is not Prior.guide
