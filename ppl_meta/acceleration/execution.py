"""The interface through which a method's regions run. `TracedExecution` implements it with recordings."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")
Region = TypeVar("Region", bound=Callable[..., Any])


class Execution:
    """Runs each region eagerly.

    Args:
        convolution_dtype: The dtype of convolutions, if it differs from that of the weights.
        kernels: Whether to use the Numba and Triton kernels, which take time to load.
    """

    mode = "eager"

    def __init__(self, convolution_dtype: torch.dtype | None = None, kernels: bool = True) -> None:
        self.convolution_dtype, self.kernels = convolution_dtype, kernels
        self.fallback_reasons: list[str] = []
        """A message for each fallback to a slower path than the requested one."""
        self.runtime_scalars: dict[Hashable, set[float]] = {}
        """For a constant argument of regions, the factors in it that compiled code takes as inputs.

        Runs that differ only in those factors, such as learning rates, then share their compiled code.
        """

    def report_remaining_time(self, seconds: float) -> None:
        """Receive an estimate of the remaining run time, in `seconds`."""

    def load_compiled_stages(self) -> bool:
        """Switch to any compiled code that has become ready, and return whether there was any."""
        return False

    def close(self) -> None:
        """Stop any work in the background."""

    def __call__(self, region: Region, *, order: int = 1) -> Region:
        """Return the function to call in place of `region`, which is differentiated at most `order` times.

        A region reads tensors only from its arguments, which may be nested in tuples and dictionaries. Its
        other arguments are hashable constants.
        """
        return region
