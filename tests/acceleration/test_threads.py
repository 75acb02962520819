"""The thread pool of the CPU kernels."""

import pytest

from ppl_meta.acceleration.kernels.cpu.threads import run_jobs


def test_run_jobs_propagates_worker_exception():
    with pytest.raises(ZeroDivisionError):
        run_jobs(lambda job: 1 / (job - 1), 2, 2)
