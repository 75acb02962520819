"""The file format is independent of class and field names."""

from collections import namedtuple
from typing import NamedTuple

import pytest
import safetensors.torch
import torch
from torch import Tensor

import ppl_meta as pm
from ppl_meta.calibration.temperature import Calibration
from ppl_meta.learners.base import feature_learner
from ppl_meta.training.serialization import schema
from ppl_meta.utils.parameters import Weights
from tests.helpers import TOY_IMAGE_SHAPE, create_toy_split

IMAGES, LABELS = create_toy_split().images([0, 1, 8, 16]), [0, 0, 1, 2]


def iter_record_schemas(node):
    if isinstance(node, schema.RecordSchema):
        yield node
    for child in (
        node.field_schemas.values() if isinstance(node, schema.RecordSchema) else vars(node).values()
    ):
        yield from iter_record_schemas(child)


RECORD_SCHEMAS = list(
    dict.fromkeys(
        record
        for root in (*schema.STATE_SCHEMAS.values(), schema.SUPPORT_SUMMARY_SCHEMA)
        for record in iter_record_schemas(root)
    )
)


@pytest.mark.parametrize("record", RECORD_SCHEMAS, ids=lambda record: record.tuple_type.__name__)
def test_record_schema_lists_fields_in_tuple_order(record):
    """Fields may be renamed, but a reordered field would load another field's tensors."""
    stored, fields = list(record.field_schemas), record.tuple_type._fields
    assert len(stored) == len(fields)
    assert all(stored.index(name) == fields.index(name) for name in set(stored) & set(fields))


def test_renaming_classes_and_fields_preserves_tensor_names(monkeypatch):
    learner = pm.PrototypeLearner(pm.Conv4(width=4), hyperprior=pm.LstmHyperprior(transductive=True))
    learner.calibration = Calibration()
    posterior = learner.adapt(IMAGES, LABELS)
    stored = [
        (schema.STATE_SCHEMAS["inner-loop"], posterior.state),
        (schema.SUPPORT_SUMMARY_SCHEMA, posterior.predictor.summary),
    ]
    files = [record.write_tensors(value, "root") for record, value in stored]
    for record in RECORD_SCHEMAS:
        monkeypatch.setattr(
            record, "tuple_type", namedtuple("Renamed", [f"new_{name}" for name in record.field_schemas])
        )
    for (record, _), tensors in zip(stored, files, strict=True):
        torch.testing.assert_close(
            record.write_tensors(record.read_tensors(tensors, "root"), "root"), tensors, rtol=0, atol=0
        )
    renamed = schema.STATE_SCHEMAS["inner-loop"].read_tensors(files[0], "root")
    assert (
        renamed.new_last.new_encoded.new_features
        is posterior.state.final_task_state.support_features.features
    )


def test_file_loads_after_state_is_renamed_and_extended(monkeypatch, tmp_path):
    posterior = pm.ProtoNet(pm.Conv4(width=4)).adapt(IMAGES, LABELS)
    pm.save_posterior(posterior, tmp_path / "posterior")
    extended_type = namedtuple("Later", ["weights", "statistics", "classes", "extra"])
    fields = schema.STATE_SCHEMAS["conditioned"].field_schemas | {
        "extra": schema.OptionalSchema(schema.TENSOR_SCHEMA)
    }
    monkeypatch.setitem(schema.STATE_SCHEMAS, "conditioned", schema.RecordSchema(extended_type, **fields))
    monkeypatch.delattr(feature_learner, "FeatureLearnerState")
    state = pm.load_posterior(tmp_path / "posterior", device="cpu").state
    assert (
        torch.equal(state.classes["means"], posterior.state.task_parameters["means"]) and state.extra is None
    )


def test_record_schema_rejects_unlisted_field():
    with pytest.raises(TypeError, match="must name each field"):
        schema.RecordSchema(tuple, first=schema.TENSOR_SCHEMA).write_tensors((IMAGES, IMAGES), "root")


class Centroids(NamedTuple):
    weights: Weights
    means: tuple[Tensor, ...]
    spare: Tensor | None = None


class NearestPixels(pm.Learner):
    transductive = False

    def create_weights(self, shape):
        pass

    def fit(self, weights, support, keys, execution) -> Centroids:
        return Centroids(
            weights, support._replace(images=support.images.flatten(2)).compute_class_means().unbind(1)
        )

    def log_probs(self, state, images, execution):
        return (-torch.cdist(images.flatten(2), torch.stack(state.means, 1))).log_softmax(-1)


def test_custom_state_is_stored_under_its_field_names(tmp_path):
    posterior = NearestPixels().build(TOY_IMAGE_SHAPE).adapt(IMAGES, LABELS)
    pm.save_posterior(posterior, tmp_path / "posterior")
    assert "state.means.2" in safetensors.torch.load_file(tmp_path / "posterior")
    loaded = pm.load_posterior(tmp_path / "posterior", device="cpu", learner=NearestPixels())
    assert torch.equal(loaded.predict(IMAGES), posterior.predict(IMAGES))
