"""Point-estimate classifiers over features, whose class weights an inner loop adapts."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ppl_meta.structures.episode import SupportImages
from ppl_meta.utils.parameters import Weights

MATRIX_KEY, OFFSET_KEY = "matrix", "offset"
_COSINE_SCALE = 8
_QUERIES_PER_CLASS = 15


class CosineLayer(nn.Linear):
    """Scaled cosine similarities to the weights of every training class: [..., feature] to [..., class].

    Args:
        feature_count: The size of the input.
        class_count: The number of classes in the training split.
    """

    def __init__(self, feature_count: int, class_count: int) -> None:
        super().__init__(feature_count, class_count, bias=False)
        self.scale = nn.Parameter(torch.tensor(10.0))

    def forward(self, features: Tensor) -> Tensor:
        return self.scale * F.normalize(features, dim=-1) @ F.normalize(self.weight, dim=-1).T


class Classifier(nn.Module):
    """The base class of classifiers whose class weights are adapted to each task.

    The logits are linear in `compute_linear_weights(class_weights)`, so a weighted ensemble of classifiers
    reduces to a single one.
    """

    has_fixed_ways = False
    """Whether the parameter shapes depend on the number of classes."""
    adapted_tensor_count = 1
    """The number of tensors that `init_class_weights` returns."""

    def build(self, feature_count: int, ways: int) -> None:
        """Create the parameters for `feature_count` features and `ways` classes."""

    def preprocess_features(self, features: Tensor) -> Tensor:
        """Transform `features` [task, image, feature] into the input of the class weights and hyperprior."""
        return features

    def init_class_weights(self, features: Tensor, slots: Tensor) -> Weights:
        """Return the class weights before the first inner step.

        Args:
            features: The support features, [task, image, feature].
            slots: The image indices of each class, [task, class, shot], padded with -1.

        Returns:
            Tensors of shape [task, class, ...], by name.
        """
        raise NotImplementedError

    def compute_linear_weights(self, class_weights: Weights) -> Weights:
        """Transform `class_weights` into the tensors [task, class, ...] in which the logits are linear."""
        return class_weights

    def compute_logits(self, linear_weights: Weights, features: Tensor) -> Tensor:
        """Return the logits [task, image, class] of `features` [task, image, feature].

        `linear_weights` is an output of `compute_linear_weights`, or a weighted sum of several.
        """
        return F.normalize(self.preprocess_features(features), dim=-1) @ linear_weights[MATRIX_KEY].mT


class LinearClassifier(Classifier):
    """An affine classifier with a meta-learned initialization."""

    has_fixed_ways, adapted_tensor_count = True, 2

    def build(self, feature_count: int, ways: int) -> None:
        self.weight = nn.Parameter(
            nn.init.kaiming_normal_(torch.empty(ways, feature_count), nonlinearity="linear")
        )
        self.bias = nn.Parameter(torch.zeros(ways, 1))

    def init_class_weights(self, features: Tensor, slots: Tensor) -> Weights:
        return {
            MATRIX_KEY: self.weight.repeat(len(slots), 1, 1),
            OFFSET_KEY: self.bias.repeat(len(slots), 1, 1),
        }

    def compute_logits(self, linear_weights: Weights, features: Tensor) -> Tensor:
        return features @ linear_weights[MATRIX_KEY].mT + linear_weights[OFFSET_KEY].mT


class CosineClassifier(Classifier):
    """A cosine classifier that is initialized to the detached class means."""

    def preprocess_features(self, features: Tensor) -> Tensor:
        return features - features.mean(-1, keepdim=True)

    def init_class_weights(self, features: Tensor, slots: Tensor) -> Weights:
        class_means = SupportImages(self.preprocess_features(features), slots).compute_class_means()
        return {MATRIX_KEY: class_means.detach()}

    def compute_linear_weights(self, class_weights: Weights) -> Weights:
        return {MATRIX_KEY: _COSINE_SCALE * F.normalize(class_weights[MATRIX_KEY], dim=-1)}


class ImprintedClassifier(CosineClassifier):
    """A cosine classifier initialized to unit vectors, so that one learning rate suits any feature norm."""

    def preprocess_features(self, features: Tensor) -> Tensor:
        return features * _compute_inverse_norms(features)

    def init_class_weights(self, features: Tensor, slots: Tensor) -> Weights:
        membership = SupportImages.compute_class_membership(slots, features)
        return {
            MATRIX_KEY: F.normalize((membership * _compute_inverse_norms(features).mT) @ features, dim=-1)
        }

    def compute_logits(self, linear_weights: Weights, features: Tensor) -> Tensor:
        # Scaling the logits avoids a normalized copy of the features.
        return features @ linear_weights[MATRIX_KEY].mT * _compute_inverse_norms(features)


def _compute_inverse_norms(features: Tensor) -> Tensor:
    return features.norm(dim=-1, keepdim=True).clamp(min=1e-12).reciprocal()


class _QueryBatchNorm(nn.Module):
    """Batch normalization with the statistics of each task's queries, in training and at test time."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain, self.shift = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, values: Tensor) -> Tensor:
        var, mean = torch.var_mean(values, 1, correction=0, keepdim=True)
        return (values - mean) * torch.rsqrt(var + 1e-5) * self.gain + self.shift


class SyntheticGradientClassifier(Classifier):
    """SIB's cosine classifier (Hu et al. 2020), which predicts the loss gradient of unlabelled logits."""

    has_fixed_ways = True

    def build(self, feature_count: int, ways: int) -> None:
        hidden_size = 8 * ways
        self.scale, self.bias = nn.Parameter(torch.tensor(10.0)), nn.Parameter(torch.tensor(0.0))
        self.generator = nn.Parameter(torch.ones(feature_count))
        self.guess = nn.Sequential(
            *(nn.Linear(ways, hidden_size), nn.ReLU(), _QueryBatchNorm(hidden_size)),
            *(nn.Linear(hidden_size, hidden_size), nn.ReLU(), _QueryBatchNorm(hidden_size)),
            nn.Linear(hidden_size, ways),
        )

    def preprocess_features(self, features: Tensor) -> Tensor:
        return F.normalize(features, dim=-1)

    def init_class_weights(self, features: Tensor, slots: Tensor) -> Weights:
        class_means = SupportImages(self.preprocess_features(features), slots).compute_class_means()
        return {MATRIX_KEY: self.generator * class_means}

    def compute_linear_weights(self, class_weights: Weights) -> Weights:
        """Normalize and scale `class_weights`. The bias is omitted, because all classes share it."""
        return {MATRIX_KEY: self.scale * F.normalize(class_weights[MATRIX_KEY], dim=-1)}

    def compute_synthetic_gradient(self, class_weights: Weights, queries: Tensor) -> Weights:
        """Predict the gradient of the query logits, and backpropagate it to the class weights.

        The sum over the queries is rescaled to 15 queries per class.

        Args:
            class_weights: The current weights, [task, class, feature].
            queries: The query features, [task, query, feature].

        Returns:
            The gradient, with the keys and shapes of `class_weights`.
        """
        logits = self.compute_logits(self.compute_linear_weights(class_weights), queries)
        logit_gradient = self.guess(logits + self.scale * self.bias)
        query_weight = _QUERIES_PER_CLASS * logits.shape[2] / logits.shape[1]
        gradient = self.scale * logit_gradient.mT @ self.preprocess_features(queries) * query_weight

        # Backpropagate through the normalization of the weights.
        norms = class_weights[MATRIX_KEY].norm(dim=-1, keepdim=True).clamp(min=1e-12)
        directions = class_weights[MATRIX_KEY] / norms
        return {MATRIX_KEY: (gradient - (gradient * directions).sum(-1, keepdim=True) * directions) / norms}
