"""Write training metrics to TensorBoard."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ppl_meta.errors import InputError
from ppl_meta.training.loop import MetricsCallback


@contextmanager
def open_tensorboard_callback(log_directory: Path, completed_iterations: int) -> Iterator[MetricsCallback]:
    """Yield a callback that logs to `log_directory`, purging events after `completed_iterations`."""
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise InputError("TensorBoard is not installed. Install ppl-meta's tensorboard extra.") from None

    with SummaryWriter(str(log_directory), purge_step=completed_iterations + 1) as writer:

        def write_record(record: dict[str, Any]) -> None:
            for name, value in record.items():
                if isinstance(value, int | float) and name != "iteration":
                    writer.add_scalar(name, value, record["iteration"])

        yield write_record
