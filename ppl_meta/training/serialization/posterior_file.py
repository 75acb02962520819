"""Save and load a posterior as one safetensors file that holds everything needed for prediction."""

from os import PathLike
from pathlib import Path
from typing import Any, cast

import safetensors.torch
import torch
from pydantic import BaseModel

from ppl_meta.acceleration.devices import resolve_device
from ppl_meta.calibration.predictor import Predictor, SupportSummary
from ppl_meta.calibration.temperature import Calibration
from ppl_meta.component.user_code import UserCode
from ppl_meta.data.columns import FeatureNames
from ppl_meta.data.files import resolve_existing_path
from ppl_meta.data.framing import ChannelCount, Framing, SideLength
from ppl_meta.data.table_framing import TableFraming
from ppl_meta.errors import InputError
from ppl_meta.inference.strategies import allow_stored_closed_form
from ppl_meta.learners.base.learner import Learner
from ppl_meta.learners.base.posterior import Posterior
from ppl_meta.learners.empirical_bayes import EmpiricalBayes
from ppl_meta.models.encoders.pretrained import NetworkDefinition
from ppl_meta.structures.episode import EpisodeShape, ImageShape, InputKind
from ppl_meta.training.run_directory import FORMAT_VERSION, parse_versioned_json
from ppl_meta.training.serialization import calibration_migrations, migrations, schema
from ppl_meta.training.serialization.loading import load_weights, restore_learner
from ppl_meta.training.serialization.networks import collect_definitions
from ppl_meta.training.specs import serialize_setting
from ppl_meta.utils.atomic_io import wrap_read_errors, write_atomically
from ppl_meta.utils.parameters import Weights

_METADATA_KEY = "ppl-meta-posterior"
_OPTIONAL_SUMMARY_SCHEMA = schema.OptionalSchema(schema.SUPPORT_SUMMARY_SCHEMA)


class _PosteriorHeader(BaseModel):
    format: int = FORMAT_VERSION
    learner: dict[str, Any]
    image_shape: tuple[ChannelCount, SideLength, SideLength]
    framing: TableFraming | Framing | None
    classes: tuple[str | int | bool, ...]
    tasks: int | None
    seed: int
    code: dict[str, str]
    state: str = schema.CUSTOM_STATE_NAME
    """The name of the schema of the tensors under "state"."""
    calibration: dict[str, Any] | None = None
    episode_shape: EpisodeShape = EpisodeShape()
    feature_names: FeatureNames = ()
    pretrained: dict[str, NetworkDefinition] = {}


def save_posterior(posterior: Posterior, path: str | PathLike[str]) -> None:
    """Store a posterior, with its learner's settings and weights, in one safetensors file.

    Args:
        posterior: The result of `Learner.adapt`.
        path: The file to write. An existing posterior file is replaced, and any other file is an error.
    """
    output_path, learner, user_code = Path(path).expanduser(), posterior.learner, UserCode()
    require_replaceable(output_path)
    calibration = posterior.predictor.calibration
    header = _PosteriorHeader(
        learner=serialize_setting(learner, user_code),
        image_shape=cast(ImageShape, learner.image_shape),
        framing=learner.framing,
        classes=cast(Any, posterior.classes),
        tasks=posterior.tasks,
        seed=posterior.seed,
        code={name: source.decode("latin1") for name, source in user_code.sources.items()},
        state=schema.get_state_schema_name(type(posterior.state)),
        calibration=None if calibration is None else calibration.model_dump(),
        episode_shape=learner.episode_shape,
        feature_names=posterior.feature_names,
        pretrained=collect_definitions(learner),
    )
    tensors = schema.get_state_schema(header.state, learner).write_tensors(posterior.state, "state")
    tensors |= _OPTIONAL_SUMMARY_SCHEMA.write_tensors(posterior.predictor.summary, "summary")
    if posterior.support is not None and posterior.support.kind is not InputKind.PIXELS:
        tensors |= schema.EXAMPLES_SCHEMA.write_tensors(posterior.support, "examples")
    tensors |= schema.EXAMPLES_SCHEMA.write_tensors(posterior.batch_support, "batch_examples")
    tensors = {name: value.detach().cpu().contiguous().clone() for name, value in tensors.items()}
    output_path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(output_path) as temporary_path:
        temporary_path.write_bytes(safetensors.torch.save(tensors, {_METADATA_KEY: header.model_dump_json()}))


def require_replaceable(path: Path) -> None:
    """Raise `InputError` if `path` exists and is not a posterior file."""
    if path.exists():
        try:
            _read_header(path)
        except InputError:
            raise InputError(
                f"{path} exists and is not a posterior, so it will not be overwritten."
            ) from None


def _read_header(path: Path) -> _PosteriorHeader:
    with wrap_read_errors(path), safetensors.safe_open(path, "pt") as file:
        if _METADATA_KEY not in (file.metadata() or {}):
            raise InputError(f"{path} is not a saved posterior.")
        return _PosteriorHeader.model_validate(parse_versioned_json(file.metadata()[_METADATA_KEY], path))


def _read_calibration(
    header: _PosteriorHeader, tensors: Weights, learner: Learner, state: Any
) -> tuple[Calibration | None, SupportSummary | None]:
    if header.calibration is not None:
        calibration = calibration_migrations.upgrade_calibration(header.calibration, learner, header.format)
    elif header.format == 1 and state.weights["updates"]:
        calibration = calibration_migrations.get_unfitted_calibration(learner, header.format)
    else:
        return None, None
    if header.format >= 3:
        return calibration, _OPTIONAL_SUMMARY_SCHEMA.read_tensors(tensors, "summary")
    summary = calibration_migrations.upgrade_summary(tensors, learner, state, calibration)
    return (None, None) if summary is None else (calibration, summary)


def load_posterior(
    path: str | PathLike[str],
    *,
    device: str | torch.device = "auto",
    trust_code: bool = False,
    learner: Learner | None = None,
) -> Posterior:
    """Load a stored posterior. Neither its run nor its support set is required.

    Args:
        path: A file written by `save_posterior`, in this release or an earlier one.
        device: A device such as "cpu" or "cuda:1", or "auto" for a GPU if one is available.
        trust_code: Whether to import any code that the file references or contains.
        learner: A learner to load the weights into, if the stored one cannot be rebuilt from its settings.

    Returns:
        The posterior, with its learner and calibration.
    """
    input_path, target_device = resolve_existing_path(path), resolve_device(device)
    header = _read_header(input_path)
    sources = {name: source.encode("latin1") for name, source in header.code.items()}
    learner = restore_learner(
        learner, header.learner, header.pretrained, UserCode(trust_code, sources=sources)
    )
    with wrap_read_errors(input_path):
        tensors = {
            name: value.to(target_device, copy=True)
            for name, value in safetensors.torch.load_file(input_path).items()
        }
        with allow_stored_closed_form():
            learner.build(header.image_shape, 0, len(header.classes))
        if header.format < 3 and isinstance(learner, EmpiricalBayes):
            tensors = calibration_migrations.upgrade_empirical_bayes(tensors, learner)
        if header.format == 1 or header.state == "directions":
            header.state = migrations.infer_state_schema_name(learner)
        state = schema.get_state_schema(header.state, learner).read_tensors(tensors, "state")
        state = state._replace(weights=migrations.upgrade_weights(state.weights, learner))
        reference = state.weights["updates"].new_empty(0)
        weights = {name: state.weights[name] for name in learner.state_dict()}
        examples = schema.EXAMPLES_SCHEMA.read_tensors(tensors, "examples")
        batch_examples = schema.EXAMPLES_SCHEMA.read_tensors(tensors, "batch_examples")
    learner.to(reference).framing = header.framing
    load_weights(learner, weights, input_path)
    if header.format > 1:
        learner.trains_on(header.episode_shape)
    with wrap_read_errors(input_path):
        calibration, summary = _read_calibration(header, tensors, learner, state)
    learner.calibration = calibration
    predictor = Predictor(learner, state.weights, state, calibration, summary)
    return Posterior(
        predictor,
        header.classes,
        header.tasks,
        header.seed,
        reference,
        examples,
        header.feature_names,
        batch_examples,
    )
