"""Measure the probabilities of `predict`: recall under class imbalance, calibration and novelty, as CSV.

Each RUN is measured on its own test classes, and each --encoder on those of --dataset or --data.
"""

import csv
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import torch
from torch import Tensor

import ppl_meta as pm
from ppl_meta.calibration.outputs import Prediction
from ppl_meta.diagnostics.calibration_checks import compute_auroc
from ppl_meta.evaluation.episode_runner import EpisodeRunner, concatenate_predictions
from ppl_meta.evaluation.episodes import create_episode_keys
from ppl_meta.evaluation.features import create_episode_sampler
from ppl_meta.evaluation.intervals import Estimate, bootstrap_statistic, estimate_calibration_error
from ppl_meta.evaluation.seed_intervals import compute_t_half_width
from ppl_meta.structures.episode import Episode
from ppl_meta.studies import Script
from ppl_meta.utils import metrics
from ppl_meta.utils.random import create_root_key, sample_uniform

WAYS, MAX_SHOTS, QUERIES = 5, 10, 5
CLASS_SIZE_DRAW_COUNT, NOISE_TASK_COUNT = 40, 4
LABELS = torch.arange(WAYS).repeat_interleave(QUERIES)
KNOWN_COUNT = len(LABELS)
"""The number of in-distribution queries. They precede the out-of-distribution (OOD) queries."""
CPU = torch.device("cpu")


def subsample_split(split: pm.Split, max_classes: int, max_images: int) -> pm.Split:
    """Select up to `max_classes` evenly spaced classes of `split`, and the first `max_images` of each."""
    class_count = len(split.classes)
    class_indices = torch.linspace(0, class_count - 1, min(max_classes, class_count)).long().tolist()
    class_rows = [split.rows_of(index)[:max_images] for index in class_indices]
    rows, pixels = torch.cat(class_rows), split.pixels
    subset = pixels._replace(images=pixels.images[rows], aspect_ratios=pixels.aspect_ratios[rows])
    names = tuple(split.classes[index] for index in class_indices)
    return replace(split, classes=names, counts=tuple(map(len, class_rows)), load=lambda _: subset)


def predict_episodes(runner: EpisodeRunner, class_sizes: Sequence[Sequence[int]]) -> Prediction:
    """Predict the episodes of `runner`, divided equally among the lists in `class_sizes`."""

    def predict_batch(episode: Episode) -> Prediction:
        return runner.predict_queries(
            runner.create_calibrated_predictor(episode, runner.fit_raw_predictor(episode)), episode
        )

    return concatenate_predictions(
        [
            batch
            for start, sizes in enumerate(class_sizes)
            for batch in runner.map_batches(sizes, predict_batch, slice(start, None, len(class_sizes)))
        ]
    )


def measure_noise_novelty(learner: pm.Learner, split: pm.Split) -> float:
    """Return the mean novelty of uniform noise after adapting `learner` to 1-shot tasks of `split`."""
    noise = sample_uniform(create_root_key(0, "noise", CPU), (2, *split.image_shape))
    sampler = pm.data.EpisodeSampler(split, pm.EpisodeShape(WAYS, 1, 1), CPU)
    supports = sampler.sample_episode(create_episode_keys(0, NOISE_TASK_COUNT, CPU)).support.images
    posteriors = (learner.adapt(images, range(WAYS)) for images in supports)
    return float(torch.cat([posterior.predict_with_novelty(noise)[1] for posterior in posteriors]).mean())


def compute_ood_auroc(scores: Tensor) -> float:
    """Return the AUROC for OOD detection of `scores`, of shape `(num_episodes, num_queries)`."""
    return compute_auroc(*scores.tensor_split([KNOWN_COUNT], 1))


def get_half_width(estimate: Estimate) -> float:
    return max(estimate["high"] - estimate["value"], estimate["value"] - estimate["low"])


def measure_learner(learner: pm.Learner, split: pm.Split, episodes: int) -> dict[str, Any]:
    """Return the recall, calibration and novelty columns of `learner` over `episodes` tasks of `split`."""
    shape = pm.EpisodeShape(WAYS, MAX_SHOTS, QUERIES)
    runner = EpisodeRunner(
        learner, create_episode_sampler(learner, split, shape), shape, episodes, 0, learner.has_novelty
    )
    uniform = sample_uniform(create_root_key(0, "sizes", CPU), (CLASS_SIZE_DRAW_COUNT, WAYS))
    class_sizes = {
        "1": [[1] * WAYS],
        "5": [[5] * WAYS],
        "mixed": (1 + (MAX_SHOTS * uniform).long()).tolist(),
        "small": [[1] + [MAX_SHOTS] * (WAYS - 1)],
    }
    predictions = {name: predict_episodes(runner, sizes) for name, sizes in class_sizes.items()}
    percent_correct = {
        name: 100 * metrics.compute_correctness(prediction.log_probs[:, :KNOWN_COUNT], LABELS)
        for name, prediction in predictions.items()
    }
    balanced, imbalanced = (percent_correct[name][:, :QUERIES].mean(1) for name in ("1", "small"))
    row: dict[str, Any] = {
        "recall_among_equals": balanced.mean(),
        "recall_beside_large": imbalanced.mean(),
        "recall_change_ci95": compute_t_half_width(imbalanced - balanced),
    }
    for name in ("1", "5", "mixed"):
        log_probs, correct = predictions[name].log_probs[:, :KNOWN_COUNT], percent_correct[name]
        pooled_bins = metrics.compute_reliability_bins(log_probs.flatten(0, 1), LABELS.repeat(episodes))
        episode_bins = metrics.compute_reliability_bins(log_probs, LABELS)
        row |= {
            f"accuracy_{name}": correct.mean(),
            f"ci95_{name}": compute_t_half_width(correct.mean(1)),
            f"ece_{name}": pooled_bins.ece,
            f"ece_{name}_ci95": get_half_width(estimate_calibration_error(episode_bins)),
            f"excess_confidence_{name}": log_probs.amax(-1).exp().mean() - correct.mean() / 100,
        }
    for name in ("1", "5"):
        novelty, baseline = predictions[name].novelty, -predictions[name].log_probs.amax(-1)
        keys = f"auroc_novelty_{name}", f"auroc_top_{name}", f"auroc_gain_{name}_ci95"
        row |= dict.fromkeys(keys)
        if novelty is not None:
            gain = bootstrap_statistic(
                lambda scores, reference: compute_ood_auroc(scores) - compute_ood_auroc(reference),
                novelty,
                baseline,
            )
            values = compute_ood_auroc(novelty), compute_ood_auroc(baseline), get_half_width(gain)
            row.update(zip(keys, values, strict=True))
    novelty = predictions["1"].novelty
    row["novelty_known_1"] = None if novelty is None else novelty[:, :KNOWN_COUNT].sigmoid().mean()
    row["novelty_noise_1"] = None if novelty is None else measure_noise_novelty(learner, split)
    return {key: value if value is None else round(float(value), 3) for key, value in row.items()}


@click.command(cls=Script, help=__doc__)
@click.argument("runs", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option(
    "--encoder", "encoders", multiple=True, help="A pretrained encoder, such as timm:resnet18.a1_in1k."
)
@click.option("--dataset")
@click.option("--data", type=click.Path(exists=True))
@click.option("--split", type=click.Choice(["test", "val"]), default="test", show_default=True)
@click.option("--episodes", type=click.IntRange(2), default=400, show_default=True)
@click.option("--classes", default=1000, show_default=True, help="The maximum number of classes.")
@click.option("--images", default=600, show_default=True, help="The maximum number of images per class.")
@click.option("--raw", is_flag=True, help="Measure the runs' raw predictions, without calibration.")
def main(
    runs: tuple[Path, ...],
    encoders: tuple[str, ...],
    dataset: str | None,
    data: str | None,
    split: str,
    episodes: int,
    classes: int,
    images: int,
    raw: bool,
) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    for index, source in enumerate([*runs, *encoders]):
        if isinstance(source, Path):
            run = pm.load_run(source)
            learner, loaded_dataset, name = run.learner, run.dataset, source.name
            learner.calibration = None if raw else learner.calibration
        else:
            learner = pm.EmpiricalBayes(pm.Pretrained(source))
            loaded_dataset, name = pm.load_dataset(dataset, data), source
        subset = subsample_split(loaded_dataset.split(split).reframed(learner.framing), classes, images)
        row = {
            "learner": name,
            "data": loaded_dataset.name,
            "split": split,
            "updates": run.config.training["iterations"] if isinstance(source, Path) else 0,
            "calibrated": learner.calibration is not None,
            "transductive": learner.transductive,
            "episodes": episodes,
            "classes": len(subset.classes),
            "images": max(subset.counts),
        } | measure_learner(learner.build(subset.image_shape), subset, episodes)
        writer.writerows([row.values()] if index else [row.keys(), row.values()])
        sys.stdout.flush()


if __name__ == "__main__":
    main()
