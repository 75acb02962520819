"""The labels that weight-space programs observe."""

import torch

from ppl_meta.models.weight_space import MaskedLabels
from ppl_meta.structures.episode import SupportImages


def test_masked_labels_follow_support_slots():
    support = SupportImages.from_labels(torch.zeros(1, 4, 1, 1, 1), torch.tensor([[1, -1, 0, 1]]), 2)
    labels = MaskedLabels.from_support(support)
    assert labels.class_indices[labels.mask].tolist() == [1, 0, 1] and labels.image_counts.tolist() == [3]
