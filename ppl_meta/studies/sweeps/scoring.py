"""The metrics that a sweep adds to a job's result: the ECE's interval, the evidence and the guide's gap."""

import math
from dataclasses import dataclass

import torch

from ppl_meta.data import Split
from ppl_meta.diagnostics.frozen_tasks import CPU, FrozenTasks
from ppl_meta.diagnostics.frozen_tasks.core import to_cpu_float64
from ppl_meta.diagnostics.marginal_likelihood import (
    EvidenceEstimate,
    estimate_elbo,
    estimate_log_evidence,
    has_exact_guide,
)
from ppl_meta.evaluation.episodes import Evaluation
from ppl_meta.evaluation.intervals import estimate_calibration_error
from ppl_meta.learners.base.head import STANDARDIZATION_PREFIX
from ppl_meta.learners.prototype import PrototypeLearner
from ppl_meta.structures.episode import EpisodeShape
from ppl_meta.studies.jobs import EvaluationSpec, Job, ResultRecord
from ppl_meta.studies.sweeps.evidence_fit import (
    EvidenceFit,
    TaskBatch,
    count_shrinkage_coefficients,
    find_model_weights,
    maximize_evidence,
    shrink_weights,
)
from ppl_meta.studies.sweeps.evidence_tasks import create_task_batches, encode_tasks, sample_balanced_tasks
from ppl_meta.training.run import Run
from ppl_meta.utils.allocator import retain_freed_memory
from ppl_meta.utils.metrics import compute_reliability_bins
from ppl_meta.utils.parameters import Weights
from ppl_meta.utils.random import create_root_key, sample_normal

EVIDENCE_TASK_COUNT, HELD_OUT_SHOTS = 24, 4
_GUIDE_GAP_TASK_COUNT = 4
_MIN_CROSS_FIT_CLASS_COUNT = 4  # a task has at least two classes; with fewer, the weights are not shrunk
_MAX_TRAINING_IMAGE_COUNT, _MAX_TRAINING_VALUE_COUNT = 4096, 2**19
_INITIAL_NOISE_SCALE = 1e-3  # zero loadings and identical mixture components are saddle points
_MAX_EVIDENCE_ERROR = 1.0  # in nats per image; a larger error would make the ranking unreliable
SEPARATE_ENCODERS_REASON = (
    "Each variant trained its own encoder, and densities of different embeddings cannot be compared."
)


@dataclass(eq=False)
class VariantJob(Job):
    """A job that trains one variant of a sweep."""

    def compute_extra_metrics(self, run: Run, spec: EvaluationSpec, evaluation: Evaluation) -> ResultRecord:
        ece = estimate_calibration_error(compute_reliability_bins(evaluation.log_probs, evaluation.labels))
        return {"ece_ci95": ece["high"] - ece["value"]} | self.compute_evidence_metrics(run, spec)

    def compute_evidence_metrics(self, run: Run, spec: EvaluationSpec) -> ResultRecord:
        """Return the evidence metrics of `run` on `spec`, or `{"no_evidence": reason}`."""
        return {"no_evidence": SEPARATE_ENCODERS_REASON}


def _get_usable_classes(run: Run, split_name: str, spec: EvaluationSpec) -> tuple[Split, int]:
    """Return the classes of a split that are large enough for `spec`, and the shots of the evidence tasks."""
    split, _ = run.dataset.split(split_name).fitted(EpisodeShape(spec.ways, spec.shots, 1))
    return split, min(spec.shots + HELD_OUT_SHOTS, *split.counts)


def sample_trained_tasks(run: Run, spec: EvaluationSpec) -> FrozenTasks:
    """Return a few held-out tasks of `spec` with the evidence's shots, under the trained weights of `run`."""
    split, shots = _get_usable_classes(run, spec.split, spec)
    return FrozenTasks.sample(
        run.learner, split, spec.ways, min(shots, min(split.counts) - 1), _GUIDE_GAP_TASK_COUNT
    )


def estimate_guide_gap(tasks: FrozenTasks) -> float | None:
    """Return KL(guide ‖ posterior) on `tasks` in nats per image, or None if it is not finite."""
    if has_exact_guide(tasks):
        return 0.0
    gap = (estimate_log_evidence(tasks).log_evidence - estimate_elbo(tasks)).sum() / tasks.support.mask.sum()
    return max(0.0, float(gap)) if gap.isfinite() else None


def fit_generative_weights(
    run: Run, spec: EvaluationSpec, initial_weights: Weights, trainable_names: list[str]
) -> tuple[Weights, EvidenceFit]:
    """Maximize the evidence of the training classes of `run`, on tasks like those that score `spec`.

    Args:
        run: Provides the data, the encoder and the program. Its head's trained weights are not read.
        spec: The evaluation.
        initial_weights: The weights of the untrained head.
        trainable_names: The weights to fit, if the model reads them.

    Returns:
        `initial_weights` with any standardization estimated, and the fit of those that the model reads.
    """
    learner, (split, shots) = run.learner, _get_usable_classes(run, "train", spec)
    assert isinstance(learner, PrototypeLearner)
    ways = min(spec.ways, len(split.classes))
    max_image_count = min(
        _MAX_TRAINING_IMAGE_COUNT, _MAX_TRAINING_VALUE_COUNT // learner.head.embedding.latent
    )
    pass_count = math.ceil(sum(split.counts) / len(split.classes) / shots)
    task_count = min(
        pass_count * (len(split.classes) // ways), max(EVIDENCE_TASK_COUNT, max_image_count // (ways * shots))
    )
    encoded = encode_tasks(
        learner,
        split,
        *sample_balanced_tasks(split, torch.arange(len(split.classes)), ways, shots, task_count),
    )
    weights = to_cpu_float64(initial_weights)
    if learner.standardise:
        stats = learner.estimate_standardization(weights, encoded.features, encoded.slots)
        weights |= {f"{STANDARDIZATION_PREFIX}.{name}": value for name, value in stats.items()}
    batches = create_task_batches(learner, weights, encoded)
    initial_params = {
        name: value + _INITIAL_NOISE_SCALE * sample_normal(create_root_key(0, name, CPU), value.shape)
        for name, value in find_model_weights(batches[0], trainable_names).items()
    }
    return weights, maximize_evidence(batches, initial_params)


def _estimate_fold_evidence(folds: list[list[TaskBatch]], fits: list[EvidenceFit]) -> EvidenceEstimate:
    """Estimate the evidence of each of `folds` under the entry of `fits` from the other fold, if any."""
    parts = [
        estimate_log_evidence(batch.bind_weights(fit.weights))
        for batches, fit in zip(folds, reversed(fits), strict=True)
        for batch in batches
    ]
    return EvidenceEstimate(*map(torch.cat, zip(*parts, strict=True)))


@torch.no_grad()
def estimate_held_out_evidence(
    run: Run, spec: EvaluationSpec, initial_weights: Weights, trainable_names: list[str]
) -> ResultRecord:
    """Fit the model of `run` by evidence, and score it on the classes of `spec.split`.

    Those classes form two folds. The fitted weights are shrunk on one fold and scored on the other, so no
    class is scored by weights that were fitted to it. The arguments are those of `fit_generative_weights`.

    Returns:
        The log evidence and its error in nats per image, and log p(further images | first `spec.shots`) in
        nats per task; or `{"no_evidence": reason}`.
    """
    learner, (split, shots) = run.learner, _get_usable_classes(run, spec.split, spec)
    assert isinstance(learner, PrototypeLearner)
    class_order = torch.randperm(len(split.classes), generator=torch.Generator().manual_seed(0))
    fold_count = 2 if len(class_order) >= _MIN_CROSS_FIT_CLASS_COUNT else 1
    ways = min(spec.ways, len(class_order) // fold_count)
    fold_indices = [
        sample_balanced_tasks(split, classes, ways, shots, EVIDENCE_TASK_COUNT // fold_count)
        for classes in class_order.tensor_split(fold_count)
    ]

    def create_folds(weights: Weights, shot_count: int) -> list[list[TaskBatch]]:
        return [
            create_task_batches(
                learner, weights, encode_tasks(learner, split, classes, rows[..., :shot_count])
            )
            for classes, rows in fold_indices
        ]

    with retain_freed_memory(CPU):
        weights, training_fit = fit_generative_weights(run, spec, initial_weights, trainable_names)
        if not math.isfinite(training_fit.objective):
            return {"no_evidence": "The model's density of the training classes is not finite."}
        folds = create_folds(weights, shots)
        fits = (
            [shrink_weights(batches, training_fit.weights) for batches in folds]
            if fold_count > 1
            else [training_fit]
        )
        joint = _estimate_fold_evidence(folds, fits)
        support = (
            _estimate_fold_evidence(create_folds(weights, spec.shots), fits) if shots > spec.shots else None
        )
    error = joint.mean_error / (ways * shots)
    if not (joint.log_evidence.isfinite().all() and error <= _MAX_EVIDENCE_ERROR):
        return {"no_evidence": f"Annealing did not converge. Its error is {error:.2g} nats per image."}
    class_count = len(torch.cat([classes for classes, _ in fold_indices]).unique())
    metrics: ResultRecord = {
        "episode_log_evidence": (joint.log_evidence / (ways * shots)).tolist(),
        "log_evidence_error": error,
        # Each fitted coefficient is expected to cost half a nat in each fold (Akaike 1974).
        "shrinkage_error": (fold_count - 1)
        * count_shrinkage_coefficients(training_fit.weights)
        / (class_count * shots),
        "training_elbo": training_fit.objective,
        "evidence_converged": all(fit.has_converged for fit in (training_fit, *fits)),
        "evidence_ways": ways,
        "evidence_shots": shots,
        "evidence_classes": class_count,
    }
    if support is not None and support.log_evidence.isfinite().all():
        metrics["episode_predictive"] = (joint.log_evidence - support.log_evidence).tolist()
        metrics["predictive_error"] = math.hypot(joint.mean_error, support.mean_error) * EVIDENCE_TASK_COUNT
    return metrics
