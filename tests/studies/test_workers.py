"""Running jobs in worker processes and on a Slurm cluster."""

import os
import signal
from pathlib import Path
from signal import SIGCONT, SIGINT, SIGTERM, SIGUSR2
from unittest import mock

import pytest
import submitit
from submitit.slurm.slurm import SlurmExecutor

from ppl_meta import InputError
from ppl_meta.studies import workers
from ppl_meta.studies.workers import run_on_slurm
from ppl_meta.training.run_directory import LAST_CHECKPOINT_FILE, RunDirectory
from tests.slurm_job import SignaledJob
from tests.studies.helpers import TWO_ROW_EXPERIMENT, invoke_smoke_budget, read_results


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [["--device", "cpu", "--device", "cpu"], ["--slurm", "cluster=local", "--slurm", "gpus_per_node=0"]],
    ids=["process pool", "submitit"],
)
def test_worker_processes_match_main_process(options, tmp_path):
    invoke_smoke_budget(TWO_ROW_EXPERIMENT.main, tmp_path / "main")
    invoke_smoke_budget(TWO_ROW_EXPERIMENT.main, tmp_path / "workers", *options)
    expected, actual = (
        [result["nll"] for result in read_results(tmp_path / name)] for name in ("main", "workers")
    )
    assert actual == pytest.approx(expected, abs=1e-4)


def test_jobs_on_a_gpu_get_separate_streams(monkeypatch):
    """CUDA and the scheduler are mocked. The scheduler has its own tests."""
    cuda, run_coroutines = mock.MagicMock(), mock.Mock()
    cuda.mem_get_info.return_value = 0, 100
    cuda.Stream.side_effect, cuda.stream.side_effect = lambda _: object(), lambda stream: stream
    cuda.device_count.return_value = 1
    monkeypatch.setattr(workers.torch, "cuda", cuda)
    monkeypatch.setattr(workers, "run_training_coroutines", run_coroutines)
    jobs = [mock.Mock(), mock.Mock()]
    workers.run_on_devices(jobs, ["cuda:0"])
    coroutines, streams, has_free_memory = run_coroutines.call_args.args
    assert coroutines == [job.create_coroutine.return_value for job in jobs] and len(set(streams)) == 4
    for free_bytes, expected in ((71, True), (69, False)):
        cuda.mem_get_info.return_value = free_bytes, 100
        assert has_free_memory() == expected


def get_checkpoint_update(job):
    return RunDirectory(job.runs_directory).read_checkpoint(LAST_CHECKPOINT_FILE).iteration


@pytest.mark.slow
def test_preempted_job_checkpoints_and_is_requeued(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    job = SignaledJob(tmp_path / "run", {3: [SIGCONT, SIGTERM], 5: [SIGUSR2]})
    assert run_on_slurm([job], {"cluster": "local", "gpus_per_node": 0}) == [3]
    assert get_checkpoint_update(job) == 6


@pytest.fixture
def handled_signals():
    """Install handlers like submitit's, which return on SIGTERM and exit on SIGUSR2."""
    received = []

    def handle_signal(number, _frame):
        received.append(number)
        if number == SIGUSR2:
            raise SystemExit

    previous = {number: signal.signal(number, handle_signal) for number in (SIGINT, SIGTERM, SIGUSR2)}
    yield received
    restored = [signal.signal(number, handler) for number, handler in previous.items()]
    assert restored == [handle_signal] * 3


@pytest.mark.parametrize(
    ("signals_by_update", "expected_error", "expected_update"),
    [
        ({3: [SIGTERM, SIGUSR2]}, SystemExit, 3),
        ({2: [SIGTERM], 4: [SIGTERM, SIGUSR2]}, SystemExit, 4),
        ({3: [SIGUSR2]}, SystemExit, 1),
        ({3: [SIGINT]}, KeyboardInterrupt, 3),
    ],
    ids=["same update", "repeated SIGTERM", "time limit", "SIGINT"],
)
def test_signals_reach_their_handlers_in_order(
    signals_by_update, expected_error, expected_update, handled_signals, tmp_path
):
    job = SignaledJob(tmp_path / "run", signals_by_update)
    with pytest.raises(expected_error):
        job.run_job("cpu")
    assert handled_signals == [number for numbers in signals_by_update.values() for number in numbers]
    assert get_checkpoint_update(job) == expected_update


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"slurm_partition": "gpu"}, {"--cpus-per-task=4", "--mem=32GB"}),
        ({"cpus_per_task": 16, "slurm_mem": "100G"}, {"--cpus-per-task=16", "--mem=100G"}),
        ({"slurm_mem_per_gpu": "64G"}, {"--cpus-per-task=4", "--mem-per-gpu=64G"}),
        (
            {"slurm_cpus_per_gpu": 8, "slurm_gpus_per_task": 1, "slurm_mem_per_cpu": "4G"},
            {"--cpus-per-gpu=8", "--mem-per-cpu=4G"},
        ),
    ],
)
def test_sbatch_script_requests_cpus_and_memory_once(options, expected, tmp_path, monkeypatch):
    script_tokens = []

    def record_script(executor, function, jobs):
        script_tokens.extend(executor._executor._make_submission_file_text("command", "id").split())
        return []

    monkeypatch.setattr(SlurmExecutor, "affinity", classmethod(lambda cls: 2))
    monkeypatch.setattr(submitit.AutoExecutor, "map_array", record_script)
    run_on_slurm([SignaledJob(tmp_path / "run", {})], options)
    assert {token for token in script_tokens if token.startswith(("--cpus", "--mem"))} == expected


def test_slurm_option_of_wrong_type_is_an_input_error(tmp_path):
    with pytest.raises(InputError, match="mem_gb"):
        run_on_slurm([SignaledJob(tmp_path / "run", {})], {"cluster": "local", "mem_gb": "32G"})
