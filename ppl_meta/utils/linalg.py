"""Linear algebra that does not synchronize with the host."""

from typing import Any

import torch
from torch import Tensor


def compute_cholesky_or_nan(*args: Any, **kwargs: Any) -> Tensor:
    """Return `torch.linalg.cholesky(*args, **kwargs)`, with NaN for a matrix that is not positive definite.

    Raising an error instead would require a device synchronization.
    """
    factor, info = torch.linalg.cholesky_ex(*args, **kwargs)
    return factor.masked_fill(info[..., None, None] != 0, torch.nan)
