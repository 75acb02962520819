import json

import pytest

from ppl_meta import diagnostics
from tests.diagnostics.factories import create_learner_by_names, sample_tasks


@pytest.mark.parametrize(
    ("settings", "check", "reason"),
    [
        ({}, diagnostics.importance_check, "ignores the prototypes"),
        ({}, diagnostics.nuts_check, "ignores the prototypes"),
        ({}, diagnostics.amortization_gap, "ignores the prototypes"),
        ({"likelihood": "generative"}, diagnostics.simulation_based_calibration, "uses the data twice"),
        ({"prior": "set-network", "likelihood": "generative"}, diagnostics.psis_loo, "uses the data twice"),
        ({"prior": "gaussian", "likelihood": "sampled"}, diagnostics.simulation_based_calibration, "no site"),
        ({"prior": "gaussian", "guide": "point-mass"}, diagnostics.importance_check, "no density"),
    ],
)
def test_inapplicable_check_reports_its_reason(settings, check, reason):
    result = check(sample_tasks(create_learner_by_names(**settings)))
    assert (
        not result
        and result.summary().keys() == {"not_applicable"}
        and reason in json.dumps(result.summary())
    )
