"""Calibrated predictions: unequal classes, novelty, duplicates and cost."""

import json
import shutil

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ppl_meta as pm
from ppl_meta.calibration.temperature import Calibration
from ppl_meta.diagnostics.calibration_checks import compute_auroc
from ppl_meta.utils import metrics
from ppl_meta.utils.duplicates import compute_duplicate_mask
from tests.calibration.helpers import (
    GENERATIVE_PARTS,
    TRAINING_SETTINGS,
    compute_first_class_recall,
    predict_episodes,
    sample_gaussian_classes,
)
from tests.helpers import (
    TOY_IMAGE_SHAPE,
    assert_identical,
    build_float64_learner,
    create_generator,
    create_toy_split,
    invoke_cli,
)


class ElementCounter(TorchDispatchMode):
    """Counts the elements that operations write, as a deterministic proxy for time and memory."""

    total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.total += sum(leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        return result


@pytest.fixture
def trained_gaussian():
    settings = TRAINING_SETTINGS | {"prior": "gaussian"}
    return pm.train_method(
        "joint-prototypes", "glyphs", None, settings, device="cpu", progress=False, calibrate=False
    )


@pytest.mark.parametrize("run_fixture", ["trained", "trained_gaussian"])
def test_raw_joint_prototypes_keeps_small_class_recall(run_fixture, glyphs, request):
    learner = request.getfixturevalue(run_fixture).learner
    one_shot_recall = compute_first_class_recall(learner, glyphs, [1, 1, 1], raw=True)
    assert compute_first_class_recall(learner, glyphs, [1, 10, 10], raw=True) > one_shot_recall - 0.05 > 0.6


def compute_recall_on_contracted_features(learner, split, sizes, scale=0.2, task_count=30):
    """Return class 0's recall after scaling the features of `split` by `scale` towards one image's."""
    features = learner.features(split.reframed(learner.framing).images(slice(None)))
    features = features[-1].lerp(features, scale).unflatten(0, (len(split.classes), -1))
    rng, labels, recalls = create_generator(0), np.repeat(range(len(sizes)), sizes), []
    for _ in range(task_count):
        classes = features[torch.randperm(len(features), generator=rng)[: len(sizes)]]
        support = torch.cat([rows[:size] for rows, size in zip(classes, sizes, strict=True)])
        log_probs = learner.adapt_to_features(support, labels).log_predict_examples(classes[0, 10:])
        recalls.append((log_probs.argmax(-1) == 0).float().mean())
    return float(torch.stack(recalls).mean())


def test_default_model_keeps_small_class_recall_under_variance_shift(trained, glyphs):
    """The default model infers each task's variances, whereas `prior=gaussian` fixes them in training."""
    settings = TRAINING_SETTINGS | {"prior": "gaussian", "validation_episodes": 4}
    gaussian = pm.train_method("joint-prototypes", "glyphs", None, settings, device="cpu", progress=False)
    (default_equal, default_unequal), (gaussian_equal, gaussian_unequal) = (
        [
            compute_recall_on_contracted_features(run.learner, glyphs, sizes)
            for sizes in ([1, 1, 1], [1, 10, 10])
        ]
        for run in (trained, gaussian)
    )
    assert default_unequal > default_equal - 0.05 > 0.6
    assert gaussian_equal > 0.6 and gaussian_unequal < gaussian_equal - 0.4


@pytest.mark.parametrize("sizes", [[1] * 5, [5] * 5, [1, 7, 2, 4, 10]], ids=str)
def test_trained_run_is_calibrated_and_detects_novel_classes(trained, glyphs, sizes):
    probabilities, novelty = predict_episodes(trained.learner, glyphs, sizes)
    log_probs, labels = (
        probabilities[:, :5].flatten(0, 2).log(),
        torch.arange(5).repeat_interleave(4).repeat(100),
    )
    assert metrics.compute_reliability_bins(log_probs, labels).ece < 0.04  # 0.03 plus sampling error
    negative_confidence = -probabilities.amax(-1)
    assert compute_auroc(novelty[:, :5], novelty[:, 5]) > compute_auroc(
        negative_confidence[:, :5], negative_confidence[:, 5]
    )
    assert novelty[:, :5].mean() < 0.2 < novelty[:, 5].mean()


def test_calibration_preserves_labels_under_distribution_shift(trained):
    """The images are so noisy that an encoder trained on glyphs barely separates them."""
    source = create_toy_split(counts=(14,) * 8, image=trained.learner.image_shape)
    rng, pixels = create_generator(0), source.pixels.images
    pixels.copy_(pixels // 4 + torch.randint(192, pixels.shape, generator=rng))
    calibrated, raw = (
        predict_episodes(trained.learner, source, [1, 10, 10], raw, 20)[0] for raw in (False, True)
    )
    assert torch.equal(calibrated.argmax(-1), raw.argmax(-1)) and not torch.equal(calibrated, raw)


def test_noise_and_blank_images_are_novel(trained, glyphs):
    images = glyphs.reframed(trained.learner.framing).images([0, 24, 48, 1])
    ood_images = torch.stack(
        [torch.rand(images.shape[1:], generator=create_generator(0)), torch.ones_like(images[0])]
    )
    _, novelty = trained.learner.adapt(images[:3], list("abc")).predict_with_novelty(
        torch.cat([ood_images, images[3:]])
    )
    assert novelty[:2].min() > 0.5 > novelty[2]


def test_calibration_is_saved_with_runs_and_posteriors(trained, glyphs, tmp_path):
    images, labels = glyphs.reframed(trained.learner.framing).images([0, 1, 24, 48, 2, 25, 72]), list("aabc")
    posterior = trained.learner.adapt(images[:4], labels)
    expected = posterior.predict_with_novelty(images[4:])
    assert not torch.allclose(posterior.raw().predict(images[4:]), expected[0], atol=1e-4)
    pm.save_posterior(posterior, tmp_path / "posterior")
    reopened = pm.load_run(trained.path, device="cpu").learner.adapt(images[:4], labels)
    for other in (reopened, pm.load_posterior(tmp_path / "posterior", device="cpu")):
        assert_identical(other.predict_with_novelty(images[4:]), expected)


def test_evaluate_raw_changes_nll_but_not_accuracy(trained, tmp_path):
    directory = shutil.copytree(trained.path, tmp_path / "run")
    stored = json.loads((directory / "calibration.json").read_text())
    stored["by_shots"][0]["log_temperature"] = 1.0  # the fitted one is 0 if the model is already calibrated
    (directory / "calibration.json").write_text(json.dumps(stored))
    calibrated, raw = (
        json.loads(invoke_cli("evaluate", directory, "--episodes", 20, "--json", *option).stdout)
        for option in ((), ("--raw",))
    )
    assert calibrated["accuracy"] == raw["accuracy"] and calibrated["nll"] != raw["nll"]


@pytest.mark.parametrize(
    "learner_type", [pm.ProtoNet, pm.MatchingNet, pm.Maml, pm.Vampire, pm.MamlEnsemble, pm.PrototypeLearner]
)
def test_two_covariance_replaces_published_classifier_only_for_unequal_classes(learner_type):
    images = create_toy_split().images(slice(24)).view(3, 8, *TOY_IMAGE_SHAPE)
    learner = learner_type(pm.Conv4(width=16)).build(TOY_IMAGE_SHAPE, ways=3)
    learner.calibration = Calibration()
    mask = torch.stack([torch.arange(6) < torch.tensor(sizes)[:, None] for sizes in ([2, 2, 2], [1, 6, 6])])
    support, labels = images[:, :6].flatten(0, 1), torch.arange(3).repeat_interleave(6)
    posterior = learner.adapt(support.expand(2, -1, -1, -1, -1), labels.expand(2, -1), mask.flatten(1))
    queries = images[:, 6:].flatten(0, 1).expand(2, -1, -1, -1, -1)
    calibrated, raw = posterior.log_predict(queries), posterior.raw().log_predict(queries)
    assert_identical(calibrated[0], raw[0])
    assert (posterior.classifier, posterior.raw().classifier) == ("two-covariance", "method")
    assert calibrated[1].argmax(-1).tolist() == [0, 0, 1, 1, 2, 2] and not torch.allclose(
        calibrated[1], raw[1]
    )
    is_valid = mask[1].flatten()
    single_task = learner.adapt(support[is_valid], labels[is_valid]).log_predict(queries[1, :1])
    torch.testing.assert_close(single_task.exp(), calibrated[1, :1].exp(), rtol=0, atol=1e-3)


def test_substituted_model_is_calibrated_on_redundant_features():
    """Each of 4 features is repeated 4 times, so the model is overconfident until `dimensions` is fitted."""
    features = (
        sample_gaussian_classes(1, 200, 14, between_fraction=0.4, size=4)[0, ..., :-1]
        .flatten(0, 1)
        .repeat(1, 4)
    )
    dataset = pm.dataset_from_features(features, np.arange(200).repeat(14))
    settings = {"iterations": 1, "queries": 4, "validation_episodes": 400, "device": "cpu", "progress": False}
    learner = pm.meta_train(pm.ProtoNet(pm.Features()), dataset, **settings).learner
    probabilities = predict_episodes(learner, dataset.val, [1, 7, 2, 4, 10], tasks=400)[0][:, :5]
    accuracy = (probabilities.argmax(-1) == torch.arange(5)[:, None]).float().mean()
    assert float(probabilities.amax(-1).mean()) == pytest.approx(float(accuracy), abs=0.04)


def test_abpml_trained_on_several_shots_keeps_that_prior_at_one_shot():
    """With its own image as its prior, a class adds no KL to the inner loss."""
    images, learner = create_toy_split().images([0, 8, 16]), build_float64_learner()
    without_kl = (
        build_float64_learner(objective=pm.AbpmlObjective(kl_weight=0))
        .adapt(images, range(3))
        .predict(images)
    )
    assert not torch.allclose(learner.adapt(images, range(3)).predict(images), without_kl)
    learner.trains_on(pm.EpisodeShape(shots=5))
    torch.testing.assert_close(learner.adapt(images, range(3)).predict(images), without_kl)


def test_duplicate_support_images_count_once(trained, glyphs):
    images = glyphs.reframed(trained.learner.framing).images([0, 24, 25, 48, 1, 26, 72])
    labels, rows = np.array(list("abbc")), [0, 0, 1, 2, 1, 3, 0, 3]
    without_duplicates, with_duplicates = (
        trained.learner.adapt(images[indices], labels[indices]) for indices in ([0, 1, 2, 3], rows)
    )
    torch.testing.assert_close(
        with_duplicates.predict_with_novelty(images[4:]), without_duplicates.predict_with_novelty(images[4:])
    )


def test_duplicates_are_detected_only_within_a_class():
    a, b = torch.randn(2, 50, generator=create_generator(0))
    rows = torch.stack([a, b, a, a * (1 + 1e-7), a + 0.004 * torch.eye(50)[0], b, b])
    assert compute_duplicate_mask(rows, torch.tensor([0, 0, 1, 0, 0, 1, 0])).tolist() == [0, 0, 0, 1, 0, 0, 1]


@pytest.mark.parametrize(
    "prior", [pm.GaussianPrior(), pm.DiagonalWishartPrior(), None], ids=["gaussian", "wishart", "encoder"]
)
def test_cost_is_linear_in_class_count(prior, small_model):
    encoder = pm.Pretrained(small_model[0])
    parts = (
        GENERATIVE_PARTS
        if isinstance(prior, pm.GaussianPrior) and not prior.partners
        else {"inner": pm.InnerLoop(0)}
    )
    if prior is None:
        learner = pm.EmpiricalBayes(encoder)
    else:
        learner = pm.PrototypeLearner(encoder, prior, embedding=pm.DirectionEmbedding(), **parts)
        learner.calibration = Calibration()
    learner.build((3, 16, 16))
    queries = torch.rand(40, 3, 16, 16, generator=create_generator(0))

    def count_elements(classes):
        features = torch.randn(2 * classes, 48, generator=create_generator(0))
        with ElementCounter() as first:
            posterior = learner.adapt_to_features(features, np.repeat(range(classes), 2))
            posterior.predict_with_novelty(queries)
        with ElementCounter() as later:
            posterior.predict_with_novelty(queries[:1])
        return first.total, later.total

    (small, _), (large, one_query) = count_elements(256), count_elements(2048)
    assert large < 9 * small
    assert one_query < 2048 * (600 if isinstance(prior, pm.DiagonalWishartPrior) else 100)


def test_two_covariance_cost_is_linear_in_class_and_query_counts():
    learner = pm.PrototypeLearner(prior=pm.TwoCovariancePrior()).build((48, 1, 1))

    def count_values(class_count, query_count):
        features = torch.randn(2 * class_count + query_count, 48, generator=create_generator(0))
        with ElementCounter() as counter:
            posterior = learner.adapt(features[query_count:], np.repeat(range(class_count), 2))
            posterior.predict_with_novelty(features[:query_count])
        return counter.total

    assert count_values(2048, 40) < 9 * count_values(256, 40)
    assert count_values(10, 4096) < 9 * count_values(10, 512)


@pytest.mark.parametrize(
    "prior", [pm.GaussianPrior(), pm.HierarchicalPrior()], ids=["gaussian", "hierarchical"]
)
@pytest.mark.parametrize(
    "embedding", [pm.DirectionEmbedding(), pm.GaussianEmbedding(4)], ids=["shared", "own"]
)
def test_prepared_posterior_matches_the_program(prior, embedding):
    learner = pm.PrototypeLearner(pm.Conv4(width=6), prior, embedding=embedding, **GENERATIVE_PARTS).double()
    images = create_toy_split().images([0, 1, 8, 16, 2, 9, 24])
    posterior = learner.adapt(images[:4], [0, 0, 1, 2])
    direct = posterior.explain(images[4:])
    expected = direct.log_probs[0].exp(), direct.novelty[0].sigmoid()
    torch.testing.assert_close(posterior.predict_with_novelty(images[4:]), expected)
