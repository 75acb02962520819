"""The result type of all checks."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Finding:
    """The result of one check. `finding[name]` is one of its numbers."""

    numbers: dict[str, Any] = field(default_factory=dict)
    """The numeric results, as JSON data."""
    arrays: dict[str, Tensor] = field(default_factory=dict, repr=False)
    """The tensors that the check's plot needs."""
    not_applicable: str | None = None
    """The reason why the check was skipped, or None. A skipped finding is falsy."""

    def __bool__(self) -> bool:
        return self.not_applicable is None

    def __getitem__(self, name: str) -> Any:
        return self.numbers[name]

    def summary(self) -> dict[str, Any]:
        """Return `numbers`, or a dictionary with only "not_applicable" if the check was skipped."""
        return self.numbers if self else {"not_applicable": self.not_applicable}


def create_skipped_finding(reason: str) -> Finding:
    """Return the finding of a check that was skipped for `reason`."""
    return Finding(not_applicable=reason)
