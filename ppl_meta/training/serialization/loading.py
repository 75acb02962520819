"""Reconstruct a stored learner and load its weights. Runs and posterior files share these steps."""

from torch import nn

from ppl_meta.component.user_code import UserCode
from ppl_meta.errors import InputError
from ppl_meta.learners.base.learner import Learner
from ppl_meta.training.serialization.migrations import upgrade_weights
from ppl_meta.training.serialization.networks import (
    NetworkDefinitions,
    insert_definitions,
    restore_definitions,
)
from ppl_meta.training.specs import Spec, create_part, restore_inference_version, restore_stored_damping
from ppl_meta.utils.parameters import Weights


def restore_learner(
    learner: Learner | None, spec: Spec, definitions: NetworkDefinitions, user_code: UserCode
) -> Learner:
    """Return a learner with the stored architecture. The caller builds it and loads its weights.

    Args:
        learner: A learner to modify in place, or None to create one from `spec`.
        spec: The stored settings of the learner.
        definitions: The stored definitions of its pretrained encoders.
        user_code: Resolves the references to user code in `spec`.
    """
    if learner is None:
        learner = create_part("learner", insert_definitions(spec, definitions), user_code)
    restore_definitions(learner, definitions)
    restore_stored_damping(learner, spec)
    restore_inference_version(learner, spec)
    return learner


def load_weights(module: nn.Module, weights: Weights, source: object) -> None:
    """Load `weights` of any format into `module`. `source` names their origin in the error message."""
    state, weights = module.state_dict(), upgrade_weights(weights, module)
    for name in sorted(state.keys() | weights.keys()):
        expected, actual = (
            list(tensors[name].shape) if name in tensors else "no such tensor" for tensors in (state, weights)
        )
        if actual != expected:
            raise InputError(
                f"Shape mismatch for {name!r}: {source} has {actual}, but the model expects {expected}."
            )
    state.update(weights)  # keeps the state dict's module versions, which MNASNet requires
    module.load_state_dict(state)
