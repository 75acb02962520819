"""Select a job's device, precision and execution mode."""

import os

import torch

from ppl_meta.acceleration.compiler import BackgroundCompiler, Compiler
from ppl_meta.acceleration.execution import Execution
from ppl_meta.acceleration.kernels.backends import get_backend_name
from ppl_meta.acceleration.on_demand import OnDemandExecution
from ppl_meta.acceleration.traced_execution import TracedExecution
from ppl_meta.errors import InputError
from ppl_meta.utils.distributed import is_torchrun_launched

MIN_ITERATIONS_FOR_TRACING = 100  # tracing takes seconds


def resolve_device(name: str | torch.device) -> torch.device:
    """Return the device for `name`, which is "auto", "cpu", "cuda" or "cuda:N", or raise `InputError`."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device_type, _, index_text = str(name).partition(":")
    if device_type not in ("cpu", "cuda") or not (index_text or "0").isdecimal():
        raise InputError(f"Unknown device {name!r}. Choose auto, cpu, cuda or cuda:N.")
    if device_type == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise InputError(f"The device {name} was requested, but PyTorch finds no CUDA GPU. Use --device cpu.")
    index = int(
        index_text or (os.environ["LOCAL_RANK"] if is_torchrun_launched() else torch.cuda.current_device())
    )
    if index >= torch.cuda.device_count():
        raise InputError(f"There is no device {name}: PyTorch finds {torch.cuda.device_count()} CUDA GPUs.")
    return torch.device("cuda", index)


def create_training_execution(mode: str, precision: str, iterations: int, device: torch.device) -> Execution:
    """Return the execution for a training job. The caller must close it.

    Args:
        mode: "auto", "eager", "traced", "compiled" or "background".
        precision: The precision of convolutions: "auto", "float32" or "bfloat16".
        iterations: The number of updates. In "auto" mode, a short job runs eagerly.
        device: The training device.
    """
    is_cuda = device.type == "cuda"
    if mode == "auto":
        mode = "background" if is_cuda and iterations >= MIN_ITERATIONS_FOR_TRACING else "eager"
    if precision == "auto":
        precision = (
            "bfloat16" if is_cuda and torch.cuda.get_device_capability(device) >= (8, 0) else "float32"
        )
    dtype = torch.bfloat16 if precision == "bfloat16" else None
    if mode == "eager":
        return Execution(dtype)
    compiler = (
        BackgroundCompiler(device) if mode == "background" else Compiler() if mode == "compiled" else None
    )
    return TracedExecution(dtype, compiler, kernels=get_backend_name(True, device) == "Triton")


def create_evaluation_execution(device: torch.device) -> Execution:
    """Return a float32 execution for evaluation on `device`. The caller must close it.

    On a CPU, the eager kernels are the fastest path.
    """
    return OnDemandExecution(device) if device.type == "cuda" else Execution()
