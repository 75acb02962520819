"""The closed-form posterior under a conjugate prior."""

from torch.distributions import Distribution

from ppl_meta.errors import IncompatibleError
from ppl_meta.guides.base import Guide
from ppl_meta.models.distributions.normal_inverse_wishart import NormalInverseWishart
from ppl_meta.structures.gaussians import Gaussians, Support


class ConjugateGuide(Guide):
    """The conjugate update of the prior by each class's images. It is exact for generative likelihoods."""

    def forward(self, support: Support, prior: Distribution) -> Distribution:
        if isinstance(prior, NormalInverseWishart):
            return prior.condition_on_support(support)
        if moments := Gaussians.of(prior):
            return moments.times(support.product()).distribution()
        raise IncompatibleError(
            "The conjugate guide needs a diagonal Gaussian or a Wishart prior; got "
            f"{type(prior).__name__}. Use a variational guide, such as automatic or attention."
        )
