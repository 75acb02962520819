"""The summary hyperprior, its preset and its experiment script."""

import json

import e3bm_schedules
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from click.testing import CliRunner

import ppl_meta as pm
from ppl_meta.acceleration.execution import Execution
from ppl_meta.acceleration.traced_execution import TracedExecution
from ppl_meta.data import EpisodeSampler
from ppl_meta.models.hyperpriors.summary import _compute_leave_one_out_cosines
from ppl_meta.structures.episode import SupportImages
from ppl_meta.studies import schedules
from ppl_meta.training.step import compute_meta_gradient
from ppl_meta.utils.parameters import get_weights
from tests.helpers import CPU, create_generator, get_cli_error, invoke_cli
from tests.models.hyperpriors.perturbation import LABELS, build_perturbed

IMAGES_PER_CLASS, FEATURE_COUNT = 40, 16


@pytest.fixture(scope="module")
def feature_file(tmp_path_factory):
    """A feature file whose classes share two high-variance nuisance dimensions."""
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("features") / "clouds.npz"
    stds = np.where(np.arange(FEATURE_COUNT) < 2, 3.0, 0.8)
    features = rng.normal(size=(60, 1, FEATURE_COUNT)) + stds * rng.normal(
        size=(60, IMAGES_PER_CLASS, FEATURE_COUNT)
    )
    split = np.repeat(["train", "val", "test"], np.array([36, 12, 12]) * IMAGES_PER_CLASS)
    np.savez(
        path,
        features=features.reshape(-1, FEATURE_COUNT),
        labels=np.arange(60).repeat(IMAGES_PER_CLASS),
        split=split,
    )
    return path


def test_leave_one_out_cosines_match_a_loop():
    vectors = F.normalize(torch.randn(6, 5, generator=create_generator(0)).double(), dim=1)
    actual = _compute_leave_one_out_cosines(vectors[None], F.one_hot(LABELS).T[None].double())[0]
    for image in range(1, 6):
        for label in range(3):
            class_sum = vectors[(label == LABELS) & (torch.arange(6) != image)].sum(0)
            assert actual[label, image] == pytest.approx(F.cosine_similarity(vectors[image], class_sum, 0))


def test_descriptor_is_invariant_to_similarity_transforms_order_and_padding_but_not_labels():
    def compute_descriptor(features, labels):
        support = SupportImages.from_labels(features[None], labels[None], 3)
        mean = features[labels >= 0].mean(0, keepdim=True)
        return pm.SummaryHyperprior().describe(mean, features[None], support.slots)

    features, extra_rows = torch.randn(11, 5, generator=create_generator(0)).double().split([6, 5])
    expected = compute_descriptor(features, LABELS)
    torch.testing.assert_close(
        compute_descriptor(300 * features @ torch.linalg.qr(extra_rows).Q + 7, LABELS), expected
    )
    torch.testing.assert_close(compute_descriptor(features.flip(0), 2 - LABELS.flip(0)), expected)
    torch.testing.assert_close(
        compute_descriptor(torch.cat([features, extra_rows]), F.pad(LABELS, (0, 5), value=-1)), expected
    )
    assert not torch.allclose(compute_descriptor(features, LABELS.roll(1)), expected)
    assert compute_descriptor(torch.ones(6, 5), LABELS).isfinite().all()


@pytest.mark.parametrize("learner_class", [pm.Imprinting, pm.Maml])
def test_traced_meta_gradient_matches_finite_differences(learner_class, feature_file):
    parts = {"inner": pm.InnerLoop(2, 0.05), "hyperprior": pm.SummaryHyperprior(0.1, 0.1, "equal")}
    learner, execution = build_perturbed(learner_class(**parts), (FEATURE_COUNT, 1, 1)), TracedExecution()
    episode_sampler = EpisodeSampler(
        pm.load_dataset(path=feature_file).train, pm.EpisodeShape(4, 1, 2), CPU, torch.float64
    )
    episode = episode_sampler.with_mixed_shots(4).with_label_noise(0.4).sample_episode(torch.arange(3))
    gradients, weights = compute_meta_gradient(learner, episode, execution)[1], get_weights(learner)
    assert execution.is_fully_traced and all(gradient.any() for gradient in gradients.values())
    direction = {
        key: torch.randn(weights[key].shape, generator=create_generator(0)).double() for key in gradients
    }
    upper, lower = (
        learner.meta_loss(
            weights | {key: weights[key] + step * delta for key, delta in direction.items()},
            episode,
            Execution(),
        ).loss.detach()
        for step in (1e-7, -1e-7)
    )
    slope = sum((gradients[key] * delta).sum() for key, delta in direction.items())
    torch.testing.assert_close(slope, (upper - lower) / 2e-7, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("hyperprior_class", [pm.LstmHyperprior, pm.SummaryHyperprior])
def test_rates_are_independent_of_padding_images(hyperprior_class):
    learner = build_perturbed(pm.Imprinting(hyperprior=hyperprior_class(0.1, 0.1)), (5, 1, 1))
    images = torch.randn(1, 8, 5, generator=create_generator(0)).double()
    slots = torch.tensor([[[0, 1, 2], [3, 4, -1]]])
    states = (
        learner.fit(
            get_weights(learner), SupportImages(images[:, :image_count], slots), torch.arange(1), Execution()
        )
        for image_count in (5, 8)
    )
    torch.testing.assert_close(*(state.ensembles[0].rates for state in states))


def test_preset_outperforms_zero_scale_ablation_with_negative_rates_on_noisy_labels(feature_file):
    def train_and_evaluate(**changes):
        budget = {"iterations": 60, "validation_episodes": 2}
        run = pm.train_method(
            "e3bm-imprinting", None, None, budget | changes, data=feature_file, calibrate=False
        )
        result = pm.evaluate(run.learner, run.dataset.test, 200, shots=30, label_noise=0.6, mixed=True)
        return run, result.accuracy

    (run, accuracy), (_, ablation_accuracy) = (
        train_and_evaluate(),
        train_and_evaluate(hyperprior={"rate_scale": 0, "vote_scale": 0}),
    )
    assert accuracy > ablation_accuracy + 0.01
    clean, noisy = (
        schedules(run.learner, run.dataset.test, 20, shots=20, label_noise=noise).rates[:, 0].mean()
        for noise in (0, 0.6)
    )
    assert noisy < 0 < clean


def test_evaluation_reports_label_noise_and_rejects_invalid_settings(feature_file, tmp_path):
    paths = "--data", feature_file, "--out", tmp_path / "a"
    train = "train", "--method", "e3bm-imprinting", "--iterations", 1, *paths
    assert "most_label_noise" in get_cli_error(*train, "--set", "most_label_noise=1")
    assert invoke_cli(*train, "--set", "validation_episodes=2").exit_code == 0
    evaluate = "evaluate", tmp_path / "a", "--episodes", 10, "--shots", 5
    clean, noisy = (
        json.loads(invoke_cli(*evaluate, "--label-noise", fraction, "--json").stdout) for fraction in (0, 0.6)
    )
    assert noisy["label_noise"] == 0.6 and noisy["accuracy"] < clean["accuracy"] - 0.1
    assert (
        "up to 5-shot with up to 40% wrong labels"
        in invoke_cli(*evaluate, "--label-noise", 0.4, "--mixed").stdout
    )
    assert "label_noise" in get_cli_error(*evaluate, "--label-noise", 40)
    mixed = (json.loads(invoke_cli(*evaluate, "--mixed", "--json", *raw).stdout) for raw in ([], ["--raw"]))
    assert len({result["accuracy"] for result in mixed}) == 1, "calibration changed the predicted classes"
    data = pm.load_dataset(path=feature_file)
    with pytest.raises(pm.IncompatibleError, match="nothing to meta-learn"):
        pm.meta_train(pm.Imprinting(), data)
    with pytest.raises(pm.InputError, match="no hyperprior"):
        schedules(pm.Imprinting(), data.test)


def test_schedules_script_selects_each_variant_by_validation_accuracy(feature_file, tmp_path):
    options = f"--steps 1 --rate 1e-9 --rate 0.3 --seeds 2 --episodes 2 --shots 5 --out {tmp_path}".split()
    budget = ["--set", "iterations=2", "--set", "validation_episodes=10"]
    result = CliRunner().invoke(
        e3bm_schedules.main, [str(feature_file), *options, *budget], catch_exceptions=False
    )
    assert result.exit_code == 0 and result.stdout.count("wrong") == len(e3bm_schedules.NOISES)
    assert (tmp_path / "schedules.png").stat().st_size > 3000
    for variant in ("twin", "published-inputs", "summary"):
        scores = {
            rate: json.loads((tmp_path / f"{variant}-1-{rate}-0/metrics.jsonl").read_text())["val_accuracy"]
            for rate in ("1e-09", "0.3")
        }
        (second_seed,) = tmp_path.glob(f"{variant}-*-1")
        assert second_seed.name == f"{variant}-1-{max(scores, key=scores.get)}-1"
