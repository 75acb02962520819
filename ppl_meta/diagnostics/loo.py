"""Leave-one-out (LOO) cross-validation of the support set."""

from typing import NamedTuple

import torch
from torch import Tensor

from ppl_meta.calibration.temperature import Calibration, apply_temperature
from ppl_meta.diagnostics import arviz_calls
from ppl_meta.diagnostics.findings import Finding, create_skipped_finding
from ppl_meta.diagnostics.flat_sites import get_input_order
from ppl_meta.diagnostics.frozen_tasks import FrozenTasks
from ppl_meta.diagnostics.frozen_tasks.core import ProgramLearner, to_cpu_float64
from ppl_meta.errors import InputError
from ppl_meta.evaluation.seed_intervals import compute_t_half_width
from ppl_meta.learners.base.head import STANDARDIZATION_PREFIX, get_tempering
from ppl_meta.learners.base.posterior import Posterior
from ppl_meta.structures.gaussians import Gaussians
from ppl_meta.utils.metrics import compute_correctness, compute_log_loss

DEFAULT_DRAW_COUNT, DEFAULT_FOLD_COUNT = 1000, 50
_MAX_REFITS_PER_CHUNK, _MAX_VALUES_PER_CHUNK = 100, 2**18
SINGLETON_CLASS_REASON = "Leave-one-out needs at least two images per class."


class HeldOutPredictions(NamedTuple):
    """Predictions of each support image from a refit without it, in the layout of `Support.images`."""

    log_probs: Tensor
    """[task, class × shot, class]: the untempered log-probabilities of its label."""
    class_sizes: Tensor
    """[task, class × shot, class]: the number of images of each class in its refit."""
    log_densities: Tensor | None
    """[task, class × shot]: the log-density of its unstandardized embedding given its label, if defined."""

    def score_labels(self, tasks: FrozenTasks, calibration: Calibration | None) -> Tensor:
        """Return the labels' log-probabilities [task, class × shot], with the temperatures of `predict`."""
        log_probs = self.log_probs
        if (tempering := get_tempering(tasks.weights)) is not None:
            log_probs = (tempering * log_probs).log_softmax(-1)
        if calibration is not None:
            log_temperatures = calibration.compute_log_temperature(
                self.class_sizes.flatten(0, 1).clamp(min=1)
            )
            log_probs = apply_temperature(log_probs.flatten(0, 1)[:, None], log_temperatures).view_as(
                log_probs
            )
        return -compute_log_loss(log_probs, tasks.support.labels)


class LooScores(NamedTuple):
    """Log predictive densities [task, image] of the support images in input order, from refits."""

    labels: Tensor
    """The class indices."""
    label_log_probs: Tensor
    embeddings: Tensor | None = None
    """[task, image, latent]: the values that `embedding_log_densities` scores."""
    embedding_log_densities: Tensor | None = None


def get_psis_skip_reason(tasks: FrozenTasks) -> str | None:
    """Return the reason why PSIS-LOO is not valid for `tasks`, or None if it is."""
    return tasks.get_skip_reason(needs_fixed_prior=True, needs_density=True)


def psis_loo(tasks: FrozenTasks, draws: int = DEFAULT_DRAW_COUNT) -> Finding:
    """Run `az.loo` on the support images, treating guide samples as posterior samples.

    Args:
        tasks: The tasks whose support images are left out.
        draws: The number of guide samples.

    Returns:
        A finding with the "elpd", its "se", and the "unreliable_share" of images whose Pareto k exceeds
        ArviZ's "pareto_k_limit".
    """
    if reason := get_psis_skip_reason(tasks):
        return create_skipped_finding(reason)
    log_likelihood = tasks.pointwise_log_likelihood(tasks.latents(draws))[:, tasks.support.mask.flatten(1)]
    result = arviz_calls.compute_psis_loo(log_likelihood.numpy())
    return Finding(
        {
            "of": tasks.observed_site["name"],
            "images": log_likelihood.shape[1],
            "elpd": result.elpd,
            "se": result.se,
            "pareto_k_limit": result.pareto_k_limit,
            "unreliable_share": float((result.pareto_k > result.pareto_k_limit).mean()),
        }
    )


def predict_held_out(tasks: FrozenTasks, folds: int = DEFAULT_FOLD_COUNT) -> HeldOutPredictions:
    """Refit the guide of `tasks` without each of `folds` folds of the support images, and predict that fold.

    Consecutive images are in different folds, so this is leave-one-out if a task has at most `folds` images.
    """
    support, mask = tasks.support, tasks.support.mask.flatten(1)
    fold_indices = ((mask.cumsum(1) - 1) % folds).where(mask, -1)
    in_fold = fold_indices[:, None] == torch.arange(int(fold_indices.max()) + 1)[:, None]
    task_indices, held_out_masks = in_fold.any(-1).nonzero()[:, 0], in_fold[in_fold.any(-1)]
    results = support.loc.new_zeros(*mask.shape, 2 * support.ways + 1)
    chunk_size = max(1, min(_MAX_REFITS_PER_CHUNK, _MAX_VALUES_PER_CHUNK // support.loc[0].numel()))
    for indices, is_held_out in zip(
        task_indices.split(chunk_size), held_out_masks.split(chunk_size), strict=True
    ):
        copies = tasks.only(indices)
        retained = copies.support.mask & ~is_held_out.view_as(copies.support.mask)
        refitted = copies.refitted(copies.support._replace(mask=retained))
        slots = (~is_held_out).argsort(dim=1, stable=True)[:, : int(is_held_out.sum(1).max())]
        rows = indices[:, None].expand_as(slots)
        images = Gaussians(*(values[rows, slots] for values in support.images))
        log_probs = refitted.classify(images)
        log_densities = (
            refitted.compute_log_densities(images, support.labels[rows, slots])
            if tasks.has_embedding_density
            else log_probs[..., 0]
        )
        columns = log_probs, refitted.support.counts.mT.expand_as(log_probs), log_densities[..., None]
        is_valid = is_held_out.gather(1, slots)
        results[rows[is_valid], slots[is_valid]] = torch.cat(columns, -1)[is_valid]
    log_probs, class_sizes, log_densities = results.split(support.ways, -1)
    between_variance = tasks.weights.get(f"{STANDARDIZATION_PREFIX}.between", torch.ones(()))
    log_densities = log_densities[..., 0] - support.loc.shape[-1] * between_variance.log() / 2
    return HeldOutPredictions(log_probs, class_sizes, log_densities if tasks.has_embedding_density else None)


def _score_with_fixed_embeddings(posterior: Posterior, folds: int) -> LooScores:
    """Return `compute_loo_scores` from batched refits of the guide."""
    tasks = FrozenTasks.of(posterior)
    predictions = predict_held_out(tasks, folds)
    log_probs, log_densities = (
        predictions.score_labels(tasks, posterior.predictor.calibration),
        predictions.log_densities,
    )
    features, slots, *_ = to_cpu_float64(tasks.learner.get_inference_state(posterior.state).support_features)
    order, rows = get_input_order(slots), torch.arange(len(slots))[:, None]
    scores = LooScores(tasks.support.labels[rows, order], log_probs[rows, order])
    if log_densities is None:
        return scores
    with torch.no_grad():
        embeddings = tasks.learner.head.embed_unstandardized(tasks.weights, features).loc
    return scores._replace(
        embeddings=embeddings[rows, slots.flatten(1)[rows, order]],
        embedding_log_densities=log_densities[rows, order],
    )


def _score_by_adapting(posterior: Posterior, folds: int) -> LooScores:
    """Return `compute_loo_scores` by adapting the learner to each fold's complement in turn."""
    examples, labels = posterior.examples()
    fold_indices = labels.argsort(stable=True).argsort() % folds
    scores = examples.new_zeros(len(labels), dtype=torch.float64)
    for is_held_out in fold_indices == fold_indices.unique()[:, None]:
        refitted = posterior.refitted(examples[~is_held_out], labels[~is_held_out], posterior.classes)
        log_probs = refitted.log_predict_examples(examples[is_held_out])
        scores[is_held_out] = -compute_log_loss(log_probs.double(), labels[is_held_out])
    return LooScores(labels[None].cpu(), scores[None].cpu())


def compute_loo_scores(posterior: Posterior, folds: int = DEFAULT_FOLD_COUNT) -> LooScores:
    """Score each support image of `posterior` under a refit without its fold, as in `predict_held_out`.

    Raises:
        InputError: If the learner cannot be refitted without a support image.
    """
    learner, calibration = posterior.learner, posterior.predictor.calibration
    if (
        isinstance(learner, ProgramLearner)
        and not (learner.adapted_weight_names or learner.transductive or getattr(learner, "hyperprior", None))
        and learner.keeps_own_rule
        and not (calibration and calibration.repairs_small_classes)
    ):
        if (learner.get_inference_state(posterior.state).support_features.slots >= 0).sum(-1).min() < 2:
            learner.check_empty_classes()
        return _score_with_fixed_embeddings(posterior, folds)
    if posterior.examples()[1].bincount().min() < 2:
        raise InputError(SINGLETON_CLASS_REASON)
    return _score_by_adapting(posterior, folds)


def refit_loo(tasks: FrozenTasks) -> Finding:
    """Predict each support image in `tasks` with the guide refitted without that image.

    Unlike `psis_loo`, this is valid for any model. A task of over 50 images is split into 50 folds.

    Returns:
        A finding with the labels' "accuracy" and "nll" and, if the model defines it, the embeddings' mean
        "log_density", each with a 95% half-width.
    """
    if tasks.support.counts.min() < 2:
        return create_skipped_finding(SINGLETON_CLASS_REASON)
    mask, predictions = tasks.support.mask.flatten(1), predict_held_out(tasks)
    task_indices, log_probs, labels = (
        mask.nonzero()[:, 0],
        predictions.log_probs[mask],
        tasks.support.labels[mask],
    )
    losses, correctness = compute_log_loss(log_probs, labels), compute_correctness(log_probs, labels)

    def compute_ci95(values: torch.Tensor) -> float:
        """Treat tasks as the independent units if there are several, since a task's images share classes."""
        by_task = task_indices.bincount(values) / task_indices.bincount()
        return compute_t_half_width(by_task if len(by_task) > 1 else values)

    numbers = {}
    if predictions.log_densities is not None:
        log_densities = predictions.log_densities[mask]
        numbers = {
            "log_density": float(log_densities.mean()),
            "log_density_ci95": compute_ci95(log_densities),
        }
    return Finding(
        numbers
        | {
            "images": len(labels),
            "accuracy": float(correctness.mean()),
            "accuracy_ci95": max(
                compute_ci95(correctness), 3 / len(correctness)
            ),  # the rule of three, for 0% or 100%
            "nll": float(losses.mean()),
            "nll_ci95": compute_ci95(losses),
        }
    )
