"""Export of a posterior to ONNX, by tracing the code that `predict` runs."""

import json
import logging
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ppl_meta import __version__
from ppl_meta.acceleration.execution import Execution
from ppl_meta.errors import IncompatibleError, InputError, summarize_error
from ppl_meta.learners.base.posterior import Posterior
from ppl_meta.learners.prototype import PrototypeLearner
from ppl_meta.structures.episode import InputKind
from ppl_meta.utils.atomic_io import write_atomically
from ppl_meta.utils.random import create_root_key, fork_seeded_rng, sample_uniform
from ppl_meta.utils.torch_private import create_constant_folding_mode

log = logging.getLogger("ppl_meta")

_REQUIRED_PACKAGES = "onnx", "onnxruntime", "onnxscript"
_OPSET_VERSION = 20
_MAX_WEIGHT_BYTES = 2**31 - 2**27  # a protobuf message holds less than 2 GiB, including the graph
_EXAMPLE_COUNT, _TRACED_BATCH_SIZE = 5, 2
_MAX_CONVERSION_ERROR = 1e-3  # in a probability; above float32 rounding, even for synthetic images


def _get_symbolic_length(value: Any, builtin_len: Callable[[Any], int] = len) -> int:
    """Return `len(value)`, but keep a traced batch size symbolic. The built-in would fix its value."""
    return value.shape[0] if isinstance(value, Tensor) and value.dim() else builtin_len(value)


class _PosteriorModule(nn.Module):
    """Maps a batch of inputs to the outputs of `posterior.predict_with_novelty`."""

    def __init__(self, posterior: Posterior) -> None:
        super().__init__()
        self.posterior = posterior

    def forward(self, inputs: Tensor) -> tuple[Tensor, ...]:
        posterior, framing = self.posterior, self.posterior.learner.framing
        # Work that is independent of `inputs` runs eagerly, so it needs no ONNX operator and may branch.
        with create_constant_folding_mode(), mock.patch("builtins.len", _get_symbolic_length):
            if inputs.dim() == 2:
                inputs = framing.view_features(inputs) if framing else inputs[..., None, None]
            prediction = posterior.predictor(
                inputs[None].to(posterior.like.dtype), Execution(kernels=False), novelty=True
            )
            novelty = () if prediction.novelty is None else (prediction.novelty[0].sigmoid(),)
            return prediction.log_probs[0].exp(), *novelty


def _require_exportable(posterior: Posterior) -> None:
    learner = posterior.learner
    if posterior.tasks is not None:
        raise InputError(f"This posterior is of a batch of {posterior.tasks} tasks. Adapt to a single task.")
    if learner.transductive:
        raise IncompatibleError(
            "This posterior is transductive: each prediction depends on the other queries, so it has no "
            "closed form for one query, and cannot be exported."
        )
    if (
        isinstance(learner, PrototypeLearner)
        and learner.head.program.structure.predictive_strategy != "closed form"
    ):
        raise IncompatibleError(
            "This posterior's predictive has no closed form: each query is scored by running the Pyro model "
            "on draws from the guide, so it cannot be exported. Use a likelihood that implements `logits`."
        )
    weight_bytes = sum(value.nbytes for value in posterior.predictor.weights.values())
    if weight_bytes > _MAX_WEIGHT_BYTES:
        raise InputError(
            f"The weights take {weight_bytes / 1e9:.1f} GB, and an ONNX file holds at most "
            f"{_MAX_WEIGHT_BYTES / 1e9:.1f} GB."
        )


def _create_example_inputs(posterior: Posterior) -> Tensor:
    """Return smooth random images [image, channel, height, width], or feature vectors [row, feature]."""
    shape, framing, support = posterior.learner.image_shape, posterior.learner.framing, posterior.support
    assert shape is not None
    key = create_root_key(0, "export", posterior.like.device)
    if not shape.is_feature_vector:
        coarse_images = sample_uniform(key, (_EXAMPLE_COUNT, shape.channels, 8, 8))
        return F.interpolate(coarse_images, shape[1:], mode="bilinear").to(posterior.like)
    vectors = sample_uniform(key, (_EXAMPLE_COUNT, shape.channels)).to(posterior.like)
    if support is not None and support.kind is InputKind.VECTORS:
        # Mixtures of support examples have valid values, and probabilities far from 0 and 1.
        examples = support.images[0].flatten(1)
        vectors = sample_uniform(key, (_EXAMPLE_COUNT, len(examples))).to(examples).softmax(1) @ examples
    if framing is not None and framing.origin:  # float32 cannot resolve differences beside this offset
        return vectors + vectors.new_tensor(framing.origin, dtype=torch.float64)
    return vectors


def _describe_preprocessing(posterior: Posterior) -> dict[str, Any]:
    """Return the steps from a table or an image file to the graph's input, as JSON data."""
    shape, framing = posterior.learner.image_shape, posterior.learner.framing
    assert shape is not None
    if shape.is_feature_vector:
        return {"feature_names": list(posterior.feature_names) or None}
    encoding = {"color": "grayscale" if shape.channels == 1 else "RGB", "layout": "NCHW", "range": [0, 1]}
    if framing is None:
        return encoding
    return encoding | {
        "resize": framing.resize,
        "resize_mode": "pad" if framing.border else "content-aware" if framing.keep_aspect else "stretch",
        "pad_color": list(framing.border) or None,
        "interpolation": framing.interpolation,
        "center_crop": framing.size,
    }


def _convert_to_onnx(posterior: Posterior, inputs: Tensor, output_names: list[str]) -> bytes:
    """Return the serialized ONNX model of `posterior`, traced on the example `inputs`."""
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    with torch.no_grad(), fork_seeded_rng(posterior.seed, inputs.device), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # the exporter uses PyTorch's deprecated internals
        program = torch.export.export(
            _PosteriorModule(posterior).eval(),
            (inputs,),
            dynamic_shapes=({0: torch.export.Dim.DYNAMIC},),
            strict=False,
        )
        converted = torch.onnx.export(
            program,
            input_names=["features" if inputs.dim() == 2 else "images"],
            output_names=output_names,
            dynamic_shapes=({0: "batch"},),
            opset_version=_OPSET_VERSION,
            verbose=False,
        )
    assert converted is not None
    ClearMetadataAndDocStringPass()(converted.model)  # each node has a stack trace with local paths
    converted.model.producer_name, converted.model.producer_version = "ppl-meta", __version__
    converted.model.metadata_props.update(
        classes=json.dumps(posterior.classes), preprocessing=json.dumps(_describe_preprocessing(posterior))
    )
    return converted.model_proto.SerializeToString()


def _compute_conversion_error(model: bytes, inputs: Tensor, expected: list[Tensor]) -> float:
    """Return the largest difference of onnxruntime's outputs from `expected`, at two batch sizes."""
    import onnxruntime

    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    errors = []
    for batch_size in (1, len(inputs)):
        outputs = session.run(None, {session.get_inputs()[0].name: inputs[:batch_size].cpu().numpy()})
        errors += [
            (torch.from_numpy(actual) - reference[:batch_size].cpu()).abs().max()
            for actual, reference in zip(outputs, expected, strict=True)
        ]
    return float(torch.stack(errors).max())


def export_onnx(posterior: Posterior, path: str | PathLike[str]) -> None:
    """Write the encoder, the closed-form predictive and the calibration of a posterior as one ONNX model.

    The model's input is `images` `[batch, channel, height, width]` in [0, 1], or `features`
    `[batch, feature]`. Its outputs are `probabilities` `[batch, class]` and, if the learner defines it,
    `novelty` `[batch]`. Its metadata has `classes` and `preprocessing`, as JSON. The model is compared with
    `predict` in onnxruntime before it is written. This needs the `onnx` extra.

    Args:
        posterior: The posterior of a single task.
        path: The file to write. An existing file is replaced only if its name ends in `.onnx`.

    Raises:
        IncompatibleError: If the predictive has no closed form, is transductive, or cannot be converted.
    """
    output_path = Path(path).expanduser()
    if missing := [name for name in _REQUIRED_PACKAGES if find_spec(name) is None]:
        raise InputError(f"Exporting needs {', '.join(missing)}. Install ppl-meta with its [onnx] extra.")
    if output_path.is_dir() or (output_path.exists() and output_path.suffix != ".onnx"):
        raise InputError(f"{output_path} exists and is not an .onnx file, so it will not be overwritten.")
    _require_exportable(posterior)
    inputs = _create_example_inputs(posterior)
    # On a GPU, TF32 convolutions would differ from onnxruntime's by more than the tolerance.
    with torch.backends.cudnn.flags(enabled=False):
        expected = [output for output in posterior.predict_with_novelty(inputs) if output is not None]
    try:
        output_names = ["probabilities", "novelty"][: len(expected)]
        model = _convert_to_onnx(posterior, inputs[:_TRACED_BATCH_SIZE], output_names)
        conversion_error = _compute_conversion_error(model, inputs, expected)
    except Exception as error:  # the exporter and the runtime raise many exception types
        cause = summarize_error(error.__cause__ or error)
        raise IncompatibleError(f"This posterior cannot be converted to ONNX ({cause}).") from error
    if not conversion_error <= _MAX_CONVERSION_ERROR:
        raise IncompatibleError(
            f"The ONNX model differs from `predict` by {conversion_error:.2g}, so it was not written."
        )
    output_path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(output_path) as temporary_path:
        temporary_path.write_bytes(model)
    log.info("Wrote %s. On test inputs it differs from `predict` by %.0e.", output_path, conversion_error)
