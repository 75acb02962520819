"""The standardization of embeddings, and training on mixed shots."""

import pytest
import torch

import ppl_meta as pm
from ppl_meta.acceleration.execution import Execution
from ppl_meta.data import EpisodeSampler
from ppl_meta.evaluation.episodes import create_episode_keys
from ppl_meta.models.standardization import estimate_standardization_stats, standardize_embeddings
from ppl_meta.training.step import compute_meta_gradient
from tests.calibration.helpers import GENERATIVE_PARTS, sample_gaussian_classes
from tests.helpers import CPU, TOY_IMAGE_SHAPE, create_toy_split


def test_standardization_recovers_true_variances():
    loc = 3 + 0.1 * sample_gaussian_classes(30, 5, 4, between_fraction=0.8)[..., :-1]
    mask = (torch.arange(4) < torch.tensor([1, 2, 3, 4, 4])[:, None]).expand(30, -1, -1)
    support = pm.Support(loc.where(mask[..., None], 99), torch.full_like(loc, 0.038), mask)
    fitted = estimate_standardization_stats(support)
    assert float(fitted["tempering"]) == pytest.approx(0.002 / 0.038, rel=0.05)
    assert float(fitted["between"]) == pytest.approx(0.008, rel=0.05)
    images = standardize_embeddings(pm.Gaussians(loc.flatten(1, 2), support.images.var), fitted)
    assert float(images.var.mean()) == pytest.approx(0.25, rel=0.07) and abs(images.loc.mean()) < 0.02


def test_mixed_shots_are_masks_over_a_fixed_shape():
    sampler = EpisodeSampler(create_toy_split(), pm.EpisodeShape(3, 1, 4), CPU).with_mixed_shots(9)
    support = sampler.sample_episode(create_episode_keys(0, 400, CPU)).support
    counts = support.get_class_sizes()
    assert support.images.shape[:2] == (400, 12)  # a class has 8 images, of which 4 are queries
    assert torch.bincount(counts.flatten()).div(1200).tolist() == pytest.approx([0] + [0.25] * 4, abs=0.06)
    assert float((counts.amin(1) == counts.amax(1)).float().mean()) == pytest.approx(0.53, abs=0.07)


def test_standardized_meta_gradient_has_no_host_reads():
    """On the meta device, reading a value or using one as a shape raises."""
    learner = pm.PrototypeLearner(
        pm.Conv4(width=4), pm.GaussianPrior(), outer=pm.OuterObjective(support_elbo=0.01), **GENERATIVE_PARTS
    )
    device = torch.device("meta")
    sampler = EpisodeSampler(create_toy_split(), pm.EpisodeShape(3, 1, 2), device).with_mixed_shots(4)
    episode = sampler.sample_episode(create_episode_keys(0, 2, device))
    result, _ = compute_meta_gradient(learner.build(TOY_IMAGE_SHAPE).to(device), episode, Execution())
    assert sum("standardisation" in name for name in result.buffers) == 3
