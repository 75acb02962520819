"""A batch of adapted tasks with fixed embeddings: the input of every posterior check.

`core` holds the data and runs the Pyro program. Each of `sites`, `model_properties`, `densities` and
`predictive` extends the class before it with one group of methods.
"""

from dataclasses import dataclass

from ppl_meta.diagnostics.frozen_tasks.core import CPU, has_prototypes
from ppl_meta.diagnostics.frozen_tasks.model_properties import (
    DATA_DEPENDENT_PRIOR_REASON,
)
from ppl_meta.diagnostics.frozen_tasks.predictive import PredictiveMixin
from ppl_meta.diagnostics.frozen_tasks.sites import Latents

__all__ = [
    "CPU",
    "DATA_DEPENDENT_PRIOR_REASON",
    "FrozenTasks",
    "Latents",
    "has_prototypes",
]


@dataclass(frozen=True, eq=False)
class FrozenTasks(PredictiveMixin):
    """A batch of adapted tasks whose embeddings are fixed, in float64 on the CPU.

    Create one with `FrozenTasks.of(posterior)` or `FrozenTasks.sample(...)`. Latents are dictionaries from a
    site's name to values of shape [draw, task, n, *event], where n is 1 or the size of the site's plate. A
    `purpose` argument names a random stream: draws from different streams are independent.
    """
