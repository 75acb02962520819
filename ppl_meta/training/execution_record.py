"""A record of how a training step was executed."""

from pydantic import BaseModel


class ExecutionRecord(BaseModel):
    """The device, mode and fallbacks of a training step, as stored in config.json."""

    device: str
    mode: str
    """Either "eager", "traced", or "compiled" once fused stages are running."""
    compiling: bool
    """Whether the compiler was still running."""
    captured: bool
    """Whether the step was captured as a CUDA graph."""
    kernels: str
    """The backend that ran Conv-4's first block: "Triton", "Numba" or "PyTorch"."""
    precision: str
    processes: int
    tasks_at_once: int | None
    """The gradient accumulation chunk size, or None if the batch was not split."""
    shortfalls: list[str]
    """Each fallback, with its reason."""

    def __str__(self) -> str:
        details = [
            self.mode + " (still compiling)" * self.compiling,
            self.captured and "one CUDA graph",
            self.kernels != "PyTorch" and f"{self.kernels} kernels",
            f"{self.precision} convolutions",
            self.processes > 1 and f"{self.processes} processes",
            self.tasks_at_once and f"{self.tasks_at_once} tasks at once",
        ]
        summary = f"{self.device}: {', '.join(detail for detail in details if detail)}"
        return "; but ".join([summary, *self.shortfalls])
