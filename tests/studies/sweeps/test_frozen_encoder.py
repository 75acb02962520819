"""Sweeps whose variants share a frozen encoder and embedding."""

import pytest
import torch

import ppl_meta as pm
from tests.helpers import write_class_directories
from tests.local_hub import assert_same_encoder, publish_transformers
from tests.studies.helpers import SHORT_TRAINING, create_feature_dataset

pytestmark = pytest.mark.usefixtures("short_evidence_fit")


def test_variants_share_embeddings_and_source_encoder(grid_sweep, abpml_run_directory):
    rows, _ = grid_sweep
    runs = [pm.load_run(directory) for directory in (*rows[0]["runs"], rows[2]["runs"][1])]
    images = runs[0].dataset.val.images(slice(9))
    first, *others = (run.learner.head.embedding(run.learner.features(images)[None]).loc for run in runs)
    assert all(torch.equal(first, other) for other in others)
    actual, expected = (
        run.learner.backbone.encoder.state_dict() for run in (runs[0], pm.load_run(abpml_run_directory))
    )
    assert all(torch.equal(value, expected[name]) for name, value in actual.items())


def test_in_memory_parts_and_fallback_settings(feature_dataset, tmp_path):
    def define_notebook_prior(scale):
        namespace = {"pm": pm, "__name__": "notebook"}
        exec(
            f"class Custom(pm.StandardNormalPrior):\n def build(self, latent): self.scale = {scale}",
            namespace,
        )
        return namespace["Custom"]

    def run_sweep(**vary):
        result = pm.sweep(None, vary, tmp_path, dataset=feature_dataset, settings=SHORT_TRAINING, episodes=2)
        return {row["label"]: row for row in result.rows}

    rows = run_sweep(prior=[define_notebook_prior(1), "diagonal-wishart", "set-network"])
    assert rows["prior=diagonal-wishart"]["settings"]["likelihood"] == "class-covariance"
    assert list(rows)[-1] == "prior=set-network"
    assert rows["prior=set-network"]["rank"] is None
    edited_rows = run_sweep(prior=[define_notebook_prior(30)])
    assert edited_rows["prior=Custom"]["log_evidence"] < rows["prior=Custom"]["log_evidence"] - 1
    (row,) = run_sweep(guide=["semi-amortized"]).values()
    assert (row["settings"]["inner.steps"], row["rank"]) == (3, 1)


@pytest.mark.parametrize("has_run", [True, False])
def test_two_covariance_parts_are_replaced_together(has_run, two_covariance_run, feature_dataset, tmp_path):
    source_run = two_covariance_run if has_run else None
    vary = {"likelihood": ["two-covariance", "generative"]}
    result = pm.sweep(
        source_run, vary, tmp_path, dataset=feature_dataset, settings=SHORT_TRAINING, episodes=2
    )
    runs = [pm.load_run(row["runs"][0]) for row in result.rows]
    assert {tuple(run.config.learner[kind]["name"] for kind in ("prior", "guide")) for run in runs} == {
        ("two-covariance", "two-covariance"),
        ("gaussian", "conjugate"),
    }
    vectors = feature_dataset.val.images(slice(9)).flatten(1)[None]
    first, *others = (run.learner.head.embedding(vectors).loc for run in runs + [source_run] * has_run)
    assert all(torch.allclose(first, other) for other in others)
    assert all(isinstance(run.learner.head.embedding, pm.WhitenedEmbedding) for run in runs)
    assert [row["rank"] for row in result.rows] == [1, 2]


def test_evidence_with_too_few_validation_classes_for_two_folds():
    dataset = create_feature_dataset(torch.randn(9, 4, generator=torch.Generator().manual_seed(0)).numpy())
    result = pm.sweep(None, {"likelihood": ["mislabelled"]}, dataset=dataset, ways=2, episodes=2)
    assert len(dataset.val.classes) < 4
    assert (result.best["rank"], result.setting["evidence_ways"]) == (1, 2)


def test_stored_run_loads_without_calibrating(feature_dataset, tmp_path, monkeypatch):
    settings = {"validation_episodes": 8}
    result = pm.sweep(
        None, {"prior": ["gaussian"]}, tmp_path, dataset=feature_dataset, settings=settings, episodes=2
    )
    monkeypatch.delattr(pm.Run, "calibrate")
    assert pm.load_run(result.best["runs"][0]).learner.calibration.by_shots


def test_pretrained_encoder_encodes_each_image_once(small_model):
    images = torch.randint(256, (30 * 7, 3, 16, 16), generator=torch.Generator().manual_seed(0)).byte()
    dataset = pm.dataset_from_arrays(images, torch.arange(30).repeat_interleave(7))
    encoder, batch_sizes = small_model
    settings = SHORT_TRAINING | {"encoder": encoder}
    result = pm.sweep(None, {"prior.scale": [1, 2]}, dataset=dataset, settings=settings, episodes=2)
    assert [row["rank"] for row in result.rows] == [1, 2]
    assert sum(size for size in batch_sizes if size > 2) == sum(dataset.train.counts + dataset.val.counts)


def test_sweep_uses_stored_encoder_after_hub_model_changes(hub_directory, tmp_path):
    model, data = (
        publish_transformers(hub_directory, 0),
        write_class_directories(tmp_path / "data", list("abcdefghi")),
    )
    settings = {"iterations": 1, "ways": 3, "queries": 2, "validation_episodes": 2}
    options = {"data": data, "device": "cpu", "progress": False}
    run = pm.train_method("abpml", None, tmp_path / "run", settings | {"encoder": model}, **options)
    publish_transformers(hub_directory, 1)
    pm.sweep(run, {"prior": ["gaussian"]}, tmp_path / "sweep", settings=settings, episodes=2, device="cpu")
    config_path = max((tmp_path / "sweep").rglob("config.json"))
    assert_same_encoder(pm.load_run(config_path.parent, device="cpu").learner, run.learner)
