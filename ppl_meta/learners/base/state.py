"""The inputs and results of an inner loop."""

from typing import Any, NamedTuple

from torch import Tensor

from ppl_meta.acceleration.execution import Execution
from ppl_meta.learners.base.head import SupportFeatures
from ppl_meta.structures.episode import SupportImages
from ppl_meta.structures.gaussians import Gaussians
from ppl_meta.utils.parameters import Weights

# Rows of the random keys `[pass, task]`. Inner step m uses row FIRST_STEP_KEY_INDEX + m.
POOLED_KEY_INDEX, SUPPORT_KEY_INDEX, QUERY_KEY_INDEX, HEAD_KEY_INDEX, FIRST_STEP_KEY_INDEX = range(5)


class InnerLoopBatch(NamedTuple):
    """The inputs that are constant across the inner steps of a batch of tasks."""

    execution: Execution
    is_training: bool
    weights: Weights
    support: SupportImages
    """The support sets: images if the encoder adapts, and otherwise features."""
    query: Tensor | None
    """The queries in the same representation, if the steps read them."""
    keys: Tensor
    """The random keys `[pass, task]`."""
    batch_norm_stats: Tensor | None
    """The batch-norm statistics, if they are fixed during the steps."""
    prepared_inputs: Any
    """The result of `Encoder.prepare`."""
    unadapted_embeddings: Gaussians | None = None
    """The support set's embeddings under the meta-learned weights, for a prior that reads them."""


class TaskState(NamedTuple):
    """The state of a batch of tasks after an inner step, which suffices to classify their queries."""

    adapted_weights: Weights
    """Weights with a leading task axis, which override the meta-learned weights."""
    batch_norm_stats: Tensor | None
    """The batch-norm statistics for the queries, or None to use the queries' own."""
    support_features: SupportFeatures


class StepEnsemble(NamedTuple):
    """E³BM's ensemble of the models after each inner step."""

    rates: Tensor
    """The learning rates `[task, step]`."""
    votes: Tensor
    """The ensemble weights `[task, step]`."""
    members: tuple[TaskState, ...]
    """One state per step or, for a linear base learner, one state with their weighted sum."""
    kl_divergence: Tensor


class AdaptationState(NamedTuple):
    """The state of a batch of tasks after the inner loop."""

    weights: Weights
    final_task_state: TaskState
    keys: Tensor
    """The random keys `[pass, task]`."""
    inner_losses: Tensor
    """The inner loss `[task, step]` before each step."""
    ensembles: tuple[StepEnsemble, ...]
    """One ensemble per draw of the hyperprior, if there is one."""
    support: SupportImages | None
    """The support sets, if the steps read the queries and so must be rerun for each query set."""


class InferenceState(NamedTuple):
    """The inputs with which the diagnostics run a learner's Pyro program on adapted tasks."""

    head_weights: Weights
    support_features: SupportFeatures
    inner_losses: Tensor
    """The inner loss `[task, step]` before each step."""
    kl_weight: float = 1.0
    rates: Tensor | None = None
    """The learning rates `[task, step]`, if a hyperprior set them."""
