"""E³BM: an ensemble of epoch-wise empirical Bayes models (Liu, Schiele and Sun, ECCV 2020).

Any base learner takes M inner steps. At step m a hyperprior, which is a Pyro module, sets a learning rate αₘ
and an ensemble weight, or vote, vₘ:

    input        hₘ = [the mean feature or another task descriptor, the RMS of the support gradient ∇Lₘ]
    rate, vote   αₘ = α′ₘ + λ₁·Ψ_α(hₘ, m)        vₘ = v′ₘ + λ₂·Ψ_v(hₘ, m)
    step         θₘ = θₘ₋₁ − αₘ·∇Lₘ
    prediction   logits = Σₘ vₘ · logits(query; θₘ)

The meta-loss is that prediction's cross-entropy, plus the KL of a stochastic hyperprior from its prior.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from pyro import poutine
from torch import Tensor

from ppl_meta.acceleration.execution import Execution
from ppl_meta.calibration.outputs import Prediction
from ppl_meta.inference.elbo import iter_site_terms
from ppl_meta.inference.inner_loop import InnerOptimizerState, scale_per_task
from ppl_meta.inference.params import use_local_pyro_settings
from ppl_meta.inference.sampling import CounterRngMessenger, StepSuffixMessenger, mark_per_step_sites
from ppl_meta.learners.base import adaptation
from ppl_meta.learners.base.adaptation import InnerLoopResult
from ppl_meta.learners.base.core import MetaLoss
from ppl_meta.learners.base.inner_loop_learner import BaseLearner
from ppl_meta.learners.base.state import AdaptationState, InnerLoopBatch, StepEnsemble, TaskState
from ppl_meta.models.hyperpriors.base import Hyperprior, HyperpriorOutput
from ppl_meta.models.likelihoods.base import logmeanexp_over_draws
from ppl_meta.structures.episode import Episode, SupportImages
from ppl_meta.utils.metrics import compute_log_loss
from ppl_meta.utils.parameters import Weights, select_by_prefix, swap_parameters
from ppl_meta.utils.random import derive_keys


class HyperpriorCarry(NamedTuple):
    """The state that is carried from one inner step to the next."""

    recurrent_state: Any
    """The hyperprior's recurrent state."""
    weighted_sum: Weights
    """The partial sum Σ vₘθₘ. For a linear base learner, this classifier equals the whole ensemble."""
    task_descriptor: Tensor | None
    """The task descriptor, cached for a linear base learner, whose steps do not change it."""


class EnsembleHistory(NamedTuple):
    """The per-step results from which the ensemble is built."""

    step_outputs: list[tuple[Tensor, Tensor, Tensor]]
    """Each step's rate, vote and KL divergence, all of shape `[task]`."""
    weighted_sum: Weights
    intermediate_states: tuple[TaskState, ...]
    """For a nonlinear base learner, the state after each step except the last."""


def sample_rate_and_vote(
    hyperprior: Hyperprior, weights: Weights, inputs: Tensor, step: Tensor, recurrent_state: Any, keys: Tensor
) -> tuple[HyperpriorOutput, Tensor]:
    """Run `hyperprior` on `inputs` at `step`. Return its output, and its KL `[task]` from its prior."""
    with use_local_pyro_settings(), swap_parameters(hyperprior, weights, training=False):
        with CounterRngMessenger(keys), mark_per_step_sites(), poutine.trace() as guide:
            output = hyperprior(inputs, step, recurrent_state)
        if not hyperprior.stochastic:
            return output, torch.zeros_like(output.rate)
        with poutine.block(), poutine.trace() as model, poutine.replay(trace=guide.trace):
            hyperprior.prior(len(inputs), step)
    terms = [term[:, 0] for _, term in iter_site_terms(guide.trace, model.trace, analytic=True)]
    return output, -torch.stack(terms).sum(0)


def compute_task_descriptor(
    learner: BaseLearner, batch: InnerLoopBatch, adapted: Weights, features: Tensor, queries: Tensor | None
) -> Tensor:
    """Return the hyperprior's descriptor `[task, n]` of the support `features` and any `queries`."""
    valid_mask, support_size = (batch.support.get_class_indices() != -1).to(features.dtype), features.shape[1]
    if queries is not None:
        features = torch.cat([features, queries], 1)
        valid_mask = torch.cat([valid_mask, torch.ones_like(queries[..., 0])], 1)
    features = learner.compute_hyperprior_features(
        select_by_prefix("head", batch.weights | adapted), features
    )
    mean = ((valid_mask / valid_mask.sum(1, keepdim=True))[:, None] @ features)[:, 0]
    hyperprior = cast(Hyperprior, learner.hyperprior)
    with (
        use_local_pyro_settings(),
        swap_parameters(hyperprior, select_by_prefix("hyperprior", batch.weights), training=False),
    ):
        return hyperprior.describe(mean, features[:, :support_size], batch.support.slots)


def take_ensemble_step(
    learner: BaseLearner, batch: InnerLoopBatch, optimizer_state: InnerOptimizerState, carry: HyperpriorCarry
) -> tuple[
    InnerLoopBatch,
    InnerOptimizerState,
    Tensor,
    HyperpriorCarry,
    tuple[Tensor, Tensor, Tensor],
    TaskState | None,
]:
    """Take one inner step of `learner` at the rate that its hyperprior sets.

    Returns:
        `batch`, the next optimizer state, the loss `[task]`, the next carry, the step's (rate, vote, KL), and
        the task state before the step, which is None for a linear base learner.
    """
    hyperprior, step_index = cast(Hyperprior, learner.hyperprior), optimizer_state.step_count

    def transform_gradients(
        gradients: Weights, task: TaskState, keys: Tensor, get_queries: Callable[[], Tensor]
    ) -> tuple[Weights, Any]:
        descriptor, signal = carry.task_descriptor, gradients[learner.signal_weight_name]
        if descriptor is None:
            query_features = get_queries() if hyperprior.transductive else None
            descriptor = compute_task_descriptor(
                learner, batch, task.adapted_weights, task.support_features.features, query_features
            )
        # The mean over classes of a softmax classifier's gradient is zero, so take the root mean square.
        inputs = torch.cat([descriptor, (signal.square().mean(1) + 1e-12).sqrt()], -1)
        hyperprior_weights = select_by_prefix("hyperprior", batch.weights)
        output, divergence = batch.execution(sample_rate_and_vote)(
            hyperprior, hyperprior_weights, inputs, step_index, carry.recurrent_state, keys
        )
        if not learner.is_signal_updated:
            gradients = gradients | {learner.signal_weight_name: torch.zeros_like(signal)}
        return scale_per_task(output.rate, gradients), (output, divergence, task)

    batch, optimizer_state, loss, (output, divergence, previous_state) = adaptation.take_inner_step(
        learner, batch, optimizer_state, transform_gradients
    )
    carry = carry._replace(recurrent_state=output.recurrent_state)
    step_output = output.rate, output.vote, divergence
    if not learner.is_linear:
        return (
            batch,
            optimizer_state,
            loss,
            carry,
            step_output,
            adaptation.detach_unless_training(batch, previous_state),
        )
    weighted = scale_per_task(output.vote, learner.compute_linear_weights(batch, optimizer_state.weights))
    weighted_sum = {name: carry.weighted_sum.get(name, 0) + value for name, value in weighted.items()}
    return batch, optimizer_state, loss, carry._replace(weighted_sum=weighted_sum), step_output, None


def run_ensemble_inner_loop(
    learner: BaseLearner, initial_state: InnerLoopResult
) -> tuple[InnerLoopResult, EnsembleHistory]:
    """Take all the inner steps from `initial_state`, and collect their results."""
    (batch, optimizer_state, _, pooled_stats), descriptor = initial_state, None
    if learner.is_linear:
        queries = batch.query if cast(Hyperprior, learner.hyperprior).transductive else None
        descriptor = batch.execution(compute_task_descriptor)(
            learner, batch, {}, batch.support.images, queries
        )
    carry, losses, step_outputs, states = HyperpriorCarry((None, None), {}, descriptor), [], [], []
    for step in range(1, learner.inner.steps + 1):
        with StepSuffixMessenger(step):
            batch, optimizer_state, loss, carry, step_output, previous_state = batch.execution(
                take_ensemble_step
            )(learner, batch, optimizer_state, carry)
        losses.append(loss)
        step_outputs.append(step_output)
        states += [previous_state] if previous_state else []
    # Each step starts by encoding under the previous step's weights, which gives that step's member.
    history = EnsembleHistory(step_outputs, carry.weighted_sum, tuple(states[1:]))
    return InnerLoopResult(batch, optimizer_state, losses, pooled_stats), history


def finalize_ensemble_state(
    learner: BaseLearner, weights: Weights, loop_result: InnerLoopResult, history: EnsembleHistory
) -> AdaptationState:
    """Return the adapted state of `loop_result`, with the ensemble that `history` describes."""
    state = adaptation.finalize_inner_state(learner, weights, loop_result)
    rates, votes, divergences = (torch.stack(column).T for column in zip(*history.step_outputs, strict=True))
    members = (
        (state.final_task_state._replace(adapted_weights=history.weighted_sum),)
        if learner.is_linear
        else (*history.intermediate_states, state.final_task_state)
    )
    return state._replace(ensembles=(StepEnsemble(rates, votes, members, divergences.sum(1)),))


def combine_member_log_probs(learner: BaseLearner, ensemble: StepEnsemble, log_probs: list[Tensor]) -> Tensor:
    """Return the log-softmax of the members' `log_probs`, weighted by the unnormalized votes of `ensemble`.

    Log-probabilities differ from logits by a constant, so this equals the weighted sum of logits.
    """
    if learner.is_linear:
        return log_probs[0]
    return (torch.stack(log_probs, -1) * ensemble.votes[:, None, None]).sum(-1).log_softmax(-1)


def compute_meta_loss(
    learner: BaseLearner, weights: Weights, episode: Episode, query: Tensor | None, execution: Execution
) -> MetaLoss:
    """Return the ensemble's meta-loss on `episode`. `query` is None unless the steps read the queries."""
    initial_state = execution(adaptation.init_inner_state)(
        learner, weights, episode.support, query, episode.keys, execution, True
    )
    # A single trace of all members' predictions would grow with the step count, so each is traced separately.
    return (execution(_compute_outer_loss) if learner.is_linear else _compute_outer_loss)(
        learner, weights, *run_ensemble_inner_loop(learner, initial_state), episode
    )


def _compute_outer_loss(
    learner: BaseLearner,
    weights: Weights,
    loop_result: InnerLoopResult,
    history: EnsembleHistory,
    episode: Episode,
) -> MetaLoss:
    state = finalize_ensemble_state(learner, learner.get_effective_weights(weights), loop_result, history)
    (ensemble,), labels = state.ensembles, episode.labels
    encode_queries = adaptation.create_training_query_encoder(learner, state, loop_result, episode)
    encoded = [encode_queries(member) for member in ensemble.members]
    results = [
        learner.compute_query_loss(state, member, queries.features, labels, loop_result.batch.execution)
        for member, queries in zip(ensemble.members, encoded, strict=True)
    ]
    loss, last_log_probs = results[-1]
    log_probs = combine_member_log_probs(learner, ensemble, [result[1] for result in results])
    # Replace the last step's cross-entropy, and keep its other terms, such as a support ELBO.
    loss = loss + (compute_log_loss(log_probs, labels) - compute_log_loss(last_log_probs, labels)).mean()
    loss = loss + cast(Hyperprior, learner.hyperprior).kl_weight * ensemble.kl_divergence.mean()
    return adaptation.add_auxiliary_terms(learner, state, loop_result, episode, encoded[-1], loss, log_probs)


def fit_ensembles(
    learner: BaseLearner,
    weights: Weights,
    support: SupportImages,
    query: Tensor | None,
    keys: Tensor,
    execution: Execution,
) -> AdaptationState:
    """Adapt to `support` at test time, with one ensemble for each draw of the hyperprior."""
    states, hyperprior = [], cast(Hyperprior, learner.hyperprior)
    for draw in range(hyperprior.draws if hyperprior.stochastic else 1):
        draw_keys = derive_keys(keys, draw) if draw else keys
        initial_state = execution(adaptation.init_inner_state)(
            learner, weights, support, query, draw_keys, execution, False
        )
        states.append(
            finalize_ensemble_state(learner, weights, *run_ensemble_inner_loop(learner, initial_state))
        )
    return states[0]._replace(ensembles=tuple(state.ensembles[0] for state in states))


def predict_with_ensembles(
    learner: BaseLearner,
    state: AdaptationState,
    classify_queries: Callable[[TaskState, bool], Prediction],
    detailed: bool,
) -> Prediction:
    """Average the ensembles of `state`, calling `classify_queries` on each member.

    If `detailed`, the result includes the novelty after the last step.
    """
    draws = torch.stack(
        [
            combine_member_log_probs(
                learner, ensemble, [classify_queries(member, False).log_probs for member in ensemble.members]
            )
            for ensemble in state.ensembles
        ]
    )
    return Prediction(
        logmeanexp_over_draws(draws),
        draws if len(draws) > 1 else None,
        classify_queries(state.final_task_state, True).novelty if detailed else None,
        torch.stack([ensemble.rates for ensemble in state.ensembles]),
        torch.stack([ensemble.votes for ensemble in state.ensembles]),
    )
