"""Duplicate detection in support sets, where duplicates would bias the within-class variance downwards."""

import torch
from torch import Tensor

from ppl_meta.utils.random import create_root_key, sample_uniform

_RELATIVE_TOLERANCE = 1e-5  # an encoder's rounding error depends on the batch


def compute_duplicate_mask(inputs: Tensor, labels: Tensor) -> Tensor:
    """Return a mask [image] that is True where an input repeats an earlier input of the same class.

    Args:
        inputs: Images, feature vectors or encoder outputs [image, ...].
        labels: The class index of each input, [image].
    """
    rows = inputs.flatten(1)
    # Feature vectors may have a large offset, so they are compared exactly.
    tolerance = 0 if inputs.shape[2:] == (1, 1) else _RELATIVE_TOLERANCE
    projection = sample_uniform(create_root_key(0, "copies", rows.device), rows.shape[1:]).to(rows) - 0.5
    # Sorted by class and then by a random projection, duplicates are adjacent.
    order = torch.cat(
        [(chunk * projection).sum(1, dtype=torch.float64) for chunk in rows.split(256)]
    ).argsort()
    order = order[labels[order].argsort(stable=True)]
    equals_previous = labels[order].diff(prepend=labels.new_full((1,), -2)) == 0
    for indices in equals_previous.nonzero()[:, 0].split(256):
        current, previous = rows[order[indices]], rows[order[indices - 1]]
        equals_previous[indices] = (current - previous).abs().amax(1) <= tolerance * current.abs().amax(1)
    group_ids = (~equals_previous).cumsum(0) - 1
    first_indices = torch.zeros_like(order).scatter_reduce(0, group_ids, order, "amin", include_self=False)
    return torch.empty_like(equals_previous).scatter(0, order, order != first_indices[group_ids])
