"""A user's Pyro model and guide, which tests import and also load by path."""

import pyro
import pyro.distributions as dist
from pyro.distributions import constraints

import ppl_meta as pm


def model(support):
    scale = pyro.param("prior.scale", support.loc.new_ones(support.loc.shape[-1]), constraints.positive)
    with pyro.plate("tasks", support.tasks, dim=-2):
        temperature = pyro.sample("temperature", dist.LogNormal(scale.new_zeros(()), scale.new_ones(())))
        with pyro.plate("classes", support.ways, dim=-1):
            z = pyro.sample("prototypes", dist.Normal(0 * scale, scale * temperature[..., None]).to_event(1))
        pm.Sampled().observe(support, pm.Prototypes(z, None))


def guide(support):
    start = support.geometric_mean()
    with pyro.plate("tasks", support.tasks, dim=-2):
        loc = pyro.param("temperature_loc", support.loc.new_zeros(support.tasks, 1), event_dim=0)
        pyro.sample(
            "temperature",
            dist.LogNormal(loc, pyro.param("width", loc.new_full((), 0.3), constraints.positive)),
        )
        with pyro.plate("classes", support.ways, dim=-1):
            centre = pyro.param("centre", start.loc, event_dim=1)
            pyro.sample("prototypes", dist.Normal(centre, start.var.sqrt()).to_event(1))
