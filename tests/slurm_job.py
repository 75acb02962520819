"""A job for submitit's local executor that receives Slurm's signals during training."""

import os
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from ppl_meta import meta_train
from ppl_meta.training.run_directory import LAST_CHECKPOINT_FILE, RunDirectory
from ppl_meta.training.step import TrainingStep
from tests.helpers import TINY_TRAINING_SETTINGS, create_tiny_learner, create_toy_dataset


@dataclass
class SignaledJob:
    runs_directory: Path
    signals_by_update: dict[int, list[int]]
    """The signals that the process sends itself during these updates, on its first attempt."""

    def run_job(self, device):
        """Train for 6 updates, and return the update of the checkpoint that this attempt resumed from."""
        directory, run_step = RunDirectory(self.runs_directory), TrainingStep.__call__
        resumed_from = (
            directory.read_checkpoint(LAST_CHECKPOINT_FILE).iteration if directory.has_run else None
        )

        def signal_and_run_step(step):
            if resumed_from is None:
                for number in self.signals_by_update.get(step.completed_iterations + 1, ()):
                    os.kill(os.getpid(), number)
            return run_step(step)

        with mock.patch.object(TrainingStep, "__call__", signal_and_run_step):
            meta_train(
                create_tiny_learner(),
                create_toy_dataset(),
                self.runs_directory,
                resume=True,
                iterations=6,
                **TINY_TRAINING_SETTINGS,
            )
        return resumed_from
