"""Weight imprinting with fine-tuning (Qi et al. 2018), as a lightweight base learner for E³BM."""

from torch import nn

from ppl_meta.errors import IncompatibleError
from ppl_meta.inference import InnerLoop
from ppl_meta.learners.classifier import FrozenClassifierLearner
from ppl_meta.learners.presets.transfer import IMPRINTING_INNER_LOOP
from ppl_meta.models.classifiers import ImprintedClassifier
from ppl_meta.models.encoders import Conv4
from ppl_meta.models.hyperpriors import Hyperprior
from ppl_meta.structures.episode import EpisodeShape


class Imprinting(FrozenClassifierLearner):
    """On a frozen encoder, fine-tunes a cosine classifier that starts from each class's mean direction.

    After Qi et al. 2018, <https://arxiv.org/abs/1712.07136>. Only the inner schedule is meta-learned. Train
    it on feature vectors, with `init`, or on a `Pretrained` encoder.

    Args:
        encoder: The network from images to features. By default, `Conv4`.
        inner: The inner loop that fits the classifier to a task. By default, eight steps.
        hyperprior: If given, it sets each step's learning rate and ensemble weight, as in E³BM.
    """

    def __init__(
        self,
        encoder: nn.Module | None = None,
        inner: InnerLoop | None = None,
        hyperprior: Hyperprior | None = None,
    ) -> None:
        super().__init__()
        self.init_frozen_components(
            self.resolve_subpart("encoder", encoder, Conv4()),
            self.resolve_subpart("inner", inner, InnerLoop(**IMPRINTING_INNER_LOOP)),
            self.resolve_subpart("hyperprior", hyperprior, None),
        )
        self.head = ImprintedClassifier()
        self.keeps_own_rule = hyperprior is not None  # the two-covariance model assumes correct labels

    def check_trainable(self, shape: EpisodeShape) -> None:
        super().check_trainable(shape)
        if not (self.hyperprior or (self.inner.learn_rates and self.inner.steps)):
            raise IncompatibleError(
                "Imprinting has nothing to meta-learn without a hyperprior or inner.learn_rates."
            )
