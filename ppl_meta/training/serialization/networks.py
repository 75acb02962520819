"""Store the definitions of pretrained encoders, so that opening a file does not depend on a model hub."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from ppl_meta.models.encoders.pretrained import NetworkDefinition, Pretrained

NetworkDefinitions = Mapping[str, NetworkDefinition]
"""Maps each model name to its definition."""


def collect_definitions(module: nn.Module) -> dict[str, NetworkDefinition]:
    """Return the definitions of the pretrained encoders in `module`, by model name."""
    return {
        encoder.model: encoder.definition
        for encoder in module.modules()
        if isinstance(encoder, Pretrained) and encoder.definition
    }


def insert_definitions(spec: Mapping[str, Any], definitions: NetworkDefinitions) -> dict[str, Any]:
    """Return a copy of `spec` in which each pretrained encoder has its stored definition as an argument."""
    result = dict(spec)
    for key, value in spec.items():
        if key == "encoder" and isinstance(value, str) and value in definitions:
            value = {"name": value}
        if isinstance(value, Mapping):
            result[key] = insert_definitions(value, definitions)
    model = spec.get("model") if spec.get("name") == "pretrained" else spec.get("name")
    if isinstance(model, str) and model in definitions:
        result["definition"] = definitions[model]
    return result


def restore_definitions(module: nn.Module, definitions: NetworkDefinitions) -> None:
    """Apply `definitions` to encoders that were constructed in Python. The caller must load the weights."""
    for encoder in list(module.modules()):
        if isinstance(encoder, Pretrained) and encoder.model in definitions:
            encoder.restore_definition(definitions[encoder.model])
