"""The base classes of guides."""

from torch import nn
from torch.distributions import Distribution

from ppl_meta.component.base import Part
from ppl_meta.errors import IncompatibleError
from ppl_meta.registry import resolve_builtin
from ppl_meta.structures.gaussians import Gaussians, Support


class Guide(Part):
    """The base class of guides, which map a support set to q(prototypes)."""

    kind = "guide"

    def build(self, latent: int) -> None:
        """Create the parameters for prototypes of size `latent`. The default builds the child guides."""
        for child in self.children():
            if isinstance(child, Guide):
                child.build(latent)

    def forward(self, support: Support, prior: Distribution) -> Distribution:
        """Return the approximate posterior of the prototypes.

        Args:
            support: The embedded support sets of a batch of tasks.
            prior: p(prototypes), conditioned on the samples of the prior's own latents.

        Returns:
            A distribution with `rsample`, batch shape [task, class] and event shape [latent].
        """
        raise NotImplementedError


class Refinement(Guide):
    """The base class of guides that transform the diagonal Gaussian of another guide.

    Args:
        start: The base guide. The default is the moment-matched guide, which depends on the prior.
    """

    def __init__(self, start: Guide | None = None) -> None:
        super().__init__()
        self.start: Guide = start or resolve_builtin("guide", "moment-matched")()
        if "start" in self.settings:
            self.settings["start"] = self.start

    def compute_initial_moments(self, support: Support, prior: Distribution) -> Gaussians:
        """Return the mean and variance [task, class, latent] of the base guide for `support` and `prior`.

        Raises:
            IncompatibleError: If the base guide does not return a diagonal Gaussian.
        """
        if moments := Gaussians.of(self.start(support, prior)):
            return moments
        raise IncompatibleError(
            f"{type(self).__name__} must start from a diagonal Gaussian, but "
            f"start={type(self.start).__name__} returned another distribution."
        )


def create_near_zero_linear(in_features: int, out_features: int) -> nn.Linear:
    """Return a linear layer from `in_features` to `out_features` whose initial output is near zero.

    Weights of exactly zero would block the gradient to the preceding layers.
    """
    layer = nn.Linear(in_features, out_features)
    nn.init.normal_(layer.weight, std=0.01 / in_features**0.5)
    nn.init.zeros_(layer.bias)
    return layer
