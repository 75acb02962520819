"""The continuous latents of a task as one unconstrained vector."""

import torch
from torch import Tensor

from ppl_meta.diagnostics.frozen_tasks import FrozenTasks, Latents


class UnconstrainedLayout:
    """Converts between continuous latents and unconstrained points of shape [draw, task, size]."""

    def __init__(self, tasks: FrozenTasks) -> None:
        sites = tasks.latent_sites
        self.bijections = {name: bijection for name in sites if (bijection := tasks.bijection(name))}
        self.masks = {name: tasks.present(name) for name in self.bijections}
        self.shapes = {
            name: torch.Size(bijection.inverse_shape(sites[name]["value"].shape)[2:])
            for name, bijection in self.bijections.items()
        }

    def unconstrain(self, latents: Latents) -> Tensor:
        """Return the points [draw, task, size] that correspond to `latents`."""
        return torch.cat(
            [bijection.inv(latents[name]).flatten(2) for name, bijection in self.bijections.items()], -1
        )

    def _split_points(self, points: Tensor) -> Latents:
        parts = points.split([shape.numel() for shape in self.shapes.values()], -1)
        return {
            name: part.unflatten(-1, shape)
            for (name, shape), part in zip(self.shapes.items(), parts, strict=True)
        }

    def _sum_sites(self, terms: Latents) -> Tensor:
        """Sum `terms` [draw, task, n, *event] over all sites to [draw, task], skipping padding."""
        totals = [
            (values[..., None].flatten(3).sum(-1) * self.masks[name]).sum(-1)
            for name, values in terms.items()
        ]
        return torch.stack(totals).sum(0)

    def sum_coordinates(self, points: Tensor) -> Tensor:
        """Sum `points` to [draw, task], skipping the coordinates of padding."""
        return self._sum_sites(self._split_points(points))

    def constrain(self, points: Tensor) -> tuple[Latents, Tensor]:
        """Return the latents at `points`, and the log-determinant [draw, task] of their Jacobian."""
        latents, log_jacobians = {}, {}
        for name, values in self._split_points(points).items():
            latents[name] = self.bijections[name](values)
            log_jacobians[name] = self.bijections[name].log_abs_det_jacobian(values, latents[name])
        return latents, self._sum_sites(log_jacobians)
