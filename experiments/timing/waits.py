"""Measure command start-up, compilation, concurrent runs, and one update and one episode of each method."""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
from PIL import Image

import ppl_meta as pm
from ppl_meta.acceleration.devices import create_training_execution, resolve_device
from ppl_meta.evaluation.features import create_episode_sampler
from ppl_meta.studies.workers import MAX_RUNS_PER_GPU
from ppl_meta.training.methods import create_learner_from_settings, get_method_settings
from ppl_meta.training.specs import merge_settings
from ppl_meta.training.step import TrainingStep
from timing.clock import measure_milliseconds
from timing.training import GAUSSIAN_VARIANTS, create_step
from timing.workloads import PAPER, create_random_split

_UPDATES_PER_STREAM = 25
_FIRST_UPDATE_SCRIPT = """
import time
start_time = time.perf_counter()
import json, sys
from timing.training import create_step
from timing.workloads import PAPER
from ppl_meta.acceleration.devices import resolve_device
step = create_step(PAPER[1].changed(json.loads(sys.argv[1])), resolve_device(sys.argv[2]), "background")
step(), step.pop_metrics()
first_seconds = time.perf_counter() - start_time
while step.execution_info.compiling:
    step(), step.pop_metrics()
fused_seconds = time.perf_counter() - start_time
print(json.dumps({"first update": round(first_seconds, 1), "first fused update": round(fused_seconds, 1)}))
"""


def time_python(*arguments: object) -> float:
    """Return the median duration in seconds of three Python processes with `arguments`."""

    def time_process() -> float:
        start_time = time.perf_counter()
        subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
        return time.perf_counter() - start_time

    return round(statistics.median(time_process() for _ in range(3)), 2)


def time_commands(directory: Path, device: str) -> dict:
    """Return the seconds of `--help`, of imports and of `predict` on `device`. Files go in `directory`."""
    # Use the costs of mini-ImageNet, without downloading it.
    recipe, (_, image_size, _) = PAPER[1].recipe, PAPER[1].image_shape
    settings = {
        "iterations": 1,
        "validation_episodes": 2,
        "image_size": image_size,
        "normalisation": recipe.policy,
        "inner": {"steps": recipe.steps, "rate": recipe.rate},
    }
    pm.train_method("abpml", "glyphs", directory / "run", settings, device=device, progress=False)
    for index, pixels in enumerate(torch.randint(256, (15, 375, 500, 3), dtype=torch.uint8)):
        image_directory = directory / ("queries" if index >= 5 else f"support/{index}")
        image_directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.numpy()).save(image_directory / f"{index}.jpg")
    predict_arguments = (
        "predict",
        directory / "run",
        "--device",
        device,
        "--support",
        directory / "support",
        directory / "queries",
    )
    return {
        "--help": time_python("-m", "ppl_meta", "--help"),
        "import torch, pyro": time_python("-c", "import torch, pyro"),
        "predict on ten images": time_python("-m", "ppl_meta", *predict_arguments),
    }


def time_compilation(directory: Path, device: str) -> dict:
    """Return the seconds from process start to the first update on `device`, with caches in `directory`."""

    def time_first_update(parts: dict) -> dict:
        command = [sys.executable, "-c", _FIRST_UPDATE_SCRIPT, json.dumps(parts), device]
        environment = os.environ | {
            name: str(directory / name)
            for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "PPL_META_CACHE")
        }
        return json.loads(subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[1]))

    other_parts = GAUSSIAN_VARIANTS["conjugate"]
    return {
        "first": time_first_update({}),
        "again": time_first_update({}),
        "after swapping the prior": time_first_update(other_parts),
    }


def time_streams(directory: Path, device: str) -> dict:
    """Return the milliseconds per update of runs with different seeds on a GPU, by the number of streams."""
    if (resolved_device := resolve_device(device)).type != "cuda":
        raise pm.InputError(f"The streams benchmark needs a GPU, but the device is {resolved_device}.")
    runs, times = [], {}

    def run_updates() -> None:
        for stream, step in runs * _UPDATES_PER_STREAM:
            with torch.cuda.stream(stream):
                step()

    for seed in range(MAX_RUNS_PER_GPU):
        with torch.cuda.stream(stream := torch.cuda.Stream(resolved_device)):
            runs.append((stream, create_step(PAPER[1].changed({"seed": seed}), resolved_device, "compiled")))
        total_ms = measure_milliseconds(run_updates, resolved_device, 5)
        times[len(runs)] = round(total_ms / len(runs) / _UPDATES_PER_STREAM, 2)
    return times


def time_methods(directory: Path, device: str) -> dict:
    """Return each method's milliseconds on `device` per update of one 32×32 task, and per test episode."""
    split, times = create_random_split((3, 32, 32)), {}
    for method in pm.available()["methods"]:
        overrides = {"tasks": 1, "ways": 5, "queries": 5} | (
            {"encoder": {"width": 160}} if method.endswith(("mtl", "sib")) else {}
        )
        settings = merge_settings(get_method_settings(method, "fc100"), overrides)
        learner, training = create_learner_from_settings(
            settings | ({"classes": 20} if "classes" in settings else {})
        )
        resolved_device = resolve_device(device)
        config = pm.Training.checked(
            training | {"execution": "traced" if resolved_device.type == "cuda" else "eager"}
        )
        learner.build(split.image_shape).to(resolved_device)
        step = TrainingStep(
            learner,
            create_episode_sampler(learner, split, config.episode_shape),
            config,
            create_training_execution(config.execution, config.precision, config.iterations, resolved_device),
        )
        evaluation_ms = measure_milliseconds(
            lambda learner=learner: pm.evaluate(learner, split, 10, queries=5), resolved_device, 1
        )
        times[method] = {
            "update": measure_milliseconds(step, resolved_device, 2),
            "episode": round(evaluation_ms / 10, 1),
        }
    return times
