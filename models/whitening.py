"""The embedding with identity between-class covariance and diagonal within-class covariance."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ppl_meta.component.settings import LayerWidth
from ppl_meta.models.embedding import GaussianEmbedding
from ppl_meta.structures.gaussians import Gaussians

_EPSILON = 1e-12


class Whitening(NamedTuple):
    """A map to coordinates in which W is the identity and B is diagonal, of rank k for d features."""

    root: Tensor
    """[]: the exponent of each feature's magnitude. Below 1 it stabilizes the variance of activations."""
    offset: Tensor
    """[d]: subtracted after the power transform."""
    unit: Tensor
    """[d]: the scale by which the features are divided before the power transform."""
    basis: Tensor
    """[d, k]: the projection to the first k coordinates."""
    complement: Tensor
    """[k, d - k]: defines the other coordinates, which span the orthogonal complement and are isotropic."""
    complement_gain: Tensor
    """[]: the scale factor of those coordinates."""
    complement_mixing: Tensor
    """[k, k], or [k, 0] if k = d: maps the first k coordinates to coefficients of `complement`."""
    between: Tensor
    """[d]: the diagonal of B."""
    length_power: Tensor
    """[]: the exponent of norm normalization. 1 gives all vectors the same norm, and 0 disables it."""

    def standardize_features(self, features: Tensor) -> Tensor:
        """Scale `features` [..., d], apply the signed power transform, and subtract `offset`."""
        magnitudes = (features / self.unit).abs().clamp(min=_EPSILON)
        return features / self.unit * magnitudes ** (self.root - 1) - self.offset

    def rotate_features(self, standardized: Tensor) -> Tensor:
        """Map `standardized` features [..., d] to the whitened coordinates [..., d]."""
        leading, rank = standardized @ self.basis, self.basis.shape[1]
        if rank == len(self.basis):
            return leading
        coefficients = leading @ self.complement_mixing + standardized[..., :rank]
        trailing = standardized[..., rank:] - coefficients @ self.complement
        return torch.cat([leading, self.complement_gain * trailing], -1)

    def normalize_length(self, whitened: Tensor) -> Tensor:
        """Divide `whitened` [..., d] by its relative norm raised to `length_power`."""
        squared_length = whitened.square().sum(-1, keepdim=True) / (1 + self.between).sum()
        return whitened * (squared_length + _EPSILON) ** (-self.length_power / 2)


class WhitenedEmbedding(GaussianEmbedding):
    """A linear map to coordinates with between-class covariance B = I and diagonal within-class covariance W.

    Each image's variance is the diagonal of W. Training initializes the map from the covariances of the
    training classes, with shrinkage selected on the validation classes, and then learns a gain and a variance
    for each coordinate.

    Args:
        rank: The number of principal components in which B and W are full matrices. They are isotropic in the
            remaining dimensions, so that time and memory are linear in the number of features.
    """

    takes_raw_features = True

    def __init__(self, rank: LayerWidth = 512) -> None:
        super().__init__()
        self.rank = rank

    def build(self, features: int) -> None:
        self.input_size = self.latent = features
        rank = min(self.rank, features)
        identity = Whitening(
            root=torch.ones(()),
            offset=torch.zeros(features),
            unit=torch.ones(features),
            basis=torch.eye(features, rank),
            complement=torch.zeros(rank, features - rank),
            complement_gain=torch.ones(()),
            complement_mixing=torch.zeros(rank, rank if rank < features else 0),
            between=torch.ones(features),
            length_power=torch.zeros(()),
        )
        for name, value in identity._asdict().items():
            self.register_buffer(name, value)
        self.log_gain, self.bias = nn.Parameter(torch.zeros(features)), nn.Parameter(torch.zeros(features))

    @property
    def whitening(self) -> Whitening:
        """The buffers, as a `Whitening`."""
        return Whitening(*(getattr(self, name) for name in Whitening._fields))

    @torch.no_grad()
    def set_whitening(self, whitening: Whitening, variance_factor: float = 1.0) -> None:
        """Copy `whitening` into the buffers, and reset the variances to `variance_factor` times its own."""
        for buffer, value in zip(self.whitening, whitening, strict=True):
            buffer.copy_(value)
        self.bias.copy_(torch.full_like(self.bias, variance_factor).log())

    def forward(self, features: Tensor) -> Gaussians:
        whitening = self.whitening
        standardized = whitening.standardize_features(features)
        whitened = whitening.rotate_features(standardized) * self.log_gain.exp().unsqueeze(-2)
        loc = whitening.normalize_length(whitened) * whitening.between.rsqrt()
        return Gaussians(loc, (self.bias.exp() / whitening.between).unsqueeze(-2).expand_as(loc))
