"""Step damping: its formula, its default, and stored runs that predate it."""

import json

import pytest
import safetensors.torch
import torch
from torch import nn

import ppl_meta as pm
from ppl_meta.training.run_directory import LAST_CHECKPOINT_FILE, RunDirectory
from tests.helpers import (
    TINY_TRAINING_SETTINGS,
    assert_identical,
    create_generator,
    create_tiny_learner,
    create_toy_dataset,
    sample_toy_episode,
)

LABELS = [0, 0, 1, 1, 2, 2]


def test_step_is_damped_by_predicted_decrease_per_task():
    curvature = torch.tensor([1e-4, 1.0, 1e6]).double()
    shapes = {"matrix": (3, 2, 4), "scalar": (3,)}
    start = {
        name: torch.randn(shape, generator=create_generator(0)).double() for name, shape in shapes.items()
    }

    def compute_loss(weights, index=0):
        return curvature * (weights["matrix"].square().sum((1, 2)) + weights["scalar"].square()) / 2, None

    (step,) = pm.InnerLoop(1, 0.1, damping=2).iterate(compute_loss, start, {}, False)
    squared_gradient = 2 * curvature * compute_loss(start)[0]
    shrinkage = 1 - 0.1 * curvature / (1 + 2 * 0.1 * squared_gradient)
    expected = {"matrix": shrinkage[:, None, None] * start["matrix"], "scalar": shrinkage * start["scalar"]}
    torch.testing.assert_close(step.weights, expected)
    assert (compute_loss(step.weights)[0] < step.loss).all()


def predict_log_probs(learner):
    episode = sample_toy_episode(dtype=torch.float32)
    return learner.adapt(episode.support.images[0], LABELS).log_predict(episode.query[0])


@pytest.mark.parametrize(
    ("make_learner", "damping"),
    [
        (lambda **inner: create_tiny_learner(inner=pm.InnerLoop(**inner)), 0),
        (lambda **inner: pm.Maml(pm.Conv4(4), pm.InnerLoop(**inner)), 0),
        (lambda **inner: create_tiny_learner(inner=pm.InnerLoop(optimiser="adam", **inner)), 1),
        (lambda **inner: create_tiny_learner(nn.Flatten(), inner=pm.InnerLoop(**inner)), 1),
        (
            lambda **inner: create_tiny_learner(
                prior=type("CustomPrior", (pm.SupportPrior,), {})(), inner=pm.InnerLoop(**inner)
            ),
            1,
        ),
    ],
    ids=["abpml", "maml", "adam", "custom-encoder", "custom-prior"],
)
def test_auto_damping_is_zero_only_for_published_models(make_learner, damping):
    assert_identical(predict_log_probs(make_learner()), predict_log_probs(make_learner(damping=damping)))
    assert not torch.equal(
        predict_log_probs(make_learner()), predict_log_probs(make_learner(damping=1 - damping))
    )


def create_custom_learner(**inner):
    return create_tiny_learner(prior=pm.GaussianPrior(), inner=pm.InnerLoop(rate=0.02, **inner))


def remove_damping_key(text):
    record = json.loads(text)
    del record["learner"]["inner"]["damping"]
    return json.dumps(record)


def train_learner(learner, run_directory, iterations, **options):
    return pm.meta_train(
        learner,
        create_toy_dataset(),
        run_directory,
        iterations=iterations,
        schedule="constant",
        **TINY_TRAINING_SETTINGS,
        **options,
    )


def test_stored_run_without_damping_key_is_undamped(tmp_path):
    run_directory, config = tmp_path / "stored", tmp_path / "stored" / "config.json"
    expected = predict_log_probs(train_learner(create_custom_learner(damping=0), run_directory, 1).learner)
    config.write_text(remove_damping_key(config.read_text()))
    for learner in (None, create_custom_learner()):
        assert_identical(
            predict_log_probs(pm.load_run(run_directory, device="cpu", learner=learner).learner), expected
        )

    for iterations in (2, 3):  # the first resumption records the damping
        train_learner(create_custom_learner(), run_directory, iterations, resume=True)
    train_learner(create_custom_learner(damping=0), tmp_path / "uninterrupted", 3)
    assert_identical(
        *(
            RunDirectory(directory).read_checkpoint(LAST_CHECKPOINT_FILE)
            for directory in (run_directory, tmp_path / "uninterrupted")
        )
    )
    with pytest.raises(pm.InputError, match=r"inner\.damping was 0\.0 and is now 1\.0"):
        train_learner(create_custom_learner(damping=1), run_directory, 4, resume=True)


def test_stored_transductive_posterior_without_damping_key_is_undamped(tmp_path):
    hyperprior, episode = pm.LstmHyperprior(transductive=True), sample_toy_episode(dtype=torch.float32)
    learner = create_tiny_learner(
        prior=pm.GaussianPrior(), inner=pm.InnerLoop(damping=0), hyperprior=hyperprior
    )
    posterior, path = learner.adapt(episode.support.images[0], LABELS), tmp_path / "posterior"
    pm.save_posterior(posterior, path)
    with safetensors.safe_open(path, "pt") as file:
        metadata = {key: remove_damping_key(header) for key, header in file.metadata().items()}
    path.write_bytes(safetensors.torch.save(safetensors.torch.load(path.read_bytes()), metadata))
    loaded = pm.load_posterior(path, device="cpu")
    assert_identical(loaded.log_predict(episode.query[0]), posterior.log_predict(episode.query[0]))
