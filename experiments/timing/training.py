"""Time ABPML's second-order step against baselines. Only ppl-meta's time includes episode sampling."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import click
import torch
from reference.plain_abpml import Network, Recipe, higher_loss, predict_with_torchopt, vmap_loss

from ppl_meta.acceleration import inductor
from ppl_meta.acceleration.cuda_graph import CudaGraphRunner
from ppl_meta.acceleration.execution import Execution
from ppl_meta.errors import summarize_error
from ppl_meta.training.step import TrainingStep, compute_meta_gradient, enable_cudnn_benchmark
from timing.agreement import compute_relative_error, disable_tf32, require_agreement
from timing.clock import measure_milliseconds
from timing.workloads import Workload, sample_first_episode

LOSSES = {
    "higher": higher_loss,
    "torchopt": partial(higher_loss, task=predict_with_torchopt),
    "vmap": vmap_loss,
}
_CONTROL_MARGIN, _MAX_TOLERANCE = 4, 0.2
GAUSSIAN_VARIANTS = {
    "conjugate": {"prior": "gaussian", "guide": "conjugate", "likelihood": "generative"},
    "hierarchical": {"prior": "hierarchical", "guide": "conjugate", "likelihood": "generative"},
    "attention": {"prior": "set-network", "guide": "attention", "likelihood": "sampled"},
    "low-rank": {"prior": "gaussian", "guide": "low-rank", "likelihood": "generative"},
}


def list_baseline_names(device: torch.device, include_compiled: bool) -> list[str]:
    graph = " + CUDA graph" if device.type == "cuda" else ""
    return [*dict.fromkeys([*LOSSES, f"vmap{graph}"]), *[f"vmap + compile{graph}"] * include_compiled]


class BaselineStep:
    """The training step of the baseline `name`, with the weights and the first episode of `step`."""

    def __init__(self, name: str, step: TrainingStep, recipe: Recipe) -> None:
        kind, episode = name.split()[0], sample_first_episode(step)
        self.network = Network(step.learner, step.execution.convolution_dtype, channels_last=kind != "vmap")
        loss = LOSSES[kind]
        if "compile" in name:
            torch.compiler.reset()
            loss = torch.compile(loss, dynamic=False, options=inductor.get_inductor_options())
        images = episode.support.images, episode.query
        self.compute_loss = partial(loss, self.network, *images, step.training.ways, recipe)
        self.weights, self.clip_norm = list(self.network.parameters()), step.training.clip_norm
        self.optimizer = torch.optim.Adam(self.weights, fused=True, capturable=step.device.type == "cuda")
        self.update: Callable[[], None] = self._update
        if "graph" in name:
            self.update = CudaGraphRunner(self._update, step.device, lambda: True)

    def compute_gradient(self) -> torch.Tensor:
        return flatten_tensors(torch.autograd.grad(self.compute_loss(), self.weights))

    def _update(self) -> None:
        for weight, gradient in zip(
            self.weights, torch.autograd.grad(self.compute_loss(), self.weights), strict=True
        ):
            weight.grad = gradient.contiguous()
        torch.nn.utils.clip_grad_norm_(self.weights, self.clip_norm)
        self.optimizer.step()


def flatten_tensors(tensors) -> torch.Tensor:
    return torch.cat([value.flatten() for value in tensors])


def compute_step_gradient(step: TrainingStep) -> torch.Tensor:
    return flatten_tensors(
        compute_meta_gradient(step.learner, sample_first_episode(step), step.execution)[1].values()
    )


@cache
def measure_peak_flops(device: torch.device, dtype: torch.dtype | None) -> float:
    """Return the floating-point operations per millisecond of a large `dtype` matrix product on `device`."""
    size = 8192 if device.type == "cuda" else 2048
    matrix = torch.rand(size, size, device=device, dtype=dtype)
    return 2 * size**3 / measure_milliseconds(lambda: matrix @ matrix, device, 5)


def create_step(workload: Workload, device: torch.device, mode: str, precision: str = "auto") -> TrainingStep:
    return workload.create_step(device, workload.create_execution(device, mode, precision))


def check_gradients(workload: Workload, device: torch.device, mode: str) -> None:
    """Compare the meta-gradient of `workload` with every baseline in float64, and with higher in float32.

    At full size, rounding changes max-pooling indices, and the inner steps amplify the difference. The
    float32 tolerance is therefore a fraction of the error of a negative control, the first-order gradient.
    """
    small_workload = replace(
        workload.limit_size(tasks=2, queries=1, steps=2), image_shape=(workload.image_shape[0], 20, 20)
    )
    float64_step = small_workload.create_step(device, Execution(), torch.float64)
    for name in LOSSES:
        expected = BaselineStep(name, float64_step, small_workload.recipe).compute_gradient()
        require_agreement(f"{name} in float64", compute_step_gradient(float64_step), expected, 1e-8)
    with disable_tf32():
        step = create_step(workload, device, mode, "float32")
        expected, control = (
            BaselineStep("higher", step, replace(workload.recipe, first_order=first_order)).compute_gradient()
            for first_order in (False, True)
        )
        control_error = compute_relative_error(control, expected)
        click.echo(f"  the first-order control differs by {control_error:.1e} of the norm", err=True)
        tolerance = min(control_error / _CONTROL_MARGIN, _MAX_TOLERANCE)
        require_agreement("higher in float32", compute_step_gradient(step), expected, tolerance)


def benchmark_step(
    workload: Workload, device: torch.device, mode: str, repeats: int, include_compiled: bool
) -> dict:
    """Check the gradients of `workload`, then return the median times of ppl-meta and each baseline."""
    check_gradients(workload, device, mode)
    step, baseline_times, result = create_step(workload, device, mode), {}, {}
    with enable_cudnn_benchmark():
        for name in list_baseline_names(device, include_compiled):
            try:
                update = BaselineStep(name, step, workload.recipe).update
                baseline_times[name] = measure_milliseconds(update, device, repeats)
                if failure := getattr(update, "failure_reason", None):
                    result.setdefault("failed", {})[name] = failure
                del update
            except (torch._dynamo.exc.TorchDynamoException, torch.OutOfMemoryError) as error:
                result.setdefault("failed", {})[name] = summarize_error(error)
    result |= time_step(step, repeats)
    peak_flops = measure_peak_flops(device, step.execution.convolution_dtype)
    utilization = workload.flop_count / result["ours_ms"] / peak_flops
    return result | {"peers": baseline_times, "share_of_limit": round(utilization, 2)}


def time_step(step: TrainingStep, repeats: int) -> dict:
    """Return the median time of `step`, how it was executed and, on a GPU, its peak memory."""
    if is_cuda := step.device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(step.device)
    step_ms = measure_milliseconds(step, step.device, max(repeats, 3))
    memory = {"peak_gib": round(torch.cuda.max_memory_allocated(step.device) / 2**30, 2)} if is_cuda else {}
    return {"execution": str(step.execution_info), "ours_ms": step_ms} | memory


def time_variants(workload: Workload, device: torch.device, mode: str, repeats: int) -> dict[str, float]:
    """Return the step time of `workload` in milliseconds for each of `GAUSSIAN_VARIANTS`."""
    return {
        name: measure_milliseconds(create_step(workload.changed(parts), device, mode), device, repeats)
        for name, parts in GAUSSIAN_VARIANTS.items()
    }
