"""Layers that map an image's features to a diagonal Gaussian (Sun et al. 2021)."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ppl_meta.component.base import Part
from ppl_meta.component.settings import LayerWidth, NonNegativeFloat, PositiveFloat
from ppl_meta.models.encoders.vectors import REFERENCE_FEATURE_COUNT
from ppl_meta.structures.gaussians import Gaussians

_MIN_VARIANCE = 1e-6  # |b| can reach zero, in meta-training or in an inner step
_SQUARED_NORM_EPSILON = 0.1  # relative to the typical squared norm


class GaussianEmbedding(Part):
    """A linear layer that outputs a mean and a raw variance r. The variance is |w|·sigmoid(r) + |b|.

    Args:
        latent: The size of an embedding, and therefore of a prototype.
        spread: The initial value of w and of b.
        link: The function applied to r. "sigmoid-square" is sigmoid(r²), as printed in the paper.
    """

    kind = "embedding"
    rescales = True
    """If False, the default is not to rescale feature vectors and not to `standardise` the embeddings."""
    takes_raw_features = False
    """Whether it estimates the center and scale of the features itself, so that the encoder need not."""
    grid = 1, 1
    """The height and width of the encoder's feature map. The learner sets it before `build`."""

    def __init__(
        self,
        latent: LayerWidth = 64,
        spread: PositiveFloat = 4.0,
        link: Literal["sigmoid", "sigmoid-square"] = "sigmoid",
    ) -> None:
        super().__init__()
        self.latent, self.spread, self.link = latent, spread, link

    def build(self, features: int) -> None:
        """Create all parameters, for inputs of size `features`."""
        self.input_size = features
        self.build_layer(features)
        self.variance_range = nn.Parameter(torch.full((1,), self.spread))
        self.variance_floor = nn.Parameter(torch.full((1,), self.spread))

    def build_layer(self, features: int) -> None:
        """Create the parameters of `layer`, for inputs of size `features`."""
        linear = nn.Linear(features, 2 * self.latent)
        self.weight, self.bias = linear.weight, linear.bias

    def running_estimates(self, features: Tensor) -> dict[str, Tensor]:
        """Return the batch value of each running-mean buffer, from `features` [task, image, feature]."""
        return {}

    def layer(self, features: Tensor) -> tuple[Tensor, ...]:
        """Map `features` [task, image, feature] to the mean and the raw variance r [task, image, latent]."""
        return (features @ self.weight.to(features.dtype).mT + self.bias.unsqueeze(-2)).chunk(2, dim=-1)

    def forward(self, features: Tensor) -> Gaussians:
        """Embed a batch of features. Each parameter may have a leading task dimension.

        Args:
            features: The encoder's output, [task, image, feature].

        Returns:
            Gaussians of shape [task, image, latent].
        """
        loc, raw_var = self.layer(features)
        gate = torch.sigmoid(raw_var.square() if self.link == "sigmoid-square" else raw_var)
        var = self.variance_range.abs().unsqueeze(-2) * gate + self.variance_floor.abs().unsqueeze(-2)
        return Gaussians(loc, var.clamp(min=_MIN_VARIANCE).expand_as(loc))


class DirectionEmbedding(GaussianEmbedding):
    """An embedding without a projection: the mean is the direction of the features from a learned center.

    Args:
        length: The norm of every mean.
        spread: The initial scale of the variances, which all images share. They start at 1.5 times this
            value.
        running_centre: Whether the center is the running mean of the training features instead of a
            parameter. SGD needs this, because weight decay dominates the gradient of a learned center.
        blur: The weight of the 3×3 local average that is added to the feature map, for tolerance to small
            translations.
    """

    def __init__(
        self,
        length: PositiveFloat = 3.0,
        spread: PositiveFloat = 0.25,
        running_centre: bool = False,
        blur: NonNegativeFloat = 0.0,
    ) -> None:
        super().__init__(spread=spread)
        self.length, self.running_centre, self.blur = length, running_centre, blur

    def build_layer(self, features: int) -> None:
        self.latent = features
        center = torch.full((features,), 0.5)
        self.centre = nn.Buffer(center) if self.running_centre else nn.Parameter(center)
        self.bias = nn.Parameter(torch.zeros(features))

    def running_estimates(self, features: Tensor) -> dict[str, Tensor]:
        return {"centre": features.mean((0, 1))} if self.running_centre else {}

    def layer(self, features: Tensor) -> tuple[Tensor, ...]:
        centered = features - self.centre.unsqueeze(-2)
        if self.blur:
            maps = centered.reshape(-1, self.latent // math.prod(self.grid), *self.grid)
            centered = centered + self.blur * F.avg_pool2d(maps, 3, 1, 1).reshape(centered.shape)
        return self.length * F.normalize(centered, dim=-1), self.bias.unsqueeze(-2)


class IdentityEmbedding(GaussianEmbedding):
    """An embedding whose mean is the feature vector itself, so that the Pyro program models the raw data.

    Args:
        variance: The initial variance of each feature.
        learn: Whether the variance of each feature is trained.
    """

    rescales = False

    def __init__(self, variance: PositiveFloat = 1.0, learn: bool = True) -> None:
        super().__init__(spread=variance)
        self.learn = learn

    def build(self, features: int) -> None:
        self.input_size = self.latent = features
        self.bias = nn.Parameter(torch.zeros(features), requires_grad=self.learn)

    def forward(self, features: Tensor) -> Gaussians:
        return Gaussians(features, (self.spread * self.bias.exp()).unsqueeze(-2).expand_as(features))


class ScaledEmbedding(IdentityEmbedding):
    """An embedding of rescaled features: a learned gain per feature, then division by a power of the norm.

    The exponent is learned. With hundreds of features the norm is mostly a nuisance variable, but with few
    features it separates the classes.
    """

    rescales = True

    def __init__(self) -> None:
        super().__init__()

    def build(self, features: int) -> None:
        super().build(features)
        self.log_gain = nn.Parameter(torch.zeros(features))
        self.length_logit = nn.Parameter(torch.full((1,), 2 * math.log(features / REFERENCE_FEATURE_COUNT)))

    def forward(self, features: Tensor) -> Gaussians:
        scaled = features * self.log_gain.exp().unsqueeze(-2)
        squared_norm = scaled.square().sum(-1, keepdim=True) / min(self.latent, REFERENCE_FEATURE_COUNT)
        log_squared_norm = (squared_norm + _SQUARED_NORM_EPSILON).log()
        log_divisor = log_squared_norm * self.length_logit.sigmoid().unsqueeze(-2) / 2
        return super().forward(scaled * (-log_divisor).exp())
