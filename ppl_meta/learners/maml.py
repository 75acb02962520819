"""Model-agnostic meta-learning (Finn et al. 2017)."""

from torch import nn

from ppl_meta.inference import InnerLoop
from ppl_meta.learners.base.backbone import InnerLoopNormPolicy
from ppl_meta.learners.classifier import ClassifierLearner
from ppl_meta.learners.presets import maml
from ppl_meta.models.classifiers import LinearClassifier
from ppl_meta.models.encoders import NarrowConv4
from ppl_meta.models.hyperpriors import Hyperprior


class Maml(ClassifierLearner):
    """Meta-learns a network from which a few gradient steps fit a task. It is built for one number of ways.

    Finn et al. 2017, <https://arxiv.org/abs/1703.03400>.

    Args:
        encoder: The network from images to features. By default, `NarrowConv4` at Xavier's scale.
        inner: The inner loop, by default the paper's for five ways. It adapts a linear classifier and, unless
            its `adapt` setting is changed, the encoder's weights other than batch norm's.
        hyperprior: If given, it sets each step's learning rate and ensemble weight, as in E³BM.
        normalisation: The source of the batch-norm statistics: "support", "batch", "pooled", or the
            transductive "query" or "episode".
    """

    def __init__(
        self,
        encoder: nn.Module | None = None,
        inner: InnerLoop | None = None,
        hyperprior: Hyperprior | None = None,
        normalisation: InnerLoopNormPolicy = "support",
    ) -> None:
        super().__init__()
        self.init_components(
            self.resolve_subpart("encoder", encoder, NarrowConv4(filter_scale=maml.XAVIER_FILTER_SCALE)),
            normalisation,
            self.resolve_subpart("inner", inner, InnerLoop(**maml.get_inner_loop_settings())),
            self.resolve_subpart("hyperprior", hyperprior, None),
        )
        self.head = LinearClassifier()

    def select_adapted_weight_names(self) -> list[str]:
        names = [
            f"backbone.{name}" for name, weight in self.backbone.named_parameters() if weight.requires_grad
        ]
        selected_names = self.inner.select(names, [], has_local=False)
        if self.inner.adapt != "auto":
            return selected_names
        return [
            name
            for layer in self.backbone.get_layer_weight_names()
            for name in layer
            if name in selected_names
        ]
