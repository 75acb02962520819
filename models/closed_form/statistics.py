"""The sufficient statistics of a batch of support sets, and the model's hyperparameters."""

from typing import NamedTuple, Self

from torch import Tensor

from ppl_meta.structures.episode import SupportImages
from ppl_meta.structures.gaussians import Support


class ClassStatistics(NamedTuple):
    """The class means, the class sizes and the within-class scatter of a batch of support sets."""

    means: Tensor
    """[task, class, feature]: zero for a class with no image."""
    counts: Tensor
    """[task, class, 1]"""
    residuals: Tensor
    """[task, row, feature]: any rows whose outer products sum to the pooled within-class scatter."""

    @classmethod
    def from_support(cls, support: Support) -> Self:
        """Return the statistics of the embedding means of `support`."""
        means = support.class_mean(support.loc)
        residuals = (support.loc - means.unsqueeze(-2)).where(support.mask[..., None], 0).flatten(1, 2)
        return cls(means, support.counts, residuals if support.shots > 1 else residuals[:, :0])

    @classmethod
    def from_features(cls, support: SupportImages) -> Self:
        """Return the statistics of `support`, whose `images` are features, without padding the classes."""
        features, means = support.images, support.compute_class_means()
        labels = support.get_labels()[..., None]
        counts = support.get_class_sizes()[..., None].to(features)
        if support.slots.shape[2] == 1:
            return cls(means, counts, features[:, :0])
        class_means = means.gather(1, labels.clamp(min=0).expand_as(features))
        return cls(means, counts, (features - class_means) * (labels >= 0))


class Variances(NamedTuple):
    """The diagonals of the three prior mean covariances, each [..., task, 1, feature or 1]."""

    within: Tensor
    between: Tensor
    centre: Tensor

    @classmethod
    def from_log_scales(cls, log_scales: Tensor, variance: Tensor) -> Self:
        """Return the variances for `log_scales` [..., task, 1, 3] and the embedding's `variance`."""
        scale, between_ratio, center_ratio = log_scales.exp().split(1, -1)
        return cls(scale * variance, scale * between_ratio, scale * center_ratio)


class Hyperparameters(NamedTuple):
    """The hyperparameters of the two-covariance model."""

    variance: Tensor
    """[task or 1, 1, feature or 1]: the diagonal of W at a scale of 1, where B is the identity."""
    log_scale_loc: Tensor
    """[3]: the prior means of the logs of the overall scale, and of the ratios of B and the center to it."""
    log_scale_std: Tensor
    """[3]: their prior standard deviations."""
    df: Tensor
    """The inverse-Wishart prior's pseudo-count, in images."""
    dimensions: Tensor
    """The effective number of dimensions of the features."""
    is_centred: bool = False
    """Whether the support set's mean was subtracted, so that the center is uninformative about the scales."""

    def compute_likelihood_power(self, feature_count: int) -> Tensor:
        """Return the exponent, at most 1, that tempers a density to `dimensions` effective dimensions.

        Under an inverse-Wishart prior, an untempered density has 1 / (1 / `feature_count` + 1 / df).
        """
        return (self.dimensions * (1 / feature_count + 1 / self.df)).clamp(max=1)
