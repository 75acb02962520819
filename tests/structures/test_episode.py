"""Support sets with padding, unlabelled images and duplicates."""

import pytest
import torch

from ppl_meta.structures.episode import UNLABELED_INDEX, SupportImages

LABELS = torch.tensor([[1, 0, 1, UNLABELED_INDEX], [0, -1, 1, 0]])


@pytest.fixture
def support():
    features = torch.tensor([[1.0, 2.0, 3.0, 4.0], [5.0, torch.nan, 7.0, 5.0]])
    return SupportImages.from_labels(features[..., None], LABELS, ways=2)


def test_from_labels_round_trips_and_zeroes_padding(support):
    assert torch.equal(support.get_class_indices(), LABELS)
    assert support.get_class_sizes().tolist() == [[1, 2], [2, 1]]
    assert support.images[1, 1] == 0


def test_class_means_exclude_padding_and_unlabeled_images(support):
    assert support.compute_class_means()[..., 0].tolist() == [[2, 2], [5, 7]]


def test_drop_duplicates_keeps_first_occurrence(support):
    assert support.drop_duplicates().get_class_indices().tolist() == [LABELS[0].tolist(), [0, -1, 1, -1]]
