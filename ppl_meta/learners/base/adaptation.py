"""The inner loop over a batch of tasks: encode the support sets, take the steps and compute the query loss.

`init_inner_state`, `take_inner_step` and `compute_outer_loss` are regions, whose inputs and outputs are
tensors and constants. A step is therefore traced once, from the encoder to `higher`'s update, and no other
operation runs between steps.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl_meta.acceleration.execution import Execution
from ppl_meta.inference.inner_loop import InnerOptimizerState
from ppl_meta.learners.base.backbone import EncoderOutput, SupportEncoder
from ppl_meta.learners.base.core import MetaLoss
from ppl_meta.learners.base.head import SupportFeatures
from ppl_meta.learners.base.inner_loop_learner import BaseLearner
from ppl_meta.learners.base.state import (
    FIRST_STEP_KEY_INDEX,
    POOLED_KEY_INDEX,
    QUERY_KEY_INDEX,
    SUPPORT_KEY_INDEX,
    AdaptationState,
    InnerLoopBatch,
    TaskState,
)
from ppl_meta.models.hyperpriors.base import select_step_row
from ppl_meta.structures.episode import Episode, SupportImages
from ppl_meta.utils.parameters import Weights, select_by_prefix
from ppl_meta.utils.random import split_keys
from ppl_meta.utils.trees import map_tensors

StepGradientTransform = Callable[[Weights, TaskState, Tensor, Callable[[], Tensor]], tuple[Weights, Any]]
"""Maps (gradients, task state, step keys, query-feature getter) to the update and an auxiliary output."""


class InnerLoopResult(NamedTuple):
    """The state of the inner loop after zero or more steps."""

    batch: InnerLoopBatch
    optimizer_state: InnerOptimizerState
    losses: list[Tensor]
    """The support loss `[task]` before each step."""
    pooled_stats: Tensor | None
    """The batch-norm statistics of all support images, if training pools them."""


def run_inner_loop(
    learner: BaseLearner,
    weights: Weights,
    support: SupportImages,
    query: Tensor | None,
    keys: Tensor,
    execution: Execution,
    training: bool,
) -> InnerLoopResult:
    """Adapt `weights` to `support` by all the inner steps. `query` is None unless the steps read it."""
    batch, optimizer_state, losses, pooled_stats = execution(init_inner_state)(
        learner, weights, support, query, keys, execution, training
    )
    for _ in range(learner.inner.steps_for(training) if optimizer_state.layout.shapes else 0):
        batch, optimizer_state, loss, _ = execution(take_inner_step)(learner, batch, optimizer_state)
        losses = [*losses, loss]
    return InnerLoopResult(batch, optimizer_state, losses, pooled_stats)


def init_inner_state(
    learner: BaseLearner,
    weights: Weights,
    support: SupportImages,
    query: Tensor | None,
    keys: Tensor,
    execution: Execution,
    training: bool,
) -> InnerLoopResult:
    """Compute the inputs that all steps share, and the initial optimizer state."""
    weights, backbone = learner.get_effective_weights(weights), learner.backbone
    keys = split_keys(keys, (FIRST_STEP_KEY_INDEX + learner.inner.steps_for(training),)).T
    encoder = SupportEncoder(
        backbone, execution, weights, support, keys[POOLED_KEY_INDEX] if training else None, query
    )
    if learner.is_encoder_adapted:
        prepared_inputs = backbone.prepare_support(execution, weights, encoder.inputs, encoder.fixed_stats)
        batch = InnerLoopBatch(
            execution, training, weights, support, query, keys, encoder.fixed_stats, prepared_inputs
        )
    else:
        batch = InnerLoopBatch(
            execution, training, weights, encoder.encoded_support, query, keys, encoder.query_stats, None
        )
        if query is not None:
            batch = batch._replace(
                query=_encode_batch_queries(learner, batch, encode_support(learner, batch, {}, keys))
            )

    task_weights, batch = learner.init_task_weights(batch, lambda: encoder.unadapted_output.features)
    initial_weights = {
        name: weights[name].expand(keys.shape[1], *weights[name].shape)
        for name in learner.adapted_weight_names
    } | task_weights
    used_prefixes = "updates", "head.", "inner.", "hyperprior.", *["backbone."] * learner.is_encoder_adapted
    constant_weights = {
        name: value
        for name, value in weights.items()
        if name not in initial_weights and name.startswith(used_prefixes)
    }
    optimizer_state = learner.inner.first_position(initial_weights, batch.support.images)
    return InnerLoopResult(
        batch._replace(weights=constant_weights), optimizer_state, [], encoder.pooled_stats
    )


def take_inner_step(
    learner: BaseLearner,
    batch: InnerLoopBatch,
    optimizer_state: InnerOptimizerState,
    transform_gradients: StepGradientTransform | None = None,
) -> tuple[InnerLoopBatch, InnerOptimizerState, Tensor, Any]:
    """Take one inner step from `optimizer_state`.

    Args:
        learner: Supplies the support loss.
        batch: The inputs that are constant across steps.
        optimizer_state: The adapted weights and the optimizer's state.
        transform_gradients: If given, it maps the gradients to the update, including the learning rate.

    Returns:
        `batch`, the next optimizer state, the loss `[task]` before the step, and the auxiliary output of
        `transform_gradients`. `batch` is passed through so that its gradients accumulate inside the steps'
        kernels.
    """
    inner, training = learner.inner, batch.is_training
    keys = select_step_row(batch.keys[FIRST_STEP_KEY_INDEX:], optimizer_state.step_count)
    optimizer_state = optimizer_state.ensure_requires_grad(training)
    with torch.enable_grad():
        task = encode_support(learner, batch, optimizer_state.weights, keys, inner.order_for(training))
        loss = batch.execution(learner.compute_support_loss, order=inner.order_for(training))(
            batch, task, keys
        )

    def compute_update_direction(gradients: Weights) -> tuple[Weights, Any]:
        get_queries = cache(lambda: _encode_batch_queries(learner, batch, task))
        gradients = learner.compute_custom_gradients(batch, task, get_queries) or gradients
        return (
            transform_gradients(gradients, task, keys, get_queries)
            if transform_gradients
            else (gradients, None)
        )

    transform = compute_update_direction if transform_gradients or learner.steps_read_queries else None
    optimizer_state, result = inner.step(
        loss,
        optimizer_state,
        select_by_prefix("inner", batch.weights),
        training,
        transform,
        bool(transform_gradients),
    )
    return batch, optimizer_state, loss.detach(), result


def finalize_inner_state(
    learner: BaseLearner, weights: Weights, loop_result: InnerLoopResult
) -> AdaptationState:
    """Encode the support set under the final weights of `loop_result`, and return the adapted state."""
    batch, optimizer_state, losses, _ = loop_result
    final_state = detach_unless_training(
        batch, encode_support(learner, batch, optimizer_state.weights, batch.keys[SUPPORT_KEY_INDEX])
    )
    if learner.is_linear:
        final_state = final_state._replace(
            adapted_weights=learner.compute_linear_weights(batch, final_state.adapted_weights)
        )
    inner_losses = (
        torch.stack(losses, 1) if losses else batch.support.images.new_empty(batch.keys.shape[1], 0)
    )
    return AdaptationState(weights, final_state, batch.keys, inner_losses, (), None)


def compute_outer_loss(
    learner: BaseLearner, weights: Weights, loop_result: InnerLoopResult, episode: Episode
) -> MetaLoss:
    """Return the meta-loss on the queries of `episode`, after the last step of `loop_result`."""
    state = finalize_inner_state(learner, learner.get_effective_weights(weights), loop_result)
    queries = create_training_query_encoder(learner, state, loop_result, episode)(state.final_task_state)
    loss, log_probs = learner.compute_query_loss(
        state, state.final_task_state, queries.features, episode.labels, loop_result.batch.execution
    )
    return add_auxiliary_terms(learner, state, loop_result, episode, queries, loss, log_probs)


def add_auxiliary_terms(
    learner: BaseLearner,
    state: AdaptationState,
    loop_result: InnerLoopResult,
    episode: Episode,
    queries: EncoderOutput,
    query_loss: Tensor,
    log_probs: Tensor,
) -> MetaLoss:
    """Return `query_loss` plus the auxiliary loss of `learner`, with `log_probs` and the new buffers."""
    backbone, arguments = learner.backbone, (state, queries.features, episode, loop_result.batch.execution)
    # Under the "batch" policy the queries are the larger sample.
    batch_stats = queries.batch_stats if backbone.policy == "batch" else loop_result.pooled_stats
    loss = query_loss + learner.compute_auxiliary_loss(*arguments)
    buffers = backbone.compute_next_buffers(state.weights, batch_stats)
    return MetaLoss(loss, log_probs.detach(), buffers | learner.compute_auxiliary_buffers(*arguments))


def encode_support(
    learner: BaseLearner, batch: InnerLoopBatch, adapted: Weights, keys: Tensor, order: int = 1
) -> TaskState:
    """Return the task state under the `adapted` weights, differentiable `order` times."""
    images, slots, _, unlabelled, side = batch.support
    features, stats = images, batch.batch_norm_stats
    if learner.is_encoder_adapted:
        inputs = learner.backbone.append_queries(batch.support, batch.query)
        features, batch_stats = learner.backbone(
            batch.execution,
            batch.weights,
            inputs.images,
            adapted=adapted,
            stats=stats,
            valid_mask=inputs.valid_mask,
            keys=keys if batch.is_training else None,
            prepared_inputs=batch.prepared_inputs,
            order=order,
        )
        features = features[:, : images.shape[1]]
        stats = learner.backbone.select_query_stats(stats, batch_stats, batch.is_training)
    return TaskState(
        adapted, stats, SupportFeatures(features, slots, batch.unadapted_embeddings, unlabelled, side)
    )


def create_query_encoder(
    learner: BaseLearner, weights: Weights, images: Tensor, keys: Tensor | None, execution: Execution
) -> Callable[[TaskState], EncoderOutput]:
    """Return a function that encodes `images` under a task state, only once if the encoder is not adapted."""
    backbone = partial(
        learner.backbone, execution, weights, images, keys=keys, pool=learner.backbone.policy == "batch"
    )
    cached_output: EncoderOutput | None = None

    def encode(task: TaskState) -> EncoderOutput:
        nonlocal cached_output
        if cached_output is None or learner.is_encoder_adapted:
            cached_output = backbone(adapted=task.adapted_weights, stats=task.batch_norm_stats)
        return cached_output

    return encode


def create_training_query_encoder(
    learner: BaseLearner, state: AdaptationState, loop_result: InnerLoopResult, episode: Episode
) -> Callable[[TaskState], EncoderOutput]:
    """Return `create_query_encoder` for the queries of `episode`.

    It reuses the query features of the inner steps, unless the "batch" policy needs the queries' statistics.
    """
    batch = loop_result.batch
    query = episode.query if batch.query is None or learner.backbone.policy == "batch" else batch.query
    return create_query_encoder(learner, state.weights, query, state.keys[QUERY_KEY_INDEX], batch.execution)


def _encode_batch_queries(learner: BaseLearner, batch: InnerLoopBatch, task: TaskState) -> Tensor:
    assert batch.query is not None
    keys = batch.keys[QUERY_KEY_INDEX] if batch.is_training else None
    return create_query_encoder(learner, batch.weights, batch.query, keys, batch.execution)(task).features


def detach_unless_training(batch: InnerLoopBatch, task: TaskState) -> TaskState:
    """Return `task`, detached from the autograd graph unless `batch` is in training mode."""
    return task if batch.is_training else map_tensors(Tensor.detach, task)
