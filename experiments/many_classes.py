"""Measure the CPU milliseconds of adaptation and prediction against the number of classes, as CSV.

Each RUN must encode images independently. The support features are random, with one per class.
"""

import csv
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click
import torch

import ppl_meta as pm
from ppl_meta.studies import Script


def measure_milliseconds(function: Callable[[], object], repeats: int) -> float:
    """Return the median CPU time of `function` over `repeats` calls."""
    times = []
    for _ in range(repeats):
        start_time = time.process_time()
        function()
        times.append(1000 * (time.process_time() - start_time))
    return round(statistics.median(times), 1)


def measure_latencies(learner: pm.Learner, class_count: int) -> dict[str, float]:
    """Time `learner` on a task with `class_count` classes, and return the CSV row."""
    images = torch.rand(100, *learner.image_shape)
    features = learner.features(images[:8])
    support = features.mean(0) + features.std(0) * torch.randn(class_count, features.shape[1])
    start_time = time.process_time()
    posterior = learner.adapt_to_features(support, range(class_count))
    posterior.predict_with_novelty(images[:1])
    return {
        "classes": class_count,
        "adapt_and_first_query": round(1000 * (time.process_time() - start_time), 1),
        "encode_one": measure_milliseconds(partial(learner.features, images[:1]), 21),
        "one_query": measure_milliseconds(partial(posterior.predict_with_novelty, images[:1]), 21),
        "hundred_queries": measure_milliseconds(partial(posterior.predict_with_novelty, images), 1),
    }


@click.command(cls=Script, help=__doc__)
@click.argument("runs", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option(
    "--encoder", "encoders", multiple=True, help="A pretrained encoder, such as timm:resnet18.a1_in1k."
)
def main(runs: tuple[Path, ...], encoders: tuple[str, ...]) -> None:
    learners = {run.name: pm.load_run(run, device="cpu").learner for run in runs}
    learners |= {name: pm.EmpiricalBayes(pm.Pretrained(name)) for name in encoders}
    rows = [
        {"learner": name} | measure_latencies(learner.build(learner.framing.shape), class_count)
        for name, learner in learners.items()
        for class_count in (100, 1000, 10_000)
    ]
    writer = csv.DictWriter(sys.stdout, list(rows[0]) if rows else [], lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)


if __name__ == "__main__":
    main()
