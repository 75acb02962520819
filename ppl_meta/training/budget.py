"""The training budget that a results table states for a run."""

from typing import Any

from ppl_meta.training.run import Run


def describe_budget(run: Run) -> dict[str, Any]:
    """Return the number of "updates" that `run` completed, and a description of each one's "batch"."""
    training = run.config.training
    shots = training.get("training_shots") or training["shots"]
    shots = f"1 to {max_shots}" if (max_shots := training.get("most_shots")) else shots
    return {
        "updates": max((record["iteration"] for record in run.history), default=0),
        "batch": "{tasks} × {ways}-way, {shots} + {queries} images".format(**training | {"shots": shots}),
    }
