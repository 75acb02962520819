from types import SimpleNamespace

import pytest

from ppl_meta.diagnostics.report import describe_model


@pytest.mark.parametrize(
    ("method", "learner", "expected"),
    [
        ("bayes-prototypes", {"program": {"name": "pair", "model": "code/1f/m.py:horseshoe"}}, "horseshoe"),
        (None, {"program": {"name": "code/1f/m.py:FactorProgram"}}, "FactorProgram"),
        (
            "bayes-prototypes",
            {"prior": {"name": "code/1f/m.py:LaplacePrior"}, "likelihood": {"name": "generative"}},
            "bayes-prototypes (LaplacePrior prior, generative likelihood)",
        ),
        (
            None,
            {kind: {"name": "two-covariance"} for kind in ("prior", "likelihood")},
            "two-covariance model",
        ),
        ("maml", {"name": "maml"}, "maml"),
        (None, {"name": "empirical-bayes"}, "empirical-bayes"),
    ],
)
def test_title_names_the_model(method, learner, expected):
    assert describe_model(SimpleNamespace(method=method, learner=learner)) == expected
