"""Train, evaluate and diagnose a model offline, on the built-in glyphs data set."""

import logging
from copy import deepcopy
from itertools import count
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from ppl_meta.acceleration.devices import resolve_device
from ppl_meta.data import load_dataset
from ppl_meta.evaluation.episodes import Evaluation, evaluate
from ppl_meta.structures.episode import EpisodeShape
from ppl_meta.training.meta_training import meta_train
from ppl_meta.training.methods import create_learner_from_settings, get_method_settings
from ppl_meta.training.run import Run
from ppl_meta.training.run_directory import RunDirectory

log = logging.getLogger("ppl_meta")

DEMO_METHOD = "bayes-prototypes"
# An approximate guide, so that the report has an approximation error to measure.
_SETTINGS = {"guide": "attention", "iterations": 300, "validate_every": 100, "validation_episodes": 100}
# The untrained baseline needs batch norm statistics and a calibration. Without them it scores near chance,
# which would overstate the gain from training. This learning rate changes no weight.
_UNTRAINED_SETTINGS: dict[str, Any] = {"iterations": 10, "learning_rate": 1e-30, "execution": "eager"}
_REPORT_EPISODES = 200
_FIGURE_EPISODE_SHAPE = EpisodeShape(ways=5, shots=1, queries=8)


class DemoResult(NamedTuple):
    """The run, its test results before and after training, the output files and the report's verdict."""

    run: Run
    before: Evaluation
    after: Evaluation
    picture: Path
    report: Path
    verdict: list[dict[str, str]]


def _find_unused_run_directory() -> Path:
    candidates = (Path("runs", "demo" if number == 1 else f"demo-{number}") for number in count(1))
    return next(path for path in candidates if not path.exists())


def run_demo(
    out: str | PathLike[str] | None = None,
    *,
    iterations: int | None = None,
    episodes: int = 600,
    seed: int = 0,
    device: str = "auto",
) -> DemoResult:
    """Train on the glyphs data set, and evaluate on its test classes before and after training.

    Args:
        out: The run directory to create. Defaults to a new one in runs/.
        iterations: The number of updates. Defaults to 300.
        episodes: The number of test episodes.
        seed: The seed of the initial weights and of all sampling.
        device: A device such as "cpu" or "cuda:1", or "auto" for a GPU if one is available.

    Returns:
        The run, the evaluations `before` and `after` training, the paths of the episode figure (`picture`)
        and of the HTML `report`, and the report's `verdict`.
    """
    from ppl_meta.diagnostics import diagnose, plot_episode  # only the demo needs ArviZ

    run_directory, target_device = RunDirectory(out or _find_unused_run_directory()), resolve_device(device)
    run_directory.require_no_run()
    settings = get_method_settings(DEMO_METHOD, "glyphs") | _SETTINGS | {"seed": seed}
    learner, training = create_learner_from_settings(
        settings if iterations is None else settings | {"iterations": iterations}
    )
    glyphs = load_dataset("glyphs")
    learner.build(glyphs.train.image_shape, seed).to(target_device)

    log.info("Evaluating the untrained network")
    untrained_run = meta_train(
        deepcopy(learner), glyphs, device=target_device, progress=False, **training | _UNTRAINED_SETTINGS
    )
    before = evaluate(
        untrained_run.learner, glyphs.test, episodes, queries=training["queries"], progress=True
    )
    run = meta_train(
        learner, glyphs, run_directory.path, device=target_device, method=DEMO_METHOD, **training
    )
    after = evaluate(learner, glyphs.test, episodes, queries=training["queries"], progress=True)
    figure_path = run_directory.path / "episode.png"
    figure = plot_episode(learner, glyphs.test, _FIGURE_EPISODE_SHAPE).figure
    figure.savefig(figure_path, dpi=130, bbox_inches="tight")  # type: ignore[union-attr]
    diagnosis = diagnose(
        run, queries=training["queries"], episodes=min(episodes, _REPORT_EPISODES), progress=True
    )
    return DemoResult(
        run, before, after, figure_path, diagnosis.write(run_directory.path), diagnosis.summary()["verdict"]
    )
