"""The horseshoe model of examples/horseshoe.py, fitted by the SVI of stock Pyro and of NumPyro.

Both use the automatic guide's family and initial values: log-normal scales, and the exact conditional
posterior of the prototypes. Images are [task, class, shot, latent], with unit variance.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch

import ppl_meta as pm

PARTICLE_COUNT, ELBO_PARTICLE_COUNT = 8, 256
_INITIAL_LOG_STD = math.log(0.5) / 2
_INITIAL_RATE, _RATE_DECAY = 0.2, 0.98


def _compute_conditional_moments(prior_std: Any, images: Any) -> tuple[Any, Any]:
    """Return the posterior mean and std of the prototypes, given `images` [..., shot, latent]."""
    var = 1 / (prior_std**-2 + images.shape[-2])
    return var * images.sum(-2)[..., None, :], var**0.5


def _sample_pyro_guide(support: pm.Support) -> None:
    def create_log_normal(name: str, *shape: int) -> dist.LogNormal:
        loc, log_std = pyro.param(name, lambda: torch.zeros(2, *shape))
        return dist.LogNormal(loc, (log_std + _INITIAL_LOG_STD).exp())

    with pyro.plate("tasks", 1, dim=-3):
        tau = pyro.sample("tau", create_log_normal("q_tau"))
        with pyro.plate("classes", support.ways, dim=-2):
            lam = pyro.sample(
                "lam", create_log_normal("q_lam", support.ways, 1, support.loc.shape[-1]).to_event(1)
            )
            moments = _compute_conditional_moments(tau[..., None] * lam, support.loc)
            pyro.sample("prototypes", dist.Normal(*moments).to_event(1))


@pyro.validation_enabled(False)
def fit_with_pyro(model: Callable, images: np.ndarray, step_count: int, returns_elbo: bool) -> np.ndarray:
    """Take `step_count` SVI steps on each task of `images` in turn. Return the ELBOs if `returns_elbo`."""
    elbos = []
    for task in torch.from_numpy(images).split(1):
        support = pm.Support(task, torch.ones_like(task), torch.ones(task.shape[:3], dtype=torch.bool))
        loss, final_loss = (
            pyro.infer.Trace_ELBO(count, max_plate_nesting=3, vectorize_particles=True)
            for count in (PARTICLE_COUNT, ELBO_PARTICLE_COUNT)
        )
        with pyro.get_param_store().scope():
            optimizer = pyro.optim.ClippedAdam(
                {"lr": _INITIAL_RATE, "lrd": _RATE_DECAY, "clip_norm": math.inf}
            )
            svi = pyro.infer.SVI(model, _sample_pyro_guide, optimizer, loss)
            for _ in range(step_count):
                svi.step(support)
            if returns_elbo:
                elbos.append(-final_loss.loss(model, _sample_pyro_guide, support))
    return np.array(elbos)


def fit_with_numpyro(images: np.ndarray, step_count: int, returns_elbo: bool) -> np.ndarray:
    """Compile and take `step_count` SVI steps on all of `images`. Return the ELBOs if `returns_elbo`."""
    import jax
    import jax.numpy as jnp
    import numpyro
    import numpyro.distributions as jax_dist
    from numpyro.infer import SVI, Trace_ELBO

    _, ways, shots, latent = images.shape

    def model(task: Any) -> None:
        tau = numpyro.sample("tau", jax_dist.HalfCauchy(1.0))
        with numpyro.plate("classes", ways, dim=-2):
            lam = numpyro.sample("lam", jax_dist.HalfCauchy(jnp.ones(latent)).to_event(1))
            prototypes = numpyro.sample("prototypes", jax_dist.Normal(0.0, tau * lam).to_event(1))
            with numpyro.plate("shots", shots, dim=-1):
                numpyro.sample("embeddings", jax_dist.Normal(prototypes, 1.0).to_event(1), obs=task)

    def create_log_normal(name: str, *shape: int) -> Any:
        loc, log_std = numpyro.param(name, jnp.zeros((2, *shape)))
        return jax_dist.LogNormal(loc, jnp.exp(log_std + _INITIAL_LOG_STD))

    def guide(task: Any) -> None:
        tau, lam_dist = (
            numpyro.sample("tau", create_log_normal("q_tau")),
            create_log_normal("q_lam", ways, 1, latent),
        )
        with numpyro.plate("classes", ways, dim=-2):
            moments = _compute_conditional_moments(tau * numpyro.sample("lam", lam_dist.to_event(1)), task)
            numpyro.sample("prototypes", jax_dist.Normal(*moments).to_event(1))

    optimizer = numpyro.optim.Adam(lambda step: _INITIAL_RATE * _RATE_DECAY ** (step + 1))
    svi = SVI(model, guide, optimizer, Trace_ELBO(PARTICLE_COUNT))

    def fit_task(key: Any, task: Any) -> Any:
        state, _ = jax.lax.scan(
            lambda state, _: svi.update(state, task), svi.init(key, task), length=step_count
        )
        params = svi.get_params(state)
        return (
            -Trace_ELBO(ELBO_PARTICLE_COUNT).loss(key, params, model, guide, task)
            if returns_elbo
            else params["q_tau"]
        )

    return np.asarray(jax.jit(jax.vmap(fit_task))(jax.random.split(jax.random.key(0), len(images)), images))
