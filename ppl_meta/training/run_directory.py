"""Read and write a run directory, which holds only JSON, safetensors and source files."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import safetensors.torch
import torch
from pydantic import BaseModel

from ppl_meta.calibration.temperature import Calibration
from ppl_meta.data.framing import Framing
from ppl_meta.data.table_framing import TableFraming
from ppl_meta.errors import InputError
from ppl_meta.models.encoders.pretrained import NetworkDefinition
from ppl_meta.training.execution_record import ExecutionRecord
from ppl_meta.utils.atomic_io import (
    remove_temporary_files,
    wrap_disk_full_errors,
    wrap_read_errors,
    write_atomically,
)
from ppl_meta.utils.parameters import Weights, compute_checksum, select_by_prefix

FORMAT_VERSION = 3
CONFIG_FILE, METRICS_FILE, CALIBRATION_FILE = "config.json", "metrics.jsonl", "calibration.json"
BEST_CHECKPOINT_FILE, LAST_CHECKPOINT_FILE = "best.safetensors", "last.safetensors"
LABEL_FILE = "label.txt"
"""Holds the label that a sweep or an experiment gave the run."""
_TRAINING_FILES = CONFIG_FILE, METRICS_FILE, BEST_CHECKPOINT_FILE, LAST_CHECKPOINT_FILE


def parse_versioned_json(text: str | bytes, source: Path) -> Any:
    """Parse `text`, read from `source`. Raise `InputError` if its format version is unsupported."""
    data = json.loads(text)
    if isinstance(data, dict) and data.get("format", FORMAT_VERSION) not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{source} has format version {data['format']}. This ppl-meta reads 1 to {FORMAT_VERSION}. "
            "Upgrade ppl-meta."
        )
    return data


class DataRecord(BaseModel):
    """The metadata that identify a run's data set and its preprocessing."""

    name: str
    path: str | None
    framing: TableFraming | Framing
    fingerprint: dict[str, str]
    classes: dict[str, list[str]] | None
    """The class names of each split, for a custom data set."""
    augmentation: dict[str, Any] | None = None
    """The name and settings of the training augmentation."""


class RunConfig(BaseModel):
    """The contents of config.json."""

    format: int = FORMAT_VERSION
    method: str | None
    learner: dict[str, Any]
    training: dict[str, Any]
    data: DataRecord
    init: str | None
    """The path of the run whose encoder initialized this one."""
    versions: dict[str, str]
    execution: ExecutionRecord | None = None
    """How the latest stored update was executed."""
    pretrained: dict[str, NetworkDefinition] = {}
    """The definition of each pretrained encoder, by model name. Formats 1 and 2 have none."""


class Checkpoint(NamedTuple):
    weights: Weights
    optimizer_state: Weights
    iteration: int


class RunDirectory:
    """The files of the run at `path`, which need not exist yet."""

    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path).expanduser()

    def has_file(self, name: str) -> bool:
        return (self.path / name).exists()

    @property
    def has_run(self) -> bool:
        return any(map(self.has_file, _TRAINING_FILES))

    def has_valid_checkpoint(self, name: str, iteration: int) -> bool:
        """Return whether the checkpoint file `name` is readable and was written at `iteration`."""
        try:
            return self.read_checkpoint(name).iteration == iteration
        except InputError:
            return False

    def require_no_run(self) -> None:
        """Raise `InputError` if the directory already holds a run."""
        if self.has_run:
            raise InputError(
                f"{self.path} already holds a run. Choose another --out, or continue it with train --resume."
            )

    @contextmanager
    def acquire_write_lock(self) -> Iterator[None]:
        """Lock the directory against other writers. If it is new and stays empty, remove it on exit."""
        is_new = not self.path.exists()
        if not is_new and not self.path.is_dir():
            raise InputError(f"{self.path} is a file, but a run requires a directory.")
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / ".lock", timeout=0)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(f"Another process is writing to {self.path}.") from None
        try:
            for name in (*_TRAINING_FILES, CALIBRATION_FILE):
                remove_temporary_files(self.path / name)
            yield
        finally:
            lock.release()
            if is_new and not self.has_file(CONFIG_FILE):
                with suppress(OSError):
                    (self.path / ".lock").unlink(missing_ok=True)
                    self.path.rmdir()

    def write_file(self, name: str, content: bytes) -> None:
        """Write `content` atomically to the relative path `name`."""
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)

    def write_config(self, config: RunConfig, sources: Mapping[str, bytes]) -> None:
        """Write `config`, and the user's source files `sources`, which are keyed by relative path."""
        for name, source in sources.items():
            self.write_file(name, source)
        self.write_file(CONFIG_FILE, config.model_dump_json(indent=2).encode() + b"\n")

    def read_config(self) -> RunConfig:
        if not self.has_file(CONFIG_FILE):
            reason = f"it has no {CONFIG_FILE}" if self.path.exists() else "it does not exist"
            raise InputError(f"{self.path} is not a run directory: {reason}.")
        with wrap_read_errors(self.path / CONFIG_FILE) as path:
            return RunConfig.model_validate(parse_versioned_json(path.read_bytes(), self.path))

    def write_checkpoint(self, name: str, checkpoint: Checkpoint) -> None:
        """Write `checkpoint` to the single file `name`, so its weights and optimizer state always match."""
        tensors = {
            f"{group}.{key}": value.detach().cpu().contiguous().clone()
            for group, values in (("weights", checkpoint.weights), ("optimiser", checkpoint.optimizer_state))
            for key, value in values.items()
        }
        # The checksum is a tensor because safetensors writes metadata in a nondeterministic order.
        tensors["checksum"] = torch.tensor(list(bytes.fromhex(compute_checksum(tensors))), dtype=torch.uint8)
        self.write_file(name, safetensors.torch.save(tensors, {"iteration": str(checkpoint.iteration)}))

    def read_checkpoint(self, name: str) -> Checkpoint:
        """Read the checkpoint file `name`, and verify its checksum."""
        with wrap_read_errors(self.path / name) as path, safetensors.safe_open(path, "pt") as file:
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
            if bytes(tensors.pop("checksum").tolist()).hex() != compute_checksum(tensors):
                raise ValueError("its tensors do not match their checksum")
            iteration = int((file.metadata() or {})["iteration"])
        return Checkpoint(
            select_by_prefix("weights", tensors), select_by_prefix("optimiser", tensors), iteration
        )

    def read_best_checkpoint(self) -> Checkpoint:
        """Read the best checkpoint, or the last one if the run stopped before its first validation."""
        return self.read_checkpoint(
            BEST_CHECKPOINT_FILE if self.has_file(BEST_CHECKPOINT_FILE) else LAST_CHECKPOINT_FILE
        )

    def write_calibration(self, calibration: Calibration, weights: Weights) -> None:
        """Write `calibration` with the checksum of the `weights` that it was fitted to."""
        content = calibration.model_dump() | {"weights": compute_checksum(weights)}
        self.write_file(CALIBRATION_FILE, json.dumps(content, indent=2).encode() + b"\n")

    def read_calibration(self, weights: Weights) -> dict[str, Any] | None:
        """Return the stored calibration fields, in any format, or None unless they match `weights`."""
        if not self.has_file(CALIBRATION_FILE):
            return None
        with wrap_read_errors(self.path / CALIBRATION_FILE) as path:
            fields = json.loads(path.read_bytes())
            return fields if fields["weights"] == compute_checksum(weights) else None

    def write_metrics(self, records: list[dict[str, Any]]) -> None:
        self.write_file(METRICS_FILE, "".join(json.dumps(record) + "\n" for record in records).encode())

    def append_metrics(self, record: dict[str, Any]) -> None:
        with wrap_disk_full_errors(self.path / METRICS_FILE) as path, path.open("a") as file:
            file.write(json.dumps(record) + "\n")

    def read_metrics(self) -> list[dict[str, Any]]:
        """Return the metrics records, ignoring a partially written last line."""
        if not self.has_file(METRICS_FILE):
            return []
        with wrap_read_errors(self.path / METRICS_FILE) as path:
            *lines, _partial_line = path.read_text().split("\n")
            return [json.loads(line) for line in lines]
