"""Access to the archives of runs and posteriors that earlier releases wrote."""

import json
import shutil
import tarfile
from pathlib import Path

import torch

import ppl_meta as pm

FORMAT_1_DIRECTORY = Path(__file__).with_name("format_1")


def get_archive_path(version, name="every-method"):
    """Return the path of an archive. The write_*.py script in the same directory created it."""
    return Path(__file__).with_name(f"format_{version}") / f"{name}.tar.xz"


def list_cases(version, has_run):
    """Return the archive's case names that have a run directory, or those that have none."""
    with tarfile.open(get_archive_path(version)) as archive:
        members = set(map(Path, archive.getnames()))
    return sorted(
        path.name for path in members if len(path.parts) == 1 and (path / "run" in members) == has_run
    )


def unpack_archive(version, directory, name="every-method"):
    shutil.unpack_archive(get_archive_path(version, name), directory, filter="data")
    return directory


def read_format_1_task(directory):
    """Return the support images, the queries, their stored log-probabilities and the next update's loss."""
    content = read_expected(directory)
    support, queries = (torch.tensor(content[name]).byte() for name in ("support", "queries"))
    return support, queries, torch.tensor(content["log_probs"]), content.get("next_loss")


def read_expected(directory):
    return json.loads((directory / "expected.json").read_text())


def read_format_2_tasks(directory):
    """Return the inputs and the stored predictions of each posterior, by its name."""
    tasks = read_expected(directory)["posteriors"]
    for task in tasks.values():
        for key in task.keys() - {"labels"}:
            if task[key] is not None:
                values = torch.tensor(task[key])
                task[key] = values.byte() if values.dtype == torch.int64 else values
    return tasks


def load_posterior(directory, name):
    return pm.load_posterior(directory / f"{name}.safetensors", device="cpu", trust_code=True)


def assert_valid_predictions(posterior, task):
    probabilities, novelty = posterior.predict_with_novelty(task["queries"])
    assert posterior.classes == ("ant", "bee", "cat")
    assert probabilities.shape == task["log_probs"].shape
    torch.testing.assert_close(probabilities.sum(-1), torch.ones(probabilities.shape[:-1]))
    if task["novelty"] is not None:
        assert novelty.shape == task["novelty"].shape and novelty.isfinite().all()


def assert_raw_log_probs(posterior, queries, expected):
    torch.testing.assert_close(posterior.raw().log_predict(queries), expected, rtol=1e-3, atol=1e-4)


def assert_save_round_trips(posterior, queries, path):
    pm.save_posterior(posterior, path)
    reloaded = pm.load_posterior(path, device="cpu", trust_code=True)
    assert torch.equal(reloaded.log_predict(queries), posterior.log_predict(queries))


def compute_next_loss(run_directory, **options):
    """Resume a run of two updates for one more, and return that update's loss."""
    resumed = pm.train_method(
        None, None, run_directory, {"iterations": 3}, resume=True, device="cpu", progress=False, **options
    )
    return resumed.history[-1]["loss"]
