"""Validation of side information: a vector for each class, such as attributes or a name embedding."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ppl_meta.errors import InputError


def convert_side_information(side: Any, classes: Sequence[Hashable]) -> Tensor:
    """Validate `side` and convert it to a float64 tensor [class, n] or [task, class, n].

    `side` is a mapping from each of `classes` to its vector, or an array in the order of `classes`.
    """
    try:
        if isinstance(side, Mapping):
            if missing := [name for name in classes if name not in side]:
                raise InputError(f"There is no side information for the class {missing[0]!r}.")
            side = torch.stack([torch.as_tensor(side[name]).double() for name in classes], -2)
        vectors = torch.as_tensor(side).detach().double()
    except (TypeError, RuntimeError, IndexError):
        raise InputError(
            "Side information must be a vector of numbers for each class, all of one length."
        ) from None
    if vectors.dim() not in (2, 3) or vectors.shape[-2] != len(classes):
        raise InputError(f"Side information must have shape [{len(classes)}, n]; got {list(vectors.shape)}.")
    if not vectors.isfinite().all():
        raise InputError("The side information contains NaN or infinite values.")
    return vectors
