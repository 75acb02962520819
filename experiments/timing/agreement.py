"""Check that a baseline computes the same result as ppl-meta before it is timed."""

from contextlib import AbstractContextManager

import click
import torch


def compute_relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual - expected).norm() / expected.norm())


def require_agreement(name: str, actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    """Report the relative error of `actual` from the baseline `name`, and fail if it exceeds `tolerance`."""
    error = compute_relative_error(actual, expected)
    click.echo(f"  {name} differs by {error:.1e} of the norm; the tolerance is {tolerance:.1e}", err=True)
    if not error <= tolerance:
        raise click.ClickException(f"{name} disagrees with ppl-meta.")


def disable_tf32() -> AbstractContextManager:
    """Return a context in which neither cuDNN nor ppl-meta's kernels round float32 to TF32."""
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
