"""Measure the CPU time and the ELBO of models that need the automatic guide. Each command prints JSON."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch

import ppl_meta as pm
from ppl_meta.component.user_code import UserCode
from ppl_meta.diagnostics.frozen_tasks import FrozenTasks
from ppl_meta.utils.command_line import Script, expand_dotted_key
from timing.svi_peers import fit_with_numpyro, fit_with_pyro
from timing.svi_schedule import compare_schedules, estimate_fitted_elbo

HORSESHOE = f"{Path(__file__).parents[2] / 'examples' / 'horseshoe.py'}:horseshoe"
CONJUGATE_VARIANT = "prior=gaussian"
DEFAULT_VARIANTS = "prior=student-t", "prior=horseshoe", "likelihood=normal-gamma", "likelihood=student-t"
_TASK_CHUNK_SIZE, _MAX_PYRO_TASK_COUNT, _CONVERGED_STEP_COUNT = 50, 10, 150
_MAX_ELBO_DIFFERENCE = 0.01  # nats per latent dimension and class

main = click.Group(help=__doc__)
features_argument = click.argument("features", type=click.Path(exists=True, dir_okay=False, path_type=Path))
variant_option = click.option(
    "--variant", "variants", multiple=True, default=DEFAULT_VARIANTS, show_default=True, metavar="KEY=NAME"
)


def measure_cpu_seconds(function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    """Return the CPU time of `function(*arguments)`, including any child processes, and its result."""
    start_time = time.process_time() + sum(os.times()[2:4])
    result = function(*arguments)
    return time.process_time() + sum(os.times()[2:4]) - start_time, result


def train_variant(features: Path, variant: str, settings: dict[str, int], **options: Any) -> pm.Run:
    """Train `bayes-prototypes` on `features` with `settings` and `variant`, which has the form KEY=NAME."""
    overrides = settings | expand_dotted_key(*variant.split("=", 1))
    return pm.train_method(
        "bayes-prototypes", None, None, overrides, data=features, device="cpu", progress=False, **options
    )


def _score_in_python(features: Path, variant: str, settings: dict[str, int], episodes: int) -> dict:
    run = train_variant(features, variant, settings)
    return pm.evaluate(run.learner, run.dataset.test, episodes, shots=5).summary()


def _score_by_commands(features: Path, variant: str, settings: dict[str, int], episodes: int) -> dict:
    def run_command(*arguments: object) -> bytes:
        return subprocess.check_output(
            [sys.executable, "-m", "ppl_meta", *map(str, arguments), "--device=cpu"]
        )

    overrides = [f"--set={variant}", *(f"--set={key}={value}" for key, value in settings.items())]
    with tempfile.TemporaryDirectory() as directory:
        run_command("train", "--method=bayes-prototypes", "--data", features, "--out", directory, *overrides)
        return json.loads(
            run_command("evaluate", directory, "--shots=5", "--episodes", episodes, "--json", "--trust-code")
        )


@main.command("variants", cls=Script)
@features_argument
@variant_option
@click.option("--iterations", type=click.IntRange(1), default=200, show_default=True)
@click.option("--validation-episodes", type=click.IntRange(2), default=50, show_default=True)
@click.option("--episodes", type=click.IntRange(2), default=600, show_default=True, help="Test episodes.")
@click.option("--commands", "uses_commands", is_flag=True, help="Run the command line instead of Python.")
def time_variants(
    features: Path, variants: tuple[str, ...], episodes: int, uses_commands: bool, **settings: int
) -> None:
    """Train, calibrate and test each variant on the FEATURES file, and compare with the conjugate model."""
    score_variant, conjugate_seconds = _score_by_commands if uses_commands else _score_in_python, None
    if not uses_commands:  # loads the modules that are imported on first use
        score_variant(features, CONJUGATE_VARIANT, {"iterations": 1, "validation_episodes": 2}, 2)
    for variant in (CONJUGATE_VARIANT, *variants):
        seconds, summary = measure_cpu_seconds(score_variant, features, variant, settings, episodes)
        conjugate_seconds = conjugate_seconds or seconds
        row = {
            "variant": variant,
            "seconds": round(seconds, 1),
            "ratio": round(seconds / conjugate_seconds, 1),
        }
        click.echo(
            json.dumps(row | {key: round(summary[key], 4) for key in ("accuracy", "ci95", "nll", "ece")})
        )


@main.command("schedules", cls=Script)
@features_argument
@variant_option
@click.option("--tasks", "task_count", type=click.IntRange(4), default=20, show_default=True)
@click.option(
    "--iterations", type=click.IntRange(0), default=30, show_default=True, help="Updates of each hyperprior."
)
def print_schedule_gains(features: Path, variants: tuple[str, ...], task_count: int, iterations: int) -> None:
    """Compare the ELBO of schedules of SVI steps on the FEATURES file, under untrained model parameters."""
    for variant in variants:
        torch.manual_seed(0)
        run = train_variant(features, variant, {"iterations": 1, "validation_episodes": 2}, calibrate=False)
        click.echo(json.dumps({"variant": variant} | compare_schedules(run, task_count, iterations)))


def sample_sparse_images(task_count: int, ways: int, shots: int, dimensions: int) -> np.ndarray:
    """Return images [task, class, shot, dimension] of unit variance, around prototypes that are 80% zero."""
    rng, shape = np.random.default_rng(0), (task_count, ways, 1, dimensions)
    prototypes = 3 * rng.normal(size=shape) * (rng.random(shape) < 0.2)
    return (prototypes + rng.normal(size=(task_count, ways, shots, dimensions))).astype(np.float32)


@main.command("peers", cls=Script)
@click.option("--tasks", "task_count", type=click.IntRange(1), default=600, show_default=True)
@click.option("--ways", type=click.IntRange(2), default=5, show_default=True)
@click.option("--shots", type=click.IntRange(1), default=5, show_default=True)
@click.option("--dimensions", type=click.IntRange(1), default=64, show_default=True)
def time_peers(task_count: int, ways: int, shots: int, dimensions: int) -> None:
    """Fit the horseshoe model by equally many SVI steps here, in stock Pyro and in NumPyro."""
    model, images = (
        UserCode(True).resolve_reference(HORSESHOE),
        sample_sparse_images(task_count, ways, shots, dimensions),
    )
    learner = pm.PrototypeLearner(program=pm.PyroPair(model), embedding=pm.IdentityEmbedding(learn=False))
    learner.build((dimensions, 1, 1))
    labels, step_count = (
        torch.arange(ways).repeat_interleave(shots),
        learner.head.program.automatic.test_steps,
    )

    def adapt_to_tasks(tasks: np.ndarray) -> pm.Posterior:
        support = torch.from_numpy(tasks).flatten(1, 2)
        posterior = learner.adapt(support, labels.expand(len(tasks), -1))
        posterior.predict(support[:, :1])  # the first query fits the guide
        return posterior

    def fit_all_tasks() -> None:
        for start in range(0, task_count, _TASK_CHUNK_SIZE):
            adapt_to_tasks(images[start : start + _TASK_CHUNK_SIZE])

    # The agreement check comes first, so that no timing includes an import.
    with torch.no_grad():
        elbo = float(estimate_fitted_elbo(FrozenTasks.of(adapt_to_tasks(images[:1])), draws=256))
    peer_elbos = {
        "Pyro": float(fit_with_pyro(model, images[:1], _CONVERGED_STEP_COUNT, True)[0]),
        "NumPyro": float(fit_with_numpyro(images[:1], _CONVERGED_STEP_COUNT, True)[0]),
    }
    if not all(abs(value - elbo) < _MAX_ELBO_DIFFERENCE * ways * dimensions for value in peer_elbos.values()):
        raise click.ClickException(f"The first task's ELBO is {elbo:.1f}, but the peers reach {peer_elbos}.")
    peer_elbos[f"Pyro, {step_count} steps"] = float(fit_with_pyro(model, images[:1], step_count, True)[0])

    pyro_images = images[:_MAX_PYRO_TASK_COUNT]
    seconds = {
        "ppl-meta": measure_cpu_seconds(fit_all_tasks)[0],
        "Pyro": measure_cpu_seconds(fit_with_pyro, model, pyro_images, step_count, False)[0]
        * task_count
        / len(pyro_images),
        "NumPyro": measure_cpu_seconds(fit_with_numpyro, images, step_count, False)[0],
    }
    ratios = {name: value / seconds["ppl-meta"] for name, value in seconds.items()}
    rows = {"seconds": seconds, "ratio": ratios, "elbo": {"ppl-meta": elbo} | peer_elbos}
    click.echo(
        json.dumps({key: {name: round(value, 2) for name, value in row.items()} for key, row in rows.items()})
    )


@main.command("classes", cls=Script)
@click.option("--ways", type=click.IntRange(2), default=1000, show_default=True)
@click.option("--dimensions", type=click.IntRange(1), default=64, show_default=True)
def time_queries(ways: int, dimensions: int) -> None:
    """Adapt the horseshoe model to many classes of 5 images, and classify one query at a time."""
    images = torch.from_numpy(sample_sparse_images(1, ways, 6, dimensions)[0])
    program = pm.PyroPair(UserCode(True).resolve_reference(HORSESHOE))
    learner = pm.PrototypeLearner(program=program, embedding=pm.GaussianEmbedding(dimensions))
    queries, labels = images[:, 5:], torch.arange(ways).repeat_interleave(5)
    adapt_seconds, posterior = measure_cpu_seconds(learner.adapt, images[:, :5].flatten(0, 1), labels)
    first_seconds, *durations = (measure_cpu_seconds(posterior.predict, query)[0] for query in queries[:21])
    row = {"adapt_seconds": adapt_seconds + first_seconds, "query_ms": 1000 * statistics.median(durations)}
    click.echo(json.dumps({key: round(value, 2) for key, value in row.items()}))
