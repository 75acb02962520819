"""Support sets with unlabelled images."""

import pytest
import torch

import ppl_meta as pm
from tests.helpers import build_vector_learner, create_generator, invoke_cli
from tests.models.attribute_data import GUIDE, TRAIN_OPTIONS, run_json_command, sample_features


def test_unlabelled_images_increase_one_shot_accuracy():
    rng = create_generator(0)
    features = torch.randn(30, 1, 8, generator=rng) + torch.randn(30, 20, 8, generator=rng)
    source = pm.dataset_from_features(features.flatten(0, 1), torch.arange(30).repeat_interleave(20)).train
    learner = build_vector_learner(8, likelihood=pm.SemiSupervised(), guide=pm.AutomaticGuide(test_steps=10))
    supervised, semi_supervised = (
        pm.evaluate(learner, source, 150, queries=5, unlabelled=count) for count in (0, 12)
    )
    assert semi_supervised.shape == supervised.shape and not semi_supervised.transductive
    assert semi_supervised.accuracy > supervised.accuracy + 0.02


def test_unlabelled_images_are_preserved_by_save_load_and_update(tmp_path):
    points, queries = sample_features()[0][:3, :3].flatten(0, 1), sample_features()[0][:3, 5]
    labels = ["a", -1, -1, "b", -1, "b", "c", -1, -1]
    learner = build_vector_learner(6, likelihood=pm.SemiSupervised(), guide=GUIDE)
    expected = learner.adapt(points, labels)
    assert expected.classes == ("a", "b", "c")
    pm.save_posterior(learner.adapt(points[:5], labels[:5]), tmp_path / "posterior")
    updated = pm.load_posterior(tmp_path / "posterior", device="cpu").update(points[5:], labels[5:])
    torch.testing.assert_close(updated.predict(queries), expected.predict(queries))
    labelled = learner.adapt(points[[0, 3, 5, 6]], list("abbc"))
    assert not torch.allclose(labelled.log_predict(queries), expected.log_predict(queries), atol=0.01)


def test_unsupported_unlabelled_images_and_side_information_raise():
    learner, points = (
        build_vector_learner(6, likelihood=pm.Generative(), prior=pm.GaussianPrior()),
        sample_features()[0][:3, 0],
    )
    with pytest.raises(pm.InputError, match="cannot use unlabelled images"):
        learner.adapt(points, [0, 1, -1])
    with pytest.raises(pm.InputError, match="got 1, besides the label -1"):
        learner.adapt(points, [1, 1, -1])
    with pytest.raises(pm.InputError, match="does not read side information"):
        learner.adapt(points, [0, 1, 1], side=torch.eye(2))
    assert learner.adapt(points, ["-1", "1", "1"]).classes == ("-1", "1")


def test_unlabelled_images_on_the_command_line(feature_files):
    options = (
        "--likelihood semi-supervised --iterations 2 --set unlabelled=2 --set guide.test_steps=2 --out run"
    )
    invoke_cli(
        "train",
        "--method",
        "bayes-prototypes",
        "--data",
        "data.npz",
        *TRAIN_OPTIONS.split(),
        *options.split(),
    )
    assert (
        run_json_command("evaluate", "run", "--episodes", 2, "--queries", 2, "--unlabelled", 3)["unlabelled"]
        == 3
    )
    predict = "predict", "run", "--support", "support.npz", "queries.npz"
    assert run_json_command(*predict) != run_json_command(*predict, "--unlabelled", "queries.npz")
