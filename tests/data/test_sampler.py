"""Episode sampling."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from ppl_meta import EpisodeShape, InputError
from ppl_meta.data import EpisodeSampler
from ppl_meta.data.augmentation import CropFlipJitter
from ppl_meta.utils.random import create_root_key, split_keys
from tests.helpers import CPU, assert_identical, create_toy_split


@given(
    st.lists(st.integers(5, 9), min_size=4, max_size=8),
    st.integers(2, 4),
    st.integers(1, 3),
    st.integers(0, 2**32 - 1),
)
def test_episode_has_distinct_images_of_distinct_classes(counts, ways, shots, seed):
    source = create_toy_split(counts=counts)
    sampler = EpisodeSampler(source, EpisodeShape(ways, shots, 2), CPU)
    keys = split_keys(create_root_key(seed, "test", CPU), (3,))
    (classes, rows), episode = sampler.sample_indices(keys), sampler.sample_episode(keys)
    class_by_row = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    assert_identical(class_by_row[rows], classes[..., None].expand_as(rows))
    assert all(len(task.unique()) == task.numel() for task in [*rows, *classes])
    assert_identical(episode.support.images, source.pixels.images[rows[..., :shots].flatten(1)] / 255)
    assert_identical(episode.query, source.pixels.images[rows[..., shots:].flatten(1)] / 255)
    assert_identical(class_by_row[rows[..., shots:].flatten(1)], classes.gather(1, episode.labels))


def test_classes_and_images_are_sampled_uniformly():
    counts = (4, 8, 8, 4, 6)
    sampler = EpisodeSampler(create_toy_split(counts=counts), EpisodeShape(2, 1, 1), CPU)
    _, rows = sampler.sample_indices(split_keys(create_root_key(0, "test", CPU), (30_000,)))
    expected = torch.cat([torch.full((count,), 30_000 / 5 / count) for count in counts])
    for position in rows.flatten(1).T:
        assert stats.chisquare(position.bincount(), expected).pvalue > 0.001


def test_too_few_classes_or_images_raises_with_counts():
    source = create_toy_split(counts=(8, 3, 8))
    with pytest.raises(InputError, match="need 4 classes, but the train split has 3"):
        EpisodeSampler(source, EpisodeShape(4, 1, 1), CPU)
    with pytest.raises(InputError, match=r"'train-1' .* has 3 images, but 2 shots and 2 queries need 4"):
        EpisodeSampler(source, EpisodeShape(2, 2, 2), CPU)


def test_augment_flag_transforms_each_image_independently():
    source = replace(create_toy_split(), augmentation=CropFlipJitter())
    source.pixels.images[:] = source.pixels.images[0].clone()
    unaugmented, augmented = (
        EpisodeSampler(source, EpisodeShape(2, 1, 3), CPU, augment=augment)
        .sample_episode(torch.arange(2))
        .query.flatten(0, 1)
        for augment in (False, True)
    )
    assert len(unaugmented.unique(dim=0)) == 1 and len(augmented.unique(dim=0)) == 12
