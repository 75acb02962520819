"""Objectives and the differentiable SVI loop."""

from ppl_meta.inference.inner_loop import GradientTransform, InnerLoop, InnerStep
from ppl_meta.inference.objectives import AbpmlObjective, Elbo, ImportanceWeighted, Objective
from ppl_meta.inference.outer_objective import OuterObjective

__all__ = [
    "AbpmlObjective",
    "Elbo",
    "GradientTransform",
    "ImportanceWeighted",
    "InnerLoop",
    "InnerStep",
    "Objective",
    "OuterObjective",
]
