"""Pretrained networks from timm, torchvision and transformers, with their own preprocessing."""

import json
import sys
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from pydantic import BaseModel, InstanceOf
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ppl_meta.data.framing import Framing
from ppl_meta.errors import InputError, create_unknown_name_error, summarize_error
from ppl_meta.models.encoders.base import EncoderContext
from ppl_meta.models.encoders.module import ModuleEncoder, PixelNormalization
from ppl_meta.models.encoders.transformers_features import TransformersFeatureExtractor
from ppl_meta.structures.episode import ImageShape
from ppl_meta.utils.parameters import ZeroInitialization

ArchitectureConfig = dict[str, Any]
"""The JSON data from which a library builds a network without a download."""


class NetworkDefinition(BaseModel):
    """The architecture and preprocessing of a pretrained network: everything except its weights."""

    architecture: ArchitectureConfig
    framing: Framing
    mean: tuple[float, ...]
    std: tuple[float, ...]


class _PretrainedNetwork(NamedTuple):
    network: nn.Module
    framing: Framing
    mean: tuple[float, ...]
    std: tuple[float, ...]
    architecture: ArchitectureConfig | None = None


def _create_framing(size: int, interpolation: str) -> Framing:
    """Return the framing that resizes whole images to `size` pixels with `interpolation`.

    It omits the library's center crop, which suits ImageNet but can cut off the subject of other images.
    """
    return Framing(3, size, size, True, "bicubic" if "bicubic" in interpolation.lower() else "bilinear")


def _load_from_timm(name: str) -> _PretrainedNetwork:
    import timm

    network = timm.create_model(name, pretrained=True, num_classes=0)
    config = timm.data.resolve_model_data_config(network)
    framing = _create_framing(config["input_size"][-1], config["interpolation"])
    if config["crop_mode"] == "squash":
        framing = replace(framing, keep_aspect=False)
    elif config["crop_mode"] == "border":
        framing = replace(framing, border=tuple(round(255 * mean) for mean in config["mean"]))
    pretrained_config: Any = network.pretrained_cfg
    architecture = {
        "name": pretrained_config["architecture"] if ":" in name else name.partition(".")[0],
        "arguments": network.pretrained_model_args,
        "input": {key: pretrained_config[key] for key in ("input_size", "fixed_input_size")},
    }
    return _PretrainedNetwork(network, framing, config["mean"], config["std"], architecture)


def _build_timm_network(architecture: ArchitectureConfig) -> nn.Module:
    import timm

    name = architecture["name"]
    if name not in timm.list_models():  # create_model would also accept a hub address
        raise InputError(f"timm {timm.__version__} has no architecture {name!r}. Upgrade timm.")
    overrides = {"pretrained": False, "checkpoint_path": None, "pretrained_cfg": architecture["input"]}
    return timm.create_model(name, **architecture["arguments"] | overrides | {"num_classes": 0})


def _remove_classifier(network: nn.Module, name: str) -> nn.Module:
    """Replace the last 1000-class layer of `network` by the identity. `name` is for the error message."""
    paths = [path for path, layer in network.named_modules() if getattr(layer, "out_features", 0) == 1000]
    if not paths:
        raise InputError(
            f"torchvision's {name} does not end in a linear classifier, so its features cannot be extracted."
        )
    network.set_submodule(paths[-1], nn.Identity())
    return network


def _load_from_torchvision(name: str) -> _PretrainedNetwork:
    from torchvision import models

    model_names = models.list_models(models)
    if name not in model_names:
        raise create_unknown_name_error("torchvision model", name, model_names)
    weights = models.get_model_weights(name).DEFAULT
    with redirect_stdout(sys.stderr):  # torchvision prints download messages to stdout
        # get_model unpickles arbitrary objects, so first verify that the file contains only tensors.
        weights.get_state_dict(check_hash=True, weights_only=True)
    network: Any = _remove_classifier(models.get_model(name, weights=weights), name)
    preprocessing = weights.transforms()
    mean, std = preprocessing.mean, preprocessing.std
    if getattr(network, "transform_input", False):
        # GoogLeNet and Inception rescale to [-1, 1]. As a normalization, that is stored with the weights.
        network.transform_input, mean, std = False, (0.5,) * 3, (0.5,) * 3
    # get_model derives these arguments from the weights' metadata.
    arguments = {key: getattr(network, key) for key in ("image_size", "aux_logits") if hasattr(network, key)}
    if "aux_logits" in arguments:
        arguments["init_weights"] = False
    framing = _create_framing(preprocessing.crop_size[0], preprocessing.interpolation.name)
    return _PretrainedNetwork(network, framing, mean, std, {"name": name, "arguments": arguments})


def _build_torchvision_network(architecture: ArchitectureConfig) -> nn.Module:
    from torchvision import models

    name = architecture["name"]
    return _remove_classifier(models.get_model(name, **architecture["arguments"] | {"weights": None}), name)


def _remove_text_model(network: Any) -> nn.Module:
    if hasattr(network, "get_image_features"):  # CLIP-like models
        network.text_model = None
    return network


def _filter_config(config: ArchitectureConfig) -> ArchitectureConfig:
    """Return `config` without class names, provenance, and keys that can name code or kernels to download."""
    excluded = ("id2label", "label2id", "transformers_version", "auto_map", "quantization_config")
    return {
        key: _filter_config(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in excluded and not key.startswith("_") and not key.endswith("_implementation")
    }


def _load_from_transformers(name: str) -> _PretrainedNetwork:
    import transformers

    network = transformers.AutoModel.from_pretrained(name, use_safetensors=True, trust_remote_code=False)
    architecture = _filter_config(json.loads(network.config.to_json_string(use_diff=False)))
    processor: Any = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    resize_size = processor.size.get("shortest_edge") or processor.size["height"]
    size = processor.crop_size["height"] if getattr(processor, "do_center_crop", None) else resize_size
    interpolation = "bicubic" if processor.resample == 3 else "bilinear"  # 3 is PIL.Image.Resampling.BICUBIC
    framing = _create_framing(size, interpolation)
    return _PretrainedNetwork(
        _remove_text_model(network), framing, processor.image_mean, processor.image_std, architecture
    )


def _build_transformers_network(architecture: ArchitectureConfig) -> nn.Module:
    import transformers

    config = transformers.AutoConfig.for_model(**_filter_config(architecture))
    return _remove_text_model(transformers.AutoModel.from_config(config, trust_remote_code=False))


_LOADERS_BY_SOURCE: dict[str, Callable[[str], _PretrainedNetwork]] = {
    "timm": _load_from_timm,
    "torchvision": _load_from_torchvision,
    "hf": _load_from_transformers,
}
_BUILDERS_BY_SOURCE: dict[str, Callable[[ArchitectureConfig], nn.Module]] = {
    "timm": _build_timm_network,
    "torchvision": _build_torchvision_network,
    "hf": _build_transformers_network,
}


def _parse_model_name(model: str) -> tuple[str, str]:
    """Return the source of `model`, which is empty if it has none, and its name within that source."""
    if ":" in model:
        source, _, name = model.partition(":")
        return source, name
    if model.startswith("timm/"):
        return "timm", model.removeprefix("timm/")
    return "hf" if "/" in model else "", model


def is_pretrained_name(model: str) -> bool:
    """Return whether `model` has the form of a timm, torchvision or Hugging Face model name."""
    return _parse_model_name(model)[0] in _LOADERS_BY_SOURCE


def _load_network(model: str, definition: NetworkDefinition | None) -> _PretrainedNetwork:
    """Download `model`, or build it from `definition` with placeholder weights."""
    source, name = _parse_model_name(model)
    if source not in _LOADERS_BY_SOURCE:
        raise InputError(
            f"{model!r} names no pretrained model. Try timm:resnet18.a1_in1k or facebook/dinov2-small."
        )
    try:
        if definition is None:
            return _LOADERS_BY_SOURCE[source](name)
        with ZeroInitialization():
            network = _BUILDERS_BY_SOURCE[source](definition.architecture)
        return _PretrainedNetwork(network, **dict(definition))
    except InputError:
        raise
    except ImportError as error:
        raise InputError(
            f"{model} needs {error.name}. Install ppl-meta with its [pretrained] extra."
        ) from error
    except Exception as error:
        raise InputError(f"Cannot load the encoder {model} ({summarize_error(error)}).") from error


class _FeatureExtractor(nn.Module):
    def __init__(self, normalization: PixelNormalization, network: nn.Module) -> None:
        super().__init__()
        self.standardise, self.network = normalization, network

    def forward(self, images: Tensor) -> Tensor:
        return self.network(self.standardise(images))


class Pretrained(ModuleEncoder):
    """A pretrained network, with its own image size, pixel normalization and pooling.

    It always runs in evaluation mode: batch norm uses its pretrained statistics, and dropout is disabled.

    Args:
        model: "timm:NAME", "torchvision:NAME", or a Hugging Face name such as "facebook/dinov2-small".
        train: Glob patterns, such as "layer4.*", of the parameters to meta-learn and adapt. The others are
            frozen.
        definition: Set when a run or a posterior is loaded, to build the network without a download. The
            stored weights are loaded afterwards.
    """

    def __init__(
        self,
        model: str,
        train: str | tuple[str, ...] = (),
        definition: InstanceOf[NetworkDefinition] | None = None,
    ) -> None:
        super().__init__(nn.Identity())
        self.settings.pop("definition", None)  # a copy made from the settings needs pretrained weights
        self.model, self.frozen = model, not train
        self.trainable_patterns = (train,) if isinstance(train, str) else train
        self._set_network(_load_network(model, definition))

    def _set_network(self, pretrained: _PretrainedNetwork) -> None:
        network, self.framing, mean, std, architecture = pretrained
        weights = dict(network.requires_grad_(False).named_parameters())
        for pattern in self.trainable_patterns:
            if not (matches := [weight for path, weight in weights.items() if fnmatchcase(path, pattern)]):
                raise InputError(
                    f"encoder.train={pattern!r} matches no weight of {self.model}. "
                    f"The last weight is {[*weights][-1]}."
                )
            for weight in matches:
                weight.requires_grad_()
        extractor_class = (
            TransformersFeatureExtractor if _parse_model_name(self.model)[0] == "hf" else _FeatureExtractor
        )
        self.module = extractor_class(PixelNormalization(mean, std), network)
        self.definition: NetworkDefinition | None = None
        if architecture is not None:
            architecture = json.loads(json.dumps(architecture))  # so that it equals its stored copy
            self.definition = NetworkDefinition(
                architecture=architecture, framing=self.framing, mean=mean, std=std
            )

    def restore_definition(self, definition: NetworkDefinition) -> None:
        """Rebuild the network if it differs from `definition`. The caller must then load its weights."""
        if definition != self.definition:
            reference = next(self.module.buffers())
            self._set_network(_load_network(self.model, definition))
            self.module.to(reference)

    def build(self, shape: ImageShape) -> tuple[int, Tensor]:
        if self.framing and shape != self.framing.shape:
            raise InputError(f"This encoder takes images of shape {self.framing.shape}, not {shape}.")
        with torch.no_grad():
            features = self._encode_single_task(torch.zeros(1, *shape), EncoderContext(1))
        return features.shape[1], torch.zeros(1, 2, 0)

    def _encode_single_task(self, images: Tensor, context: EncoderContext) -> Tensor:
        self.module.eval()
        # Only the math attention backend has a second derivative.
        with nullcontext() if self.frozen else sdpa_kernel(SDPBackend.MATH):
            return self.module(images).flatten(1)
