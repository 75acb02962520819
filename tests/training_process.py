"""Run `ppl-meta train` in a subprocess with an injected fault, and compare the results of runs."""

import multiprocessing
import os
import resource
import shlex
import signal
from itertools import count
from pathlib import Path

import torch

from ppl_meta.cli import main
from ppl_meta.training.run_directory import BEST_CHECKPOINT_FILE, LAST_CHECKPOINT_FILE, RunDirectory
from ppl_meta.training.step import TrainingStep
from tests.helpers import TINY_CLI_OPTIONS

TRAIN_ARGS = TINY_CLI_OPTIONS + shlex.split(
    "--tasks 3 --iterations 9 --set validate_every=3 --set normalisation=support"
)
# For comparisons up to rounding, which Adam would amplify where a gradient is near zero.
SGD_TRAIN_ARGS = TRAIN_ARGS + shlex.split("--set optimiser=sgd --set learning_rate=0.01")


def inject_signal(owner, method_name, signal_number, call_number, before_signal=lambda *args: None):
    """Patch a method of `owner` so that call `call_number` first sends this process a signal."""
    original, call_numbers = getattr(owner, method_name), count(1)

    def call_with_signal(*args):
        if next(call_numbers) == call_number:
            before_signal(*args)
            os.kill(os.getpid(), signal_number)
        return original(*args)

    setattr(owner, method_name, call_with_signal)


def write_first_half(path, content):
    with path.open("wb") as file:
        file.write(content[: len(content) // 2])


def run_in_child(args, fault, environment, stderr_path, max_file_size):
    os.environ.update(environment)
    if stderr_path:
        os.dup2(os.open(stderr_path, os.O_WRONLY | os.O_CREAT), 2)
    if max_file_size:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, max_file_size))
    if fault:
        signal_name, injection_point, call_number = fault.split(":")
        owner, method_name, *hooks = {
            "update": (TrainingStep, "__call__"),
            "checkpoint": (RunDirectory, "write_checkpoint"),
            "writing": (Path, "write_bytes", write_first_half),
        }[injection_point]
        inject_signal(owner, method_name, getattr(signal, signal_name), int(call_number), *hooks)
    main(args, prog_name="ppl-meta")


def start_training(directory, args, fault=None, *, environment=(), stderr_path=None, max_file_size=None):
    """Start `ppl-meta train --resume` in a process forked from a server that has made the slow imports.

    Args:
        directory: The run directory.
        args: The other command-line arguments.
        fault: "SIGNAL:POINT:N" sends SIGNAL at the Nth call of an injection point.
        environment: Additional environment variables.
        stderr_path: A file that receives the standard error.
        max_file_size: A limit in bytes, which simulates a full disk.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["ppl_meta.api", "torch._dynamo"])
    args = ["train", *map(str, args), "--resume", "--out", str(directory)]
    process = context.Process(
        target=run_in_child, args=(args, fault, environment, stderr_path, max_file_size)
    )
    process.start()
    return process


def wait_for_exit(process):
    """Return the exit code of `process`, or None after a timeout."""
    process.join(300)
    return process.exitcode


def read_results(directory):
    """Return the last checkpoint, the best checkpoint and the validation losses of a run."""
    run = RunDirectory(directory)
    validations = [(record["iteration"], record["val_nll"]) for record in run.read_metrics()]
    return run.read_checkpoint(LAST_CHECKPOINT_FILE), run.read_checkpoint(BEST_CHECKPOINT_FILE), validations


def assert_results_close(directory, expected_directory):
    torch.testing.assert_close(
        read_results(directory), read_results(expected_directory), rtol=1e-3, atol=1e-4
    )
