"""Meta-transfer learning (Sun et al. 2019)."""

from typing import Literal

import torch
from torch import nn

from ppl_meta.inference import InnerLoop
from ppl_meta.inference.params import convert_to_weight_name
from ppl_meta.learners.base.backbone import NormalizationPolicy
from ppl_meta.learners.classifier import ClassifierLearner
from ppl_meta.learners.presets.transfer import MTL_INNER_LOOPS
from ppl_meta.models.classifiers import CosineClassifier, LinearClassifier
from ppl_meta.models.encoders import ResNet12
from ppl_meta.models.hyperpriors import Hyperprior
from ppl_meta.structures.episode import ImageShape
from ppl_meta.utils.parameters import Weights


class Mtl(ClassifierLearner):
    """Freezes a pretrained encoder's kernels, and meta-learns a scale for each and a shift for each bias.

    Sun et al. 2019, <https://arxiv.org/abs/1812.02391>. Train it with `init`, or on a `Pretrained` encoder.

    Args:
        encoder: The network from images to features. By default, `ResNet12`.
        classifier: "cosine" starts each task from its class means. "linear" starts from meta-learned weights,
            and so is built for one number of ways.
        inner: The inner loop that fits the classifier. By default, the published one for `classifier`.
        hyperprior: If given, it sets each step's learning rate and ensemble weight, as in E³BM.
        normalisation: The source of the batch-norm statistics: "support", "batch", "pooled", or "query",
            which is transductive.
    """

    needs_pretraining = True

    def __init__(
        self,
        encoder: nn.Module | None = None,
        classifier: Literal["cosine", "linear"] = "cosine",
        inner: InnerLoop | None = None,
        hyperprior: Hyperprior | None = None,
        normalisation: NormalizationPolicy = "batch",
    ) -> None:
        super().__init__()
        self.init_components(
            self.resolve_subpart("encoder", encoder, ResNet12()),
            normalisation,
            self.resolve_subpart("inner", inner, InnerLoop(**MTL_INNER_LOOPS[classifier])),
            self.resolve_subpart("hyperprior", hyperprior, None),
        )
        self.head = CosineClassifier() if classifier == "cosine" else LinearClassifier()
        self.scales, self.shifts = nn.ParameterDict(), nn.ParameterDict()
        self.backbone.encoder.frozen = False  # a pretrained encoder also gets scales and shifts

    def create_weights(self, shape: ImageShape) -> None:
        super().create_weights(shape)
        for kernel, *biases in self.backbone.get_layer_weight_names():
            weight = self.get_parameter(kernel).requires_grad_(False)
            self.scales[convert_to_weight_name(kernel)] = nn.Parameter(
                torch.ones(weight.shape[:2] + (1,) * (weight.dim() - 2))
            )
            for bias in biases:
                self.shifts[convert_to_weight_name(bias)] = nn.Parameter(
                    torch.zeros_like(self.get_parameter(bias).requires_grad_(False))
                )

    def get_effective_weights(self, weights: Weights) -> Weights:
        effective_weights = dict(weights)
        for group, combine in (("scales", torch.mul), ("shifts", torch.add)):
            for key in getattr(self, group):
                name = key.replace("/", ".")
                effective_weights[name] = combine(weights[name], weights[f"{group}.{key}"])
        return effective_weights
