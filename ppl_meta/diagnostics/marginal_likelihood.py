"""The model evidence: the density of a task's embeddings, with every latent integrated out."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ppl_meta.diagnostics.annealing import compute_ais_log_weights
from ppl_meta.diagnostics.frozen_tasks import DATA_DEPENDENT_PRIOR_REASON, FrozenTasks
from ppl_meta.diagnostics.latent_space import LatentSpace
from ppl_meta.learners.base.head import STANDARDIZATION_PREFIX
from ppl_meta.utils.parameters import select_by_prefix

DISCRIMINATIVE_REASON = "Its likelihood is of the labels alone, so it gives the embeddings no density."
_EXACT_GUIDE_TOLERANCE = 1e-5  # a guide whose log-ratios have a smaller standard deviation counts as exact
_GUIDE_DRAW_COUNT = 8
_MAX_VALUES_PER_CHUNK = 2**18  # of all chains, to stay within the CPU cache
_MAX_CHAIN_COUNT, _TARGET_VALUE_COUNT = 8, 2**15  # with more values, two chains give a small error per image


class EvidenceEstimate(NamedTuple):
    """Estimates in nats. Each field has shape [task]."""

    log_evidence: Tensor
    """The midpoint of a stochastic lower and upper bound."""
    standard_error: Tensor
    """The Monte Carlo standard error."""
    max_bias: Tensor
    """Half the distance between the mean log-weights of the bounds. Use its mean over tasks."""

    @property
    def mean_error(self) -> float:
        """The error of the mean over tasks: the root sum of squares of its standard error and `max_bias`."""
        return math.hypot(
            float(self.standard_error.norm()) / len(self.standard_error), float(self.max_bias.mean())
        )


def get_evidence_skip_reason(tasks: FrozenTasks) -> str | None:
    """Return the reason why the model of `tasks` has no evidence for the embeddings, or None if it has."""
    site, embeddings = tasks.observed_site, tasks.support.loc
    if tasks.observes_labels:
        return DISCRIMINATIVE_REASON
    is_embedding_factor = site["name"] == "embeddings" and not site["value"].numel()
    if not (is_embedding_factor or torch.equal(site["value"].flatten(), embeddings.flatten())):
        return f"It observes {site['name']!r}, and not the embeddings themselves."
    if tasks.structure.shared_sites:
        return "Its tasks share a latent, so no task has an evidence of its own."
    if tasks.structure.has_local_params:
        return "Its model fits a parameter to each task, so it uses the data twice."
    if name := next((name for name in tasks.latent_sites if not tasks.bijection(name)), None):
        return f"There is no bijection from the real numbers to the support of {name!r}."
    return DATA_DEPENDENT_PRIOR_REASON if tasks.prior_reads_support else None


def has_exact_guide(tasks: FrozenTasks) -> bool:
    """Return whether the guide of `tasks` is the posterior without a fit, so its ELBO is the evidence."""
    if tasks.structure.autoguide_sites or tasks.learner.head.local_param_names:
        return False
    first_task = tasks.only(torch.arange(1))
    is_constant = first_task.log_ratios(3, "evidence").std() < _EXACT_GUIDE_TOLERANCE
    return bool(is_constant) and not first_task.is_point_mass


def compute_log_jacobian(tasks: FrozenTasks) -> Tensor:
    """Return the log-determinant [task] of the standardization, for densities in the units before it."""
    between_variance = select_by_prefix(STANDARDIZATION_PREFIX, tasks.weights).get("between", torch.ones(()))
    return -tasks.support.counts.sum((1, 2)) * tasks.support.loc.shape[-1] * between_variance.log() / 2


def estimate_elbo(tasks: FrozenTasks) -> Tensor:
    """Return the guide's ELBO [task], in the units of `estimate_log_evidence`. A point mass has −∞."""
    elbo = tasks.log_ratios(_GUIDE_DRAW_COUNT, "evidence").mean(0) + compute_log_jacobian(tasks)
    return elbo - (math.inf if tasks.is_point_mass else 0)


def _estimate_by_annealing(tasks: FrozenTasks, chain_count: int) -> EvidenceEstimate:
    space = LatentSpace(tasks)
    log_density = partial(space.compute_log_density, tasks)
    forward, reverse = compute_ais_log_weights(
        log_density, space.initial_moments, chain_count, int(tasks.keys[0])
    )
    log_weights = torch.stack([forward, reverse])
    lower, negative_upper = log_weights.logsumexp(1) - math.log(chain_count)
    is_left_out = torch.eye(chain_count, dtype=torch.bool)[..., None]
    leave_one_out = log_weights[:, None].masked_fill(is_left_out, -math.inf).logsumexp(2)
    jackknife_error = (
        math.sqrt(chain_count - 1) * (leave_one_out[0] - leave_one_out[1]).std(0, correction=0) / 2
    )
    return EvidenceEstimate((lower - negative_upper) / 2, jackknife_error, -log_weights.mean((0, 1)))


@torch.no_grad()
def estimate_log_evidence(tasks: FrozenTasks) -> EvidenceEstimate:
    """Estimate the log-evidence of the support embeddings of `tasks`, in their units before standardization.

    The estimate is exact if the guide is. Otherwise it comes from annealed importance sampling, and does not
    depend on the guide. Call `get_evidence_skip_reason` first.
    """
    if has_exact_guide(tasks):
        log_evidence = tasks.log_ratios(1, "evidence")[0]
        estimate = EvidenceEstimate(
            log_evidence, torch.zeros_like(log_evidence), torch.zeros_like(log_evidence)
        )
    else:
        value_count = tasks.support.loc.numel()
        chain_count = 2 * max(1, min(_MAX_CHAIN_COUNT, _TARGET_VALUE_COUNT // value_count) // 2)
        chunk_count = math.ceil(value_count * chain_count / _MAX_VALUES_PER_CHUNK)
        parts = [
            _estimate_by_annealing(tasks.only(indices), chain_count)
            for indices in torch.arange(tasks.support.tasks).chunk(chunk_count)
        ]
        estimate = EvidenceEstimate(*map(torch.cat, zip(*parts, strict=True)))
    return estimate._replace(log_evidence=estimate.log_evidence + compute_log_jacobian(tasks))
