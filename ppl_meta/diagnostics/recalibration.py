"""Refit the calibration's temperature and a conformal threshold on validation episodes of one shape."""

import json
import math
from dataclasses import asdict, dataclass
from typing import Self

import torch
from torch import Tensor

from ppl_meta.calibration.conformal import compute_conformity_scores, compute_marginal_thresholds, select_sets
from ppl_meta.calibration.temperature import apply_temperature
from ppl_meta.errors import InputError
from ppl_meta.structures.episode import EpisodeShape
from ppl_meta.training.calibration import fit_log_temperature
from ppl_meta.training.run import Run
from ppl_meta.training.run_directory import RunDirectory
from ppl_meta.training.serialization.migrations import remove_standardization
from ppl_meta.utils.atomic_io import wrap_read_errors
from ppl_meta.utils.parameters import compute_checksum


@dataclass(frozen=True)
class Recalibration:
    """An additional temperature and a threshold for prediction sets. `predict` does not apply them."""

    temperature: float
    """The divisor of the log-probabilities."""
    coverage: float
    """The nominal fraction of prediction sets that contain the true class."""
    threshold: float
    """A class is in a query's set if its tempered probability is the highest, or at least this."""
    episodes: int
    """The total number of validation episodes used to fit the temperature and the threshold."""

    @classmethod
    def fit(cls, log_probs: Tensor, labels: Tensor, coverage: float = 0.95) -> Self:
        """Fit the temperature on half of the episodes, and the threshold on the other half.

        Args:
            log_probs: Predictions on validation classes, of shape [episode, query, class].
            labels: The true class indices, of shape [episode, query].
            coverage: The nominal fraction of prediction sets that contain the true class.
        """
        temperature_half, threshold_half = slice(None, None, 2), slice(1, None, 2)
        temperature = math.exp(fit_log_temperature(log_probs[temperature_half], labels[temperature_half]))
        tempered = _divide_by_temperature(log_probs[threshold_half], temperature)
        # Episodes are exchangeable but their queries are not, so the finite-sample correction is for one
        # episode instead of one image: conformal risk control (Angelopoulos et al. 2024).
        episode_count, query_count = labels[threshold_half].shape
        error_rate, threshold = 1 - coverage - coverage / episode_count, 0.0
        if error_rate > -1e-9:
            scores = (
                compute_conformity_scores(tempered).gather(-1, labels[threshold_half][..., None]).flatten()
            )
            error_rate += 1 / (episode_count * query_count)
            log_threshold = compute_marginal_thresholds(
                scores, scores.new_zeros(len(scores), dtype=torch.long), 1, error_rate
            )
            threshold = min(1.0, float(log_threshold.exp()))
        return cls(temperature, coverage, threshold, len(labels))

    def log_probs(self, log_probs: Tensor) -> Tensor:
        """Apply the temperature to `log_probs` [..., class], and renormalize."""
        return _divide_by_temperature(log_probs, self.temperature)

    def probabilities(self, probabilities: Tensor) -> Tensor:
        """Apply the temperature to `probabilities` [..., class], the output of `predict`."""
        return self.log_probs(probabilities.log()).exp()

    def sets(self, probabilities: Tensor) -> Tensor:
        """Return the prediction sets as a mask [..., class], for `probabilities` from `predict`."""
        tempered = self.log_probs(probabilities.log())
        return select_sets(tempered, tempered.new_tensor(self.threshold, dtype=torch.float64).log())


def _divide_by_temperature(log_probs: Tensor, temperature: float) -> Tensor:
    as_one_task = log_probs.reshape(1, -1, log_probs.shape[-1])
    return apply_temperature(as_one_task, log_probs.new_tensor([temperature]).log()).view_as(log_probs)


def _compute_weights_checksum(run: Run) -> str:
    return compute_checksum(remove_standardization(run.learner.state_dict()))


def _get_recalibration_filename(ways: int, shots: int) -> str:
    return f"calibration/{ways}-way-{shots}-shot.json"


def store_recalibration(run: Run, shape: EpisodeShape, recalibration: Recalibration) -> None:
    """Write `recalibration` to the directory of `run`, if it has one, keyed by `shape` and the weights."""
    if run.path is not None:
        content = json.dumps(
            asdict(recalibration) | {"weights": _compute_weights_checksum(run), "of": "predict"}, indent=2
        )
        RunDirectory(run.path).write_file(
            _get_recalibration_filename(shape.ways, shape.shots), content.encode() + b"\n"
        )


def load_recalibration(run: Run, ways: int | None = None, shots: int | None = None) -> Recalibration:
    """Load what `diagnose` stored with `run` for these `ways` and `shots`, which default to the run's."""
    default_shape = run.learner.episode_shape
    ways, shots = ways or default_shape.ways, shots or default_shape.shots
    if run.path is not None and (directory := RunDirectory(run.path)).has_file(
        name := _get_recalibration_filename(ways, shots)
    ):
        with wrap_read_errors(directory.path / name) as path:
            stored = json.loads(path.read_bytes())
            if stored.pop("weights") == _compute_weights_checksum(run):
                if stored.pop("of", None) is None and (calibration := run.learner.calibration):
                    # Older files were fitted to raw probabilities, so divide out the run's own temperature.
                    counts = torch.full((1, ways), float(shots))
                    stored["temperature"] /= float(calibration.compute_log_temperature(counts).exp())
                return Recalibration(**stored)
    raise InputError(
        f"The run has no calibration of its present weights for {ways}-way {shots}-shot episodes. "
        f"Run ppl-meta diagnose with --ways {ways} --shots {shots}."
    )
