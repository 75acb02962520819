"""Convert weights from earlier formats in memory. The stored files are not modified."""

import logging
import re
from collections.abc import Iterator
from typing import get_type_hints

import torch

from ppl_meta.inference.modules import ModuleCopies
from ppl_meta.inference.params import convert_to_weight_name
from ppl_meta.learners.base.head import STANDARDIZATION_PREFIX
from ppl_meta.learners.base.learner import Learner
from ppl_meta.models.encoders.transformers_features import TransformersFeatureExtractor
from ppl_meta.models.standardization import create_identity_standardization
from ppl_meta.training.serialization import schema
from ppl_meta.utils.parameters import Weights, select_by_prefix

log = logging.getLogger("ppl_meta")

_STANDARDIZATION_PREFIX = f"head.{STANDARDIZATION_PREFIX}"
_MODULE_SEPARATOR = "$$$"  # between the names of a `pyro.module` and of its parameter
_GOOGLENET_AUX_HEAD_PATTERN = re.compile(r"(^|\.)module\.network\.aux[12]\.")


def upgrade_weights(weights: Weights, module: torch.nn.Module) -> Weights:
    """Return `weights` with the tensors that `module` has gained since, and without those it has lost."""
    state = module.state_dict()
    weights = {
        name: value
        for name, value in weights.items()
        if name in state or not _GOOGLENET_AUX_HEAD_PATTERN.search(name)
    }
    weights = _add_identity_standardization(_move_module_parameters(weights, module), module)
    return _add_first_token_pooling_flag(weights, module)


def _list_module_tensors(learner: torch.nn.Module) -> Iterator[tuple[str, str, torch.Tensor]]:
    """Yield the name, the format-2 name and the value of each tensor of each `pyro.module`.

    Formats 1 and 2 stored its trainable parameters as `pyro.param`s, a tied one under its first name only.
    """
    for path, copies in learner.named_modules():
        for registered_name, key in copies.keys_by_name.items() if isinstance(copies, ModuleCopies) else ():
            prefix = f"{path.removesuffix('pyro_modules')}params.{convert_to_weight_name(registered_name)}"
            first_names: dict[int, str] = {}
            for name, value in copies.get_submodule(key).state_dict(keep_vars=True).items():
                first_name = convert_to_weight_name(first_names.setdefault(id(value), name))
                yield f"{path}.{key}.{name}", f"{prefix}{_MODULE_SEPARATOR}{first_name}", value.detach()


def _move_module_parameters(weights: Weights, learner: torch.nn.Module) -> Weights:
    """Rename the `pyro.module` parameters. Tensors that were not stored keep their initial values."""
    result = {name: value for name, value in weights.items() if _MODULE_SEPARATOR not in name}
    for name, old_name, initial in _list_module_tensors(learner):
        if name not in result:
            reference = weights["updates"]
            dtype = reference.dtype if initial.is_floating_point() else initial.dtype
            result[name] = weights.get(old_name, initial).to(reference.device, dtype, copy=True)
    return result


def upgrade_optimizer_state(state: Weights, learner: torch.nn.Module) -> Weights:
    """Return `state`, whose keys are "<parameter>.<field>", with the parameters' current names."""
    new_names = {old_name: name for name, old_name, _ in reversed([*_list_module_tensors(learner)])}
    keys = {key: key.rpartition(".") for key in state}
    return {f"{new_names.get(name, name)}.{field}": state[key] for key, (name, _, field) in keys.items()}


def _add_first_token_pooling_flag(weights: Weights, module: torch.nn.Module) -> Weights:
    """Set a missing `own_pooling` in `weights` to 0, so that the encoder still pools its first token."""
    for path, submodule in module.named_modules():
        mean, name = weights.get(f"{path}.standardise.mean"), f"{path}.own_pooling"
        if isinstance(submodule, TransformersFeatureExtractor) and mean is not None and name not in weights:
            weights = weights | {name: mean.new_zeros(())}
            if submodule.is_masked_autoencoder:
                log.warning(
                    "These weights were fitted to ViT-MAE's features of randomly masked images, and it now "
                    "receives unmasked ones. Adapt or train again."
                )
    return weights


def _add_identity_standardization(weights: Weights, learner: torch.nn.Module) -> Weights:
    """Add an identity standardization to `weights` if `learner` expects one and they have none."""
    expected = select_by_prefix(_STANDARDIZATION_PREFIX, learner.state_dict())
    if not expected or select_by_prefix(_STANDARDIZATION_PREFIX, weights):
        return weights
    identity = create_identity_standardization(len(expected["centre"]))
    return weights | {
        f"{_STANDARDIZATION_PREFIX}.{name}": value.to(weights["updates"]) for name, value in identity.items()
    }


def remove_standardization(weights: Weights) -> Weights:
    """Return `weights` without the head's standardization buffers."""
    return {name: value for name, value in weights.items() if not name.startswith(_STANDARDIZATION_PREFIX)}


def infer_state_schema_name(learner: Learner) -> str:
    """Infer the schema name, which format 1 did not store, from the return type of `learner.fit`."""
    return schema.get_state_schema_name(get_type_hints(learner.fit)["return"])
