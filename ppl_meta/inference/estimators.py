"""Select how to average a model's density over the guide's draws, from its dependency structure."""

import math
from dataclasses import replace

import pyro.distributions as dist
import torch
from torch import Tensor

from ppl_meta.inference.example_task import ExampleTask, are_close
from ppl_meta.inference.gaussian_mixture import create_gaussian_mixture
from ppl_meta.inference.queries import has_independent_dimensions, sum_log_densities
from ppl_meta.models.sites import unwrap_distribution
from ppl_meta.models.structure import ModelStructure
from ppl_meta.structures.gaussians import Gaussians


def _find_separable_sites(task: ExampleTask) -> tuple[frozenset[str], bool]:
    """Return the guide's separable sites (see `ModelStructure`) on `task`, and whether all its sites are."""
    densities = []

    def capture_log_densities(log_densities: Tensor) -> Tensor:
        densities.append(log_densities)
        return sum_log_densities(log_densities.detach())

    other_scores, structure = task.compute_scores(reduce=capture_log_densities), task.program.structure
    if not densities:
        return frozenset(), False
    (elementwise,), separable, has_effect = densities, set(), False
    indices = torch.arange(elementwise.shape[-1], device=elementwise.device)
    halves = [part for split in (indices % 2 == 0, 2 * indices < len(indices)) for part in (split, ~split)]
    for name, perturbation in task.gradient_probe.zero_perturbations.items():
        is_aligned = has_independent_dimensions(task.guide_sites[name]["fn"]) and perturbation.shape[
            -1
        ] == len(indices)
        if (
            structure.has_any_axis(name, "shot", "image")
            or task.compute_dependency_mask(other_scores, name).any()
        ):
            continue
        if not task.compute_dependency_mask(elementwise, name).any():
            separable.add(name)
        elif is_aligned and not any(
            (task.compute_dependency_mask(elementwise[..., half], name) & ~half).any() for half in halves
        ):
            separable, has_effect = separable | {name}, True
    return frozenset(
        separable if has_effect else ()
    ), has_effect and separable == task.gradient_probe.zero_perturbations.keys()


def _is_class_gaussian(task: ExampleTask, name: str) -> bool:
    """Return whether the site `name` is a Gaussian whose slice for each class affects only that class.

    No other site of the guide of `task` may depend on it.
    """
    site, axes = task.guide_sites[name], task.program.structure.site_axes.get(name, ())
    if not (
        type(unwrap_distribution(site["fn"])) is dist.Normal
        and axes[:1] == ("class",)
        and set(axes[1:]) <= {"fixed"}
    ):
        return False
    first_class_mask = task.compute_dependency_mask(task.compute_scores()[..., 0], name)
    other_values = (other["value"] for other in task.guide_sites.values() if other is not site)
    return bool(first_class_mask.any() and not first_class_mask[:, :, 1:].any()) and not any(
        task.compute_dependency_mask(value, name).any() for value in other_values
    )


def _find_gaussian_site(task: ExampleTask, structure: ModelStructure) -> ModelStructure:
    """Return `structure` with its `gaussian_site` set, if a `GaussianMixture` gives the scores of `task`."""
    program, latents, expected = task.program, task.latents, task.compute_scores()
    shape = latents.draw_count, *task.support.loc[:, :, 0].shape
    if any(structure.has_any_axis(name, "shot", "image") for name in structure.latent_sites):
        return structure
    for name in sorted(structure.separable_sites):
        if latents.values[name].numel() != math.prod(shape) or not _is_class_gaussian(task, name):
            continue
        # The mixture is built at the guide's means and compared at its samples, so no scale depends on them.
        loc = unwrap_distribution(task.guide_sites[name]["fn"]).loc.reshape(shape)
        for is_scaled in (True, False):
            program.structure = replace(structure, gaussian_site=name, scales_image_variance=is_scaled)
            if mixture := create_gaussian_mixture(program, latents, Gaussians(loc, torch.zeros_like(loc))):
                mixture = mixture._replace(loc=latents.values[name].reshape(shape))
                if are_close(mixture.compute_log_densities(task.queries, 1), expected):
                    return program.structure
    return structure


def _do_scores_read_support(task: ExampleTask) -> bool:
    """Return whether the scores of `task` change when its queries replace the support images."""
    program, structure, expected = task.program, task.program.structure, task.compute_scores()
    program.structure = replace(structure, scores_read_support=False)
    first_query = Gaussians(*(values[:, :1] for values in task.queries))
    is_unchanged = are_close(task.compute_scores(), expected) and are_close(
        task.compute_scores(first_query), expected[:, :, :1]
    )
    program.structure = structure
    return not is_unchanged


def select_estimator(task: ExampleTask) -> ModelStructure:
    """Return the structure of the program of `task`, with its separable, Gaussian and importance sites set.

    These reduce the variance of the mean over draws, which is high in many dimensions.
    """
    program, structure = task.program, task.program.structure
    if structure.predictive_strategy == "padding" and not structure.has_local_params:
        structure = program.structure = replace(structure, scores_read_support=_do_scores_read_support(task))
    separable, all_separable = _find_separable_sites(task)
    candidates = [
        name
        for name in task.gradient_probe.zero_perturbations
        if not separable and _is_class_gaussian(task, name)
    ]
    if candidates and not structure.has_local_params:
        program.structure = replace(structure, predictive_strategy="alone")
        if task.create_one_shot_task().scores_match_likelihood():
            return replace(
                program.structure,
                importance_site=max(
                    candidates, key=lambda name: task.gradient_probe.zero_perturbations[name].numel()
                ),
            )
    program.structure = replace(structure, separable_sites=separable, is_fully_separable=all_separable)
    return program.structure if structure.has_local_params else _find_gaussian_site(task, program.structure)
