"""Presets depend on the values of overrides, and not on their presence."""

import pytest

import ppl_meta as pm
from ppl_meta.training.methods import PRETRAIN_METHOD
from tests.learners.helpers import resolve_settings


def iter_restated_settings(settings):
    """Yield each value of `settings` as a separate override, and each part by its name."""
    for key, value in settings.items():
        if isinstance(value, dict):
            yield {key: value["name"]}
            yield from ({key: restated} for restated in iter_restated_settings(value))
        else:
            yield {key: value}


@pytest.mark.parametrize("method", [*pm.available()["methods"], PRETRAIN_METHOD])
def test_restating_a_default_preserves_all_settings(method):
    for dataset in ("omniglot", "mini-imagenet", "own"):
        defaults = resolve_settings(method, dataset, {})
        for change in [defaults, *iter_restated_settings(defaults)]:
            assert resolve_settings(method, dataset, change) == defaults, f"{change} on {dataset}"
