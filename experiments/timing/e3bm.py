"""Time the training step of each E³BM method, its base learner (host) and a per-task reference loop."""

from collections.abc import Callable
from functools import partial

import torch
from reference import plain_e3bm

from ppl_meta import Training
from ppl_meta.acceleration.devices import create_training_execution, resolve_device
from ppl_meta.evaluation.features import create_episode_sampler
from ppl_meta.training.methods import create_learner_from_settings, get_method_settings
from ppl_meta.training.specs import merge_settings
from ppl_meta.training.step import TrainingStep, compute_meta_gradient, enable_cudnn_benchmark
from timing.clock import measure_milliseconds
from timing.workloads import create_random_split, sample_first_episode

QUICK_OVERRIDES = {"image_size": 16, "queries": 2, "encoder": {"width": 40}, "inner": {"steps": 2}}
OVERRIDES_BY_HOST = {"maml": {"normalisation": "query"}, "mtl": {}, "sib": {}}


def create_step(
    method: str, overrides: dict, device: torch.device, dtype: torch.dtype = torch.float32
) -> TrainingStep:
    learner, settings = create_learner_from_settings(
        merge_settings(get_method_settings(method, "mini-imagenet"), overrides)
    )
    training = Training.checked(settings)
    split = create_random_split((3, training.image_size, training.image_size))
    learner.build(split.image_shape).to(device, dtype)
    is_float64 = dtype == torch.float64
    mode = "compiled" if device.type == "cuda" and not is_float64 else "eager"
    precision = "float32" if is_float64 else training.precision
    execution = create_training_execution(mode, precision, training.iterations, device)
    return TrainingStep(
        learner, create_episode_sampler(learner, split, training.episode_shape), training, execution
    )


def create_reference_gradient_function(host: str, step: TrainingStep) -> Callable[[], tuple]:
    """Return a function that computes the meta-gradient of `step` with the reference loop for `host`."""
    learner, episode = step.learner, sample_first_episode(step)
    compute_loss = partial(plain_e3bm.compute_maml_loss, learner)
    if host == "mtl":
        compute_loss = partial(
            plain_e3bm.compute_mtl_loss, learner, plain_e3bm.create_reference_network(learner)
        )
    weights = [weight for weight in learner.parameters() if weight.requires_grad]
    return lambda: torch.autograd.grad(
        compute_loss(episode, step.execution.convolution_dtype), weights, materialize_grads=True
    )


def benchmark_host(host: str, quick: bool, device_name: str, repeats: int) -> dict:
    """Check E³BM on `host` against the reference in float64, and return median times over `repeats`."""
    device, overrides = (
        resolve_device(device_name),
        OVERRIDES_BY_HOST[host] | (QUICK_OVERRIDES if quick else {}),
    )
    step, baseline_times = create_step(f"e3bm-{host}", overrides, device), {}
    if host != "sib":
        small_step = create_step(
            f"e3bm-{host}", merge_settings(overrides, QUICK_OVERRIDES), device, torch.float64
        )
        gradients = compute_meta_gradient(
            small_step.learner, sample_first_episode(small_step), small_step.execution
        )[1]
        torch.testing.assert_close(
            tuple(gradients.values()), create_reference_gradient_function(host, small_step)()
        )
        with enable_cudnn_benchmark():  # the reference's time excludes sampling and the optimizer
            baseline_times["plain loop"] = measure_milliseconds(
                create_reference_gradient_function(host, step), device, repeats
            )
    return {
        "workload": f"e3bm-{host}",
        "execution": str(step.execution_info),
        "ours_ms": measure_milliseconds(step, device, repeats),
        "host_ms": measure_milliseconds(create_step(host, overrides, device), device, repeats),
        "peers": baseline_times,
    }
