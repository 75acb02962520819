"""The synthetic information bottleneck (Hu et al. 2020)."""

from collections.abc import Callable

from torch import Tensor, nn

from ppl_meta.inference import InnerLoop
from ppl_meta.learners.base.state import InnerLoopBatch, TaskState
from ppl_meta.learners.classifier import TASK_PREFIX, FrozenClassifierLearner
from ppl_meta.learners.presets.transfer import SIB_INNER_LOOP
from ppl_meta.models.classifiers import SyntheticGradientClassifier
from ppl_meta.models.encoders import WideResNet
from ppl_meta.models.hyperpriors import Hyperprior
from ppl_meta.utils.parameters import Weights, call_with_parameters, select_by_prefix


class Sib(FrozenClassifierLearner):
    """Adapts a classifier on a frozen, pretrained encoder by synthetic gradients of the unlabelled queries.

    Hu et al. 2020, <https://openreview.net/forum?id=Hkg-xgrYvH>. It is transductive, and is built for one
    number of ways. Train it with `init`, or on a `Pretrained` encoder.

    Args:
        encoder: The network from images to features. By default, `WideResNet`.
        inner: The inner loop that adapts the class weights. By default, the published one.
        hyperprior: If given, it sets each step's learning rate and ensemble weight, as in E³BM.
    """

    head: SyntheticGradientClassifier
    steps_read_queries = True

    def __init__(
        self,
        encoder: nn.Module | None = None,
        inner: InnerLoop | None = None,
        hyperprior: Hyperprior | None = None,
    ) -> None:
        super().__init__()
        self.init_frozen_components(
            self.resolve_subpart("encoder", encoder, WideResNet()),
            self.resolve_subpart("inner", inner, InnerLoop(**SIB_INNER_LOOP)),
            self.resolve_subpart("hyperprior", hyperprior, None),
        )
        self.head = SyntheticGradientClassifier()

    def _compute_synthetic_gradient(self, weights: Weights, adapted: Weights, queries: Tensor) -> Weights:
        return call_with_parameters(
            self.head, weights, False, lambda: self.head.compute_synthetic_gradient(adapted, queries)
        )

    def compute_custom_gradients(
        self, batch: InnerLoopBatch, task: TaskState, get_queries: Callable[[], Tensor]
    ) -> Weights:
        arguments = (
            select_by_prefix("head", batch.weights),
            select_by_prefix(TASK_PREFIX, task.adapted_weights),
            get_queries(),
        )
        return {
            f"{TASK_PREFIX}.{name}": value
            for name, value in batch.execution(self._compute_synthetic_gradient)(*arguments).items()
        }
