"""A model's joint density over all continuous latents, in coordinates that are independent of its guide.

Each latent is standardized given the latents before it, so that its posterior has no funnel and is close to a
diagonal Gaussian. Points have shape [draw, task, size].
"""

import math

import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.distributions.util import sum_rightmost
from pyro.poutine.messenger import Messenger
from torch import Tensor

from ppl_meta.diagnostics.flat_sites import ConditionMessenger
from ppl_meta.diagnostics.frozen_tasks import FrozenTasks, Latents
from ppl_meta.diagnostics.unconstrained import UnconstrainedLayout
from ppl_meta.guides.automatic import compute_cluster_evidence
from ppl_meta.inference.elbo import compute_elbo_terms
from ppl_meta.inference.messengers import get_model_trace
from ppl_meta.inference.sampling import CounterRngMessenger
from ppl_meta.models.moments import approximate_moments, get_support_bijection
from ppl_meta.models.sites import Site, unwrap_distribution
from ppl_meta.structures.gaussians import Gaussians

_GUIDE_DRAW_COUNT = 8


def _compute_standard_normal_log_prob(values: Tensor) -> Tensor:
    return -(values.square() + math.log(2 * math.pi)) / 2


class _StandardizedLatentMessenger(ConditionMessenger):
    """Conditions each continuous latent on its coordinates in `points`, or on zeros if `points` is None."""

    def __init__(self, tasks: FrozenTasks, points: Tensor | None) -> None:
        super().__init__(tasks._fixed_shared_latents, tasks.structure, scored=True)
        self.latents: Latents = {}
        self.structure, self.support, self.points = tasks.structure, tasks.support, points
        self.coordinate_count, self.log_jacobian = 0, tasks.support.loc.new_zeros(())
        self._site_terms: dict[str, tuple[Tensor, Tensor]] = {}

    def _read_coordinates(self, site_shape: torch.Size) -> Tensor:
        start, self.coordinate_count = self.coordinate_count, self.coordinate_count + site_shape.numel()
        if self.points is None:
            return self.support.loc.new_zeros(1, self.support.tasks, *site_shape)
        return self.points[..., start : self.coordinate_count].reshape(*self.points.shape[:2], *site_shape)

    def _pyro_sample(self, msg: Site) -> None:
        super()._pyro_sample(msg)
        structure, name, prior = self.structure, msg["name"], msg["fn"]
        if name not in structure.latent_sites or name in structure.discrete_sites or msg["value"] is not None:
            return
        base, bijection = unwrap_distribution(prior), get_support_bijection(prior)
        shape = prior.shape()[len(prior.batch_shape) + structure.task_dim + 1 :]
        coordinates = self._read_coordinates(
            torch.Size(bijection.inverse_shape(shape) if bijection else shape)
        )
        if isinstance(base, dist.HalfCauchy) and len(prior.batch_shape) <= 1 - structure.task_dim:
            # The logarithm has exponential tails, which a Gaussian misses. The inverse CDF has Gaussian ones.
            sine, cosine = ((math.pi / 4 * (sign * 0.5**0.5 * coordinates).erfc()).sin() for sign in (-1, 1))
            value = base.scale * sine / cosine
            log_jacobian = _compute_standard_normal_log_prob(coordinates) - base.log_prob(value)
            log_jacobian = sum_rightmost(log_jacobian, prior.event_dim)
        else:
            moments = approximate_moments(prior, self.support.loc, 1 - structure.task_dim)
            if name in structure.location_sites:
                clusters = compute_cluster_evidence(
                    self.support, shape.numel() // self.support.loc[0, :, 0].numel()
                )
                moments = moments.times(Gaussians(*(values.reshape(-1, *shape) for values in clusters)))
            value = moments.loc + moments.var.sqrt() * coordinates
            log_jacobian = sum_rightmost(moments.var.log(), prior.event_dim) / 2
            if bijection:
                unconstrained, value = value, bijection(value)
                log_jacobian = log_jacobian + sum_rightmost(
                    bijection.log_abs_det_jacobian(unconstrained, value),
                    prior.event_dim - bijection.codomain.event_dim,
                )
        msg["value"], msg["is_observed"], msg["infer"]["is_prior"] = value, True, True
        self.latents[name] = value.reshape(*value.shape[:2], -1, *prior.event_shape)
        self._site_terms[name] = log_jacobian.expand(value.shape[: 1 - structure.task_dim]), coordinates

    def _pyro_post_sample(self, msg: Site) -> None:
        if msg["name"] not in self._site_terms:
            return
        log_jacobian, coordinates = self._site_terms[msg["name"]]
        for mask in (msg["mask"], getattr(msg["fn"], "_mask", None)):
            if isinstance(mask, Tensor):  # padding has no term in the model, so it gets a normalized one
                padding_term = _compute_standard_normal_log_prob(coordinates)
                log_jacobian = log_jacobian.where(mask, sum_rightmost(padding_term, msg["fn"].event_dim))
        self.log_jacobian = self.log_jacobian + log_jacobian.flatten(2).sum(-1)


class LatentSpace:
    """The standardized continuous latents of `tasks`.

    Attributes:
        initial_moments: A rough Gaussian approximation of the posterior, [task, size].
    """

    def __init__(self, tasks: FrozenTasks) -> None:
        self._layout = UnconstrainedLayout(tasks) if tasks.two_covariance_prior else None
        if self._layout:  # its sites have no moments, so it has coordinates of its own
            draws = tasks.coordinates.standardize_latents(tasks.latents(_GUIDE_DRAW_COUNT, "evidence"))
            var, loc = torch.var_mean(self._layout.unconstrain(draws), 0)
        else:
            messenger = _StandardizedLatentMessenger(tasks, None)
            self._run_model(tasks, messenger, 1)
            loc = tasks.support.loc.new_zeros(tasks.support.tasks, messenger.coordinate_count)
            var = loc + 1
        self.initial_moments = Gaussians(loc.detach(), var.detach())

    def compute_log_density(self, tasks: FrozenTasks, points: Tensor) -> Tensor:
        """Return the log joint density [draw, task] at `points`. Its integral is the evidence.

        It is differentiable in `points`, and in the weights and the support set of `tasks`, which may differ
        from those that the space was created with.
        """
        if self._layout:
            values, constraint_log_jacobian = self._layout.constrain(points)
            latents, log_jacobian = tasks.coordinates.restore_latents(values)
            return constraint_log_jacobian + log_jacobian + tasks.log_joint(latents)
        messenger = _StandardizedLatentMessenger(tasks, points)
        return self._run_model(tasks, messenger, len(points)) + messenger.log_jacobian

    def constrain(self, tasks: FrozenTasks, points: Tensor) -> Latents:
        """Return the latents [draw, task, n, *event] of `tasks` at `points`."""
        if self._layout:
            return tasks.coordinates.restore_latents(self._layout.constrain(points)[0])[0]
        messenger = _StandardizedLatentMessenger(tasks, points)
        self._run_model(tasks, messenger, len(points))
        return messenger.latents

    @staticmethod
    def _run_model(tasks: FrozenTasks, messenger: Messenger, draws: int) -> Tensor:
        head, keys = tasks.learner.head, tasks.keys
        with head.enter_program_context(tasks.weights, False):
            trace = get_model_trace(head.program, tasks.support, CounterRngMessenger(keys), draws, messenger)
            terms = compute_elbo_terms(poutine.Trace(), trace, keys, draws, False)
        return terms.log_likelihood - terms.divergence
