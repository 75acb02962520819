"""The automatic guide: a Pyro messenger for the latents that have no guide, and its per-task fit.

A latent is `loc + std · (shift + exp(log_scale) · noise)`, mapped to its support, where `loc` and `std` are
its initial moments. In these coordinates the ELBO's curvature at the optimum is near 1 for any model.

`fit_autoguide` optimises the shifts and log-scales by natural-gradient SVI in the differentiable inner loop,
and returns an `AutoGuideState`. `AutoGuideMessenger` samples from that state.
"""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, Literal, NamedTuple

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.distributions.util import sum_rightmost
from pyro.poutine.messenger import Messenger
from torch import Tensor

from ppl_meta.errors import IncompatibleError
from ppl_meta.guides.automatic import compute_cluster_evidence
from ppl_meta.inference.autoguide_families import (
    ConstantDensityDistribution,
    IdentityPlusLowRankNormal,
    compute_matvec,
    create_transformed_normal,
)
from ppl_meta.inference.elbo import compute_elbo_terms
from ppl_meta.inference.inner_loop import InnerLoop
from ppl_meta.inference.messengers import ModelAndGuide, get_model_trace, vectorize_particles
from ppl_meta.inference.natural_gradient import (
    COV_FACTOR_KEY,
    LOG_SCALE_SUFFIX,
    POINT_MASS_TEMPERATURE,
    SHIFT_SUFFIX,
    compute_steps,
)
from ppl_meta.inference.sampling import AntitheticMessenger, CounterRngMessenger, StratifiedMessenger
from ppl_meta.models.moments import approximate_moments, get_support_bijection
from ppl_meta.models.program import Program, get_guide_input
from ppl_meta.models.sites import Site, get_task_dim, unwrap_distribution
from ppl_meta.models.structure import ModelStructure, get_model_structure
from ppl_meta.structures.gaussians import Gaussians, Support
from ppl_meta.utils.parameters import Weights
from ppl_meta.utils.random import create_root_key, derive_keys, sample_normal

SHARED_PREFIX = "shared"
"""The parameters of a latent that all tasks share are `pyro.param`s whose names start with this."""

_JOINT_NOISE_SITE = "joint_noise"
_SHARED_PARAM_MULTIPLIER = 10.0  # the meta-optimiser's steps are small, and a shared posterior is narrow
_MAX_FULL_RANK_SIZE = 4096  # latent elements per task; memory is quadratic in this
_INITIAL_FACTOR_SCALE = 0.1
_MAX_DYNAMIC_MMAP_THRESHOLD = 2**25  # bytes; see mallopt(3)

GuideMode = Literal["fitting", "scoring", "predicting"]


class AutoGuideState(NamedTuple):
    """The automatic guide's parameters for a batch of tasks."""

    initial_moments: dict[str, Gaussians]
    """Each latent's initial mean and variance, with the preceding latents at their initial means."""
    offsets: Weights
    """The fitted tensors [task, ...]: each latent's shift and log-scale, and any covariance factor."""


class AutoGuideMessenger(Messenger):
    """Replaces the prior of each unguided latent with the automatic guide's distribution.

    Args:
        program: The program whose latents are inferred.
        support: The support set.
        state: The guide's parameters. If None, each latent takes its initial mean, and its moments are
            collected in `initial_moments`.
        mode: "fitting" tempers a point mass. "predicting" omits the density of correlated latents.
    """

    def __init__(
        self, program: Program, support: Support, state: AutoGuideState | None, mode: GuideMode = "scoring"
    ) -> None:
        super().__init__()
        self.structure, self.family = program.structure, program.automatic.family
        self.support, self.autoguide_state, self.mode = support, state, mode
        self.conjugate_site = program.structure.conjugate_site if program.inference_version > 1 else None
        self.initial_moments: dict[str, Gaussians] = {}
        self.joint_noise: Weights = {}

    def sample_joint_noise(self) -> None:
        """Sample the noise of all correlated latents at one auxiliary site, if the guide has a factor W.

        The covariance is I + W Wᵀ. A prediction needs no density, so it samples the two terms separately, and
        can then average over the first in each dimension.
        """
        if self.autoguide_state is None or COV_FACTOR_KEY not in self.autoguide_state.offsets:
            return
        dim = self.structure.task_dim
        names = _get_correlated_latent_names(self.autoguide_state.initial_moments, self.structure)
        factor = self.autoguide_state.offsets[COV_FACTOR_KEY].unflatten(0, (-1, *[1] * (-dim - 1)))
        zeros = torch.zeros_like(factor[..., 0, :])
        with (
            pyro.plate("all_tasks", self.support.tasks, dim=dim),
            poutine.infer_config(config_fn=_get_auxiliary_infer_config),
        ):
            if self.mode == "predicting":
                noise = compute_matvec(
                    factor, pyro.sample(_JOINT_NOISE_SITE, dist.Normal(zeros, zeros + 1).to_event(1))
                )
            else:
                noise = pyro.sample(_JOINT_NOISE_SITE, IdentityPlusLowRankNormal(factor))
        shapes = [self.autoguide_state.initial_moments[name].loc.shape for name in names]
        parts = noise.split([shape[1:].numel() for shape in shapes], -1)
        self.joint_noise = {
            name: part.reshape(-1, *shape) for name, part, shape in zip(names, parts, shapes, strict=True)
        }

    def _pyro_sample(self, msg: Site) -> None:
        if msg["value"] is None and msg["name"] == self.conjugate_site and self.mode == "fitting":
            loc, var = _compute_site_evidence(msg, self.support)
            peak = -sum_rightmost((2 * math.pi * var).log(), msg["fn"].event_dim) / 2
            msg["fn"] = dist.Delta(loc, peak, msg["fn"].event_dim)
            return
        if msg["value"] is not None or not msg["infer"].get("automatic"):
            return
        prior = msg["fn"]
        try:
            bijection = get_support_bijection(prior)
        except NotImplementedError:
            raise IncompatibleError(
                f"The automatic guide cannot infer {msg['name']!r}: there is no bijection from the "
                f"real numbers to the support of {type(unwrap_distribution(prior)).__name__}. Use "
                "poutine.reparam, or, for a discrete latent, a Categorical or Bernoulli with no .to_event, "
                "which is enumerated."
            ) from None
        proposal = self._create_proposal(msg, bijection and bijection.with_cache(1))
        is_masked = isinstance(prior, dist.MaskedDistribution)
        msg["fn"] = msg["infer"]["proposal"] = proposal.mask(prior._mask) if is_masked else proposal

    def _compute_initial_moments(self, site: Site) -> Gaussians:
        """Return the prior's moments at `site`, combined with the support set's evidence for a location."""
        name, dim = site["name"], self.structure.task_dim
        if (
            self.autoguide_state
            and self.family != "conditional"
            and name in self.autoguide_state.initial_moments
        ):
            return self.autoguide_state.initial_moments[name]
        moments = approximate_moments(site["fn"], self.support.loc, 1 - dim)
        if name in self.structure.location_sites:
            shape = moments.loc.shape[min(len(site["fn"].batch_shape), 1 - dim) + dim :]
            evidence = compute_cluster_evidence(
                get_guide_input(self.support), shape.numel() // self.support.loc[:, :, 0].numel()
            )
            moments = moments.times(Gaussians(*(values.reshape(shape) for values in evidence)))
        return moments

    def _create_proposal(self, site: Site, bijection: Any) -> Any:
        """Return the guide's distribution at `site`. `bijection` maps to its support, or is None if real."""
        name, dim, event_dim = site["name"], self.structure.task_dim, site["fn"].event_dim
        moments = self._compute_initial_moments(site)
        first_draw = Gaussians(
            *(values.reshape(-1, *values.shape[dim - event_dim :])[0] for values in moments)
        )
        if name in self.structure.shared_sites:
            shift, log_scale = (
                _SHARED_PARAM_MULTIPLIER
                * pyro.param(f"{SHARED_PREFIX}/{name}{suffix}", torch.zeros_like(first_draw.loc[0]))
                for suffix in (SHIFT_SUFFIX, LOG_SCALE_SUFFIX)
            )
        elif name == self.conjugate_site:
            return create_transformed_normal(moments.loc, moments.var.sqrt(), bijection, event_dim)
        elif self.autoguide_state is None:
            self.initial_moments[name] = first_draw
            return dist.Delta(bijection(moments.loc) if bijection else moments.loc, event_dim=event_dim)
        else:
            shift, log_scale = (
                self.autoguide_state.offsets[name + suffix] for suffix in (SHIFT_SUFFIX, LOG_SCALE_SUFFIX)
            )
        initial_std = moments.var.sqrt()
        loc, scale = moments.loc + initial_std * shift, initial_std * log_scale.exp()

        if name in self.joint_noise and self.mode == "predicting":
            return create_transformed_normal(
                loc + scale * self.joint_noise[name], scale, bijection, event_dim
            )
        if name in self.joint_noise:
            unconstrained = loc + scale * self.joint_noise[name]
            value = bijection(unconstrained) if bijection else unconstrained
            log_density = -sum_rightmost(scale.log(), event_dim)
            if bijection:
                jacobian = bijection.log_abs_det_jacobian(unconstrained, value)
                log_density = log_density - sum_rightmost(jacobian, event_dim - bijection.codomain.event_dim)
            return dist.Delta(value, log_density.expand(value.shape[: value.dim() - event_dim]), event_dim)
        if self.family != "point-mass" or name in self.structure.shared_sites:
            return create_transformed_normal(loc, scale, bijection, event_dim)
        if self.mode != "fitting":
            return dist.Delta(bijection(loc) if bijection else loc, event_dim=event_dim)
        tempered = create_transformed_normal(
            loc, math.sqrt(POINT_MASS_TEMPERATURE) * scale, bijection, event_dim
        )
        return ConstantDensityDistribution(
            tempered, -POINT_MASS_TEMPERATURE * sum_rightmost(log_scale, event_dim)
        )


def _compute_site_evidence(site: Site, support: Support) -> Gaussians:
    """Return `support.product()` in the shape of one draw of `site`."""
    shape = site["fn"].shape()[get_task_dim(site) - site["fn"].event_dim :]
    return Gaussians(*(values.reshape(shape) for values in support.product()))


def _convert_to_marginal(site: Site, support: Support) -> None:
    """Add the variance of the evidence in `support` to the prior of the model's conjugate `site`, in place.

    In the fit, the guide fixes that latent at the evidence's mean, with the evidence's density there. The
    ELBO then equals that of the model in which the latent is integrated out.
    """
    prior, evidence = unwrap_distribution(site["fn"]), _compute_site_evidence(site, support)
    scale = torch.addcmul(evidence.var, prior.scale, prior.scale).sqrt()
    site["fn"] = dist.Normal(prior.loc, scale).to_event(site["fn"].event_dim)


def _get_auxiliary_infer_config(site: Site) -> dict[str, bool]:
    return {"is_auxiliary": True}


def _get_correlated_latent_names(
    initial_moments: dict[str, Gaussians], structure: ModelStructure
) -> list[str]:
    """Return the latents of `initial_moments` that are not per-image, since an image may be padding."""
    return [
        name for name in initial_moments if not structure.has_any_axis(name, "shot", "image", "unlabelled")
    ]


@contextmanager
def trace_guide(
    program: ModelAndGuide,
    data: Any,
    sampling: CounterRngMessenger,
    draws: int,
    autoguide: AutoGuideMessenger | None,
) -> Iterator[poutine.Trace]:
    """Yield a trace of the guide, which the caller runs inside the block.

    On exit, the trace also holds `draws` samples of each latent that the guide omits.

    Args:
        program: The model and guide.
        data: Their argument.
        sampling: The source of noise.
        draws: The number of particles.
        autoguide: The automatic guide, if the program needs one.
    """
    with vectorize_particles(program, data, sampling, draws, autoguide), poutine.trace() as guide:
        if autoguide:
            autoguide.sample_joint_noise()
        yield guide.trace
        if isinstance(program, Program) and get_model_structure(program).has_unguided_latents:
            with program.left_to_automatic_guide(), poutine.replay(trace=guide.trace):
                program.model(data)


def _init_autoguide_state(program: Program, support: Support, keys: Tensor) -> AutoGuideState:
    """Return the initial moments of the latents of `program` given `support`, with zero shifts."""
    autoguide, guide = AutoGuideMessenger(program, support, None), program.automatic
    with trace_guide(program, support, CounterRngMessenger(keys), 1, autoguide):
        program.guide(support)
    initial_moments = autoguide.initial_moments
    offsets = {
        name + suffix: torch.zeros_like(initial_moments[name].loc)
        for name in initial_moments
        for suffix in (SHIFT_SUFFIX, LOG_SCALE_SUFFIX)
    }
    size = sum(
        initial_moments[name].loc[0].numel()
        for name in _get_correlated_latent_names(initial_moments, program.structure)
    )
    if guide.family == "full-rank" and size > _MAX_FULL_RANK_SIZE:
        raise IncompatibleError(
            f"A task has {size:,} latent elements, but a full-rank guide supports at most "
            f"{_MAX_FULL_RANK_SIZE:,}. Use AutoLowRankMultivariateNormal."
        )
    if size and guide.family in ("low-rank", "full-rank"):
        rank = guide.rank if guide.family == "low-rank" else size
        # A zero factor is a saddle point.
        noise = sample_normal(create_root_key(0, COV_FACTOR_KEY, keys.device), (size, rank)).to(support.loc)
        offsets[COV_FACTOR_KEY] = (_INITIAL_FACTOR_SCALE / rank**0.5 * noise).expand(support.tasks, -1, -1)
    return AutoGuideState(initial_moments, offsets)


@cache
def _get_inner_loop(steps: int, order: Any) -> InnerLoop:
    return InnerLoop(steps, order=order, damping=0)


@cache
def _raise_allocator_thresholds() -> None:
    """Free one large block. glibc then reuses smaller ones, instead of faulting in new pages at each step."""
    bytes(_MAX_DYNAMIC_MMAP_THRESHOLD - 2**16)


def fit_autoguide(
    program: Program, support: Support, keys: Tensor, update: Callable[..., Any] = compute_steps
) -> tuple[AutoGuideState, list[Tensor]]:
    """Fit the automatic guide of `program` to each task of `support`, with the random `keys` [task].

    `update` computes each step, and has the signature of `compute_steps`.

    Returns:
        The fitted state, and the negative ELBO [task] before each step.
    """
    guide, state, losses = program.automatic, _init_autoguide_state(program, support, keys), []
    fit_keys, version = derive_keys(keys, "refine"), program.inference_version
    _raise_allocator_thresholds()

    def compute_loss(offsets: Weights, step: int) -> tuple[Tensor, Weights]:
        sampling = (StratifiedMessenger if version > 1 else AntitheticMessenger)(derive_keys(fit_keys, step))
        autoguide = AutoGuideMessenger(program, support, state._replace(offsets=offsets), "fitting")
        with trace_guide(program, support, sampling, guide.particles, autoguide) as guide_trace:
            program.guide(support)
        model_trace = get_model_trace(
            program, support, sampling, guide.particles, poutine.replay(trace=guide_trace)
        )
        if name := autoguide.conjugate_site:
            _convert_to_marginal(model_trace.nodes[name], support)
        terms = compute_elbo_terms(guide_trace, model_trace, keys, guide.particles, analytic=True)
        return (terms.divergence - terms.log_likelihood).mean(0), offsets

    loop = _get_inner_loop(guide.steps if program.training else guide.test_steps, guide.order)
    is_meta_training = program.training and torch.is_grad_enabled()
    for step in loop.iterate(
        compute_loss,
        state.offsets,
        {},
        is_meta_training,
        partial(update, guide, version),
        True,
    ):
        state = state._replace(offsets=step.weights)
        losses.append(step.loss)
    return state, losses


def create_autoguide_messenger(
    program: ModelAndGuide, data: Any, keys: Tensor, mode: GuideMode = "scoring"
) -> AutoGuideMessenger | None:
    """Return the automatic guide of `program` in `mode`, or None if every latent has a guide.

    Unless the program has a bound state, the guide is fitted to `data` with the random `keys` [task].
    """
    if not (isinstance(program, Program) and program.structure.autoguide_sites):
        return None
    return AutoGuideMessenger(program, data, bind_fitted_autoguide(program, data, keys).autoguide_state, mode)


def bind_fitted_autoguide(program: Program, support: Support, keys: Tensor) -> Program:
    """Return `program` bound to its automatic guide's fit to `support` under `keys`, unless it has one."""
    if program.autoguide_state or not program.structure.autoguide_sites:
        return program
    if program.structure.has_sufficient_product:
        support = reduce_to_product(support)
    return bind_autoguide_state(program, fit_autoguide(program, support, keys)[0])


def reduce_to_product(support: Support) -> Support:
    """Return `support` with one image per class, the product of that class's Gaussians."""
    loc, var = support.product().unsqueeze(2)
    return support._replace(loc=loc, var=var, mask=support.mask.any(2, keepdim=True))


def bind_autoguide_state(program: Program, state: AutoGuideState | None) -> Program:
    """Return a view of `program`, with the same weights, whose automatic guide keeps this `state`.

    It is valid only for the support set that `state` was fitted to.
    """
    if state is None:
        return program
    bound = copy.copy(program)
    bound.autoguide_state = state
    return bound


def bind_initial_autoguide(program: Program, support: Support, keys: Tensor) -> Program:
    """Return `program` bound to the unfitted state for `support` and `keys`, for inspecting its sites."""
    return bind_autoguide_state(
        program, _init_autoguide_state(program, support, keys) if program.structure.autoguide_sites else None
    )
