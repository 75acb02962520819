"""The structure of the presets."""

import ppl_meta as pm
from ppl_meta.component.settings import get_signature_parameters
from ppl_meta.learners.presets.settings import PresetSettings
from ppl_meta.registry import REGISTRY, resolve_builtin
from ppl_meta.training.methods import get_method_settings


def test_preset_keys_are_learner_or_training_arguments():
    learners = [resolve_builtin("learner", name).__init__ for name in REGISTRY["learner"]]
    argument_names = {"name"}.union(*map(get_signature_parameters, [pm.Training, *learners]))
    assert set(PresetSettings.__annotations__) <= argument_names


def test_mutating_returned_settings_preserves_the_preset():
    steps = get_method_settings("sib", "fc100")["inner"].pop("steps")
    assert get_method_settings("sib", "fc100")["inner"]["steps"] == pm.Sib().inner.steps == steps
