"""Schemas that map a posterior's state to the tensor names in its file.

A `RecordSchema` lists the stored names of a named tuple's fields, in the tuple's order. The tuple and its
fields may be renamed, but a stored name never changes without a migration. To add a field, add it at the
same index in the tuple and in the schema. Older files still load if it has an `OptionalSchema`.
"""

from dataclasses import dataclass
from typing import Any, Protocol, get_args, get_origin, get_type_hints

from torch import Tensor

from ppl_meta.calibration.outputs import EncoderState
from ppl_meta.calibration.predictor import SupportSummary
from ppl_meta.learners.base.feature_learner import FeatureLearnerState
from ppl_meta.learners.base.head import SupportFeatures
from ppl_meta.learners.base.state import AdaptationState, StepEnsemble, TaskState
from ppl_meta.learners.base.weight_learner import ParticleState
from ppl_meta.learners.empirical_bayes import EmpiricalBayesState
from ppl_meta.learners.maml_ensemble import MamlEnsembleState
from ppl_meta.learners.pretraining import PretrainingState
from ppl_meta.models.closed_form.isotropic import FeatureSummary
from ppl_meta.models.closed_form.scaling import FeatureScaling
from ppl_meta.models.closed_form.statistics import ClassStatistics
from ppl_meta.structures.episode import SupportImages
from ppl_meta.structures.gaussians import Gaussians
from ppl_meta.utils.parameters import Weights, select_by_prefix


class Schema(Protocol):
    """Converts between a value and the tensors whose keys are `name` or start with `name.`."""

    def write_tensors(self, value: Any, name: str) -> Weights: ...

    def read_tensors(self, tensors: Weights, name: str) -> Any: ...


class TensorSchema:
    def write_tensors(self, value: Tensor, name: str) -> Weights:
        return {name: value}

    def read_tensors(self, tensors: Weights, name: str) -> Tensor:
        return tensors[name]


class TensorDictSchema:
    def write_tensors(self, value: Weights, name: str) -> Weights:
        return {f"{name}.{key}": tensor for key, tensor in value.items()}

    def read_tensors(self, tensors: Weights, name: str) -> Weights:
        return select_by_prefix(name, tensors)


class DerivedSchema:
    """A field that is not stored. It loads as None and is recomputed from the other fields."""

    def write_tensors(self, value: Any, name: str) -> Weights:
        return {}

    def read_tensors(self, tensors: Weights, name: str) -> None:
        return None


@dataclass(frozen=True)
class OptionalSchema:
    """An optional value. None is stored as no tensors."""

    value_schema: Schema

    def write_tensors(self, value: Any, name: str) -> Weights:
        return {} if value is None else self.value_schema.write_tensors(value, name)

    def read_tensors(self, tensors: Weights, name: str) -> Any:
        return (
            self.value_schema.read_tensors(tensors, name)
            if name in tensors or select_by_prefix(name, tensors)
            else None
        )


@dataclass(frozen=True)
class TupleSchema:
    """A tuple of any length, whose items are stored under their indices."""

    item_schema: Schema

    def write_tensors(self, value: tuple[Any, ...], name: str) -> Weights:
        parts = (self.item_schema.write_tensors(item, f"{name}.{index}") for index, item in enumerate(value))
        return {key: tensor for part in parts for key, tensor in part.items()}

    def read_tensors(self, tensors: Weights, name: str) -> tuple[Any, ...]:
        count = len({key.partition(".")[0] for key in select_by_prefix(name, tensors)})
        return tuple(self.item_schema.read_tensors(tensors, f"{name}.{index}") for index in range(count))


class RecordSchema:
    """A named tuple of `tuple_type`. `fields` maps each stored name to its schema, in field order."""

    def __init__(self, tuple_type: Any, /, **fields: Schema) -> None:
        self.tuple_type, self.field_schemas = tuple_type, fields

    def write_tensors(self, value: tuple[Any, ...], name: str) -> Weights:
        if len(value) != len(self.field_schemas):
            raise TypeError(f"{__name__} must name each field of {type(value).__name__}, in order.")
        pairs = zip(self.field_schemas.items(), value, strict=True)
        parts = (schema.write_tensors(item, f"{name}.{field}") for (field, schema), item in pairs)
        return {key: tensor for part in parts for key, tensor in part.items()}

    def read_tensors(self, tensors: Weights, name: str) -> Any:
        return self.tuple_type(
            *(schema.read_tensors(tensors, f"{name}.{field}") for field, schema in self.field_schemas.items())
        )


TENSOR_SCHEMA, WEIGHTS_SCHEMA = TensorSchema(), TensorDictSchema()

_SUPPORT_IMAGES_SCHEMA = RecordSchema(
    SupportImages,
    images=TENSOR_SCHEMA,
    slots=TENSOR_SCHEMA,
    present=OptionalSchema(TENSOR_SCHEMA),
    unlabelled=OptionalSchema(TENSOR_SCHEMA),
    side=OptionalSchema(TENSOR_SCHEMA),
)
_SUPPORT_FEATURES_SCHEMA = RecordSchema(
    SupportFeatures,
    features=TENSOR_SCHEMA,
    slots=TENSOR_SCHEMA,
    unadapted=OptionalSchema(RecordSchema(Gaussians, loc=TENSOR_SCHEMA, var=TENSOR_SCHEMA)),
    unlabelled=OptionalSchema(TENSOR_SCHEMA),
    side=OptionalSchema(TENSOR_SCHEMA),
)
_TASK_STATE_SCHEMA = RecordSchema(
    TaskState, adapted=WEIGHTS_SCHEMA, moments=OptionalSchema(TENSOR_SCHEMA), encoded=_SUPPORT_FEATURES_SCHEMA
)
_ADAPTATION_STATE_SCHEMA = RecordSchema(
    AdaptationState,
    weights=WEIGHTS_SCHEMA,
    last=_TASK_STATE_SCHEMA,
    keys=TENSOR_SCHEMA,
    losses=TENSOR_SCHEMA,
    ensembles=TupleSchema(
        RecordSchema(
            StepEnsemble,
            rates=TENSOR_SCHEMA,
            votes=TENSOR_SCHEMA,
            voters=TupleSchema(_TASK_STATE_SCHEMA),
            divergence=TENSOR_SCHEMA,
        )
    ),
    support=OptionalSchema(_SUPPORT_IMAGES_SCHEMA),
)
FEATURE_SUMMARY_SCHEMA = RecordSchema(
    FeatureSummary,
    scaling=RecordSchema(
        FeatureScaling,
        gain=TENSOR_SCHEMA,
        length_power=TENSOR_SCHEMA,
        centre=TENSOR_SCHEMA,
        unit=TENSOR_SCHEMA,
    ),
    statistics=RecordSchema(
        ClassStatistics, means=TENSOR_SCHEMA, counts=TENSOR_SCHEMA, residuals=TENSOR_SCHEMA
    ),
)
ENCODER_STATE_SCHEMA = RecordSchema(
    EncoderState, adapted=WEIGHTS_SCHEMA, moments=OptionalSchema(TENSOR_SCHEMA)
)

STATE_SCHEMAS = {
    "inner-loop": _ADAPTATION_STATE_SCHEMA,
    "members": RecordSchema(
        MamlEnsembleState, weights=WEIGHTS_SCHEMA, states=TupleSchema(_ADAPTATION_STATE_SCHEMA)
    ),
    "copies": RecordSchema(
        ParticleState,
        weights=WEIGHTS_SCHEMA,
        vectors=TENSOR_SCHEMA,
        log_shares=TENSOR_SCHEMA,
        moments=OptionalSchema(TENSOR_SCHEMA),
    ),
    "conditioned": RecordSchema(
        FeatureLearnerState,
        weights=WEIGHTS_SCHEMA,
        moments=OptionalSchema(TENSOR_SCHEMA),
        task=WEIGHTS_SCHEMA,
    ),
    "class-means": RecordSchema(PretrainingState, weights=WEIGHTS_SCHEMA, form=WEIGHTS_SCHEMA),
    "empirical-bayes": RecordSchema(
        EmpiricalBayesState,
        weights=WEIGHTS_SCHEMA,
        summary=FEATURE_SUMMARY_SCHEMA,
        encoded=OptionalSchema(_SUPPORT_FEATURES_SCHEMA),
        predictive=DerivedSchema(),
    ),
}
"""Stored under "state", by the name that the file's header gives."""

SUPPORT_SUMMARY_SCHEMA = RecordSchema(
    SupportSummary,
    counts=TENSOR_SCHEMA,
    view=ENCODER_STATE_SCHEMA,
    features=OptionalSchema(FEATURE_SUMMARY_SCHEMA),
)
"""Stored under "summary"."""

EXAMPLES_SCHEMA = OptionalSchema(_SUPPORT_IMAGES_SCHEMA)
"""Stored under "examples", unless they are images. `Posterior.update` needs them."""

CUSTOM_STATE_NAME = "own"
"""The schema name for the state of a user-defined learner, which is stored under its own field names."""


def get_state_schema_name(state_type: type) -> str:
    """Return the schema name for states of `state_type`."""
    return next(
        (name for name, record in STATE_SCHEMAS.items() if state_type is record.tuple_type), CUSTOM_STATE_NAME
    )


def get_state_schema(name: str, learner: Any) -> Schema:
    """Return the schema called `name`. A custom one is derived from the return type of `learner.fit`."""
    return (
        _build_schema_from_annotation(get_type_hints(learner.fit)["return"])
        if name == CUSTOM_STATE_NAME
        else STATE_SCHEMAS[name]
    )


def _build_schema_from_annotation(annotation: Any) -> Schema:
    if get_origin(annotation) is dict:
        return WEIGHTS_SCHEMA
    if arguments := get_args(annotation):
        return (TupleSchema if get_origin(annotation) is tuple else OptionalSchema)(
            _build_schema_from_annotation(arguments[0])
        )
    if annotation is Tensor:
        return TENSOR_SCHEMA
    return RecordSchema(
        annotation,
        **{name: _build_schema_from_annotation(hint) for name, hint in get_type_hints(annotation).items()},
    )
