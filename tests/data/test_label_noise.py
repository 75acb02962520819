"""The label noise on which hyperpriors are trained."""

import pytest
import torch

import ppl_meta as pm
from ppl_meta.acceleration.traced_execution import TracedExecution
from ppl_meta.data import EpisodeSampler
from tests.helpers import CPU, assert_identical, create_toy_split


def create_sampler(shots=10):
    return EpisodeSampler(create_toy_split(counts=(12,) * 6), pm.EpisodeShape(4, shots, 2), CPU)


def find_mislabelled(episode_sampler, keys):
    """Return whether each sampled image [task, way, shot + query] is from another class than its label."""
    classes, rows = episode_sampler.sample_indices(keys)
    return rows // 12 != classes[..., None]


@pytest.mark.parametrize("tenths", [1, 3, 4, 6, 7, 9])
def test_label_noise_has_the_requested_rate_at_every_class_size_and_excludes_queries(tenths):
    keys, noisy = torch.arange(20), create_sampler().with_label_noise(tenths / 10)
    actual = find_mislabelled(noisy, keys)
    assert (actual[..., :10].cumsum(-1) == tenths * torch.arange(1, 11) // 10).all()
    assert not actual[..., 10:].any()
    (_, clean), (_, rows) = create_sampler().sample_indices(keys), noisy.sample_indices(keys)
    assert_identical(rows.flatten(1).sort().values, clean.flatten(1).sort().values)
    assert_identical(noisy.sample_indices(keys, traceable=False)[1], rows)


def test_mixed_label_noise_has_the_expected_rate_and_source_distributions():
    noisy, keys = create_sampler().with_label_noise(0.6, mixed=True), torch.arange(1500)
    frequencies = find_mislabelled(noisy, keys)[:, 0].sum(1).bincount() / len(keys)
    torch.testing.assert_close(frequencies, torch.tensor([7, 1, 1, 1, 1, 1, 6]) / 18, atol=0.03, rtol=0)
    classes, rows = noisy.sample_indices(keys)
    sources = (rows[:, 0, :, None] // 12 == classes[:, None, 1:]).sum((0, 1))
    assert sources.min() > 0.9 * sources.max()


def test_traced_label_noise_matches_eager_for_new_keys():
    noisy, execution = (
        create_sampler().with_mixed_shots(10).with_label_noise(0.6, mixed=True),
        TracedExecution(),
    )
    for keys in torch.arange(12).view(2, 6):
        assert_identical(
            execution(noisy.sample_episode)(keys).support[:2], noisy.sample_episode(keys).support[:2]
        )
    assert execution.is_fully_traced
