"""The interface of a method with an inner loop, which E³BM calls a base learner."""

from collections.abc import Callable

from torch import Tensor, nn

from ppl_meta.acceleration.execution import Execution
from ppl_meta.calibration.outputs import Prediction
from ppl_meta.inference import InnerLoop
from ppl_meta.learners.base.encoding import EncodingLearner
from ppl_meta.learners.base.state import AdaptationState, InnerLoopBatch, TaskState
from ppl_meta.models.hyperpriors.base import Hyperprior
from ppl_meta.structures.episode import Episode
from ppl_meta.utils.parameters import Weights, select_by_prefix


class BaseLearner(EncodingLearner[AdaptationState]):
    """A learner that adapts weights to each task by gradient steps. `adaptation.py` calls these hooks."""

    head: nn.Module
    inner: InnerLoop
    hyperprior: Hyperprior | None
    adapted_weight_names: list[str]
    """The names of the meta-learned weights that the inner steps update."""
    steps_read_queries = False

    def init_task_weights(
        self, batch: InnerLoopBatch, get_features: Callable[[], Tensor]
    ) -> tuple[Weights, InnerLoopBatch]:
        """Return the initial per-task tensors besides `adapted_weight_names`, and the updated `batch`.

        `get_features` returns the support features under the meta-learned weights.
        """
        raise NotImplementedError

    def compute_support_loss(self, batch: InnerLoopBatch, task: TaskState, keys: Tensor) -> Tensor:
        """Return the loss `[task]` that an inner step minimizes at the state `task`."""
        raise NotImplementedError

    def compute_custom_gradients(
        self, batch: InnerLoopBatch, task: TaskState, get_queries: Callable[[], Tensor]
    ) -> Weights | None:
        """Return gradients that replace those of the support loss, or None to use the latter."""
        return None

    def compute_query_loss(
        self, state: AdaptationState, task: TaskState, features: Tensor, labels: Tensor, execution: Execution
    ) -> tuple[Tensor, Tensor]:
        """Return the mean loss of the query `features` and `labels`, and the log-probabilities."""
        raise NotImplementedError

    def classify_queries(
        self, state: AdaptationState, task: TaskState, features: Tensor, execution: Execution, detailed: bool
    ) -> Prediction:
        """Classify query `features` at the state `task`, with draws and novelty if `detailed`."""
        raise NotImplementedError

    def compute_auxiliary_loss(
        self, state: AdaptationState, queries: Tensor, episode: Episode, execution: Execution
    ) -> Tensor | float:
        """Return any additional meta-loss term, given the features `queries` after the last step."""
        return 0.0

    def compute_auxiliary_buffers(
        self, state: AdaptationState, queries: Tensor, episode: Episode, execution: Execution
    ) -> Weights:
        """Return new values for any buffers other than the backbone's."""
        return {}

    @property
    def is_linear(self) -> bool:
        """Whether the logits are linear in the result of `compute_linear_weights`."""
        return False

    def compute_linear_weights(self, batch: InnerLoopBatch, adapted: Weights) -> Weights:
        """Convert the `adapted` weights to the linear classifier that `classify_queries` applies."""
        raise NotImplementedError

    # The next three members are used only with a hyperprior.

    signal_weight_name: str
    """The name of the adapted tensor `[task, class, feature]` whose gradient is the hyperprior's input."""
    is_signal_updated = True
    """False if that tensor is only differentiated, and never updated."""

    def compute_hyperprior_features(self, head_weights: Weights, features: Tensor) -> Tensor:
        """Map `features` to the vectors `[task, image, feature]` whose mean is the hyperprior's input."""
        raise NotImplementedError

    # Derived members, which subclasses do not override.

    @property
    def is_encoder_adapted(self) -> bool:
        return any(name.startswith("backbone.") for name in self.adapted_weight_names)

    @property
    def is_query_dependent(self) -> bool:
        """Whether the steps depend on the queries."""
        is_hyperprior_transductive = bool(self.hyperprior and self.hyperprior.transductive)
        return self.steps_read_queries or is_hyperprior_transductive or self.backbone.uses_episode_stats

    def get_head_weights(self, weights: Weights, task: TaskState) -> Weights:
        """Return the head's entries of `weights`, overridden by the adapted weights of `task`."""
        return select_by_prefix("head", weights | task.adapted_weights)
