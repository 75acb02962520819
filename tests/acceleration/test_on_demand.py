"""Evaluation is recorded only if enough work remains."""

from contextlib import closing

import pytest

from ppl_meta.acceleration.on_demand import MIN_SECONDS_FOR_COMPILE, OnDemandExecution
from tests.acceleration.helpers import assert_matches_eager
from tests.helpers import (
    CPU,
)

pytestmark = pytest.mark.usefixtures("isolate_caches")


def test_recording_starts_above_remaining_time_threshold():
    with closing(OnDemandExecution(CPU)) as execution:
        for seconds, recording_count in ((MIN_SECONDS_FOR_COMPILE / 2, 0), (2 * MIN_SECONDS_FOR_COMPILE, 1)):
            execution.report_remaining_time(seconds)
            assert_matches_eager(execution)
            assert len(execution.recordings) == recording_count
