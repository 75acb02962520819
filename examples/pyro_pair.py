"""A plain Pyro model and guide, with a sample site and parameters of their own."""

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints

import ppl_meta as pm


def model(support):
    typical = pyro.param("typical_log_spread", support.loc.new_zeros(()))
    with pyro.plate("tasks", support.tasks, dim=-2):
        spread = pyro.sample("spread", dist.LogNormal(typical, torch.ones_like(typical)))
        with pyro.plate("classes", support.ways, dim=-1):
            origin = torch.zeros_like(support.loc[:, :, 0])
            prototypes = pyro.sample("prototypes", dist.Normal(origin, spread[..., None]).to_event(1))
        with pyro.plate("images", support.ways * support.shots, dim=-1):
            centres = prototypes.repeat_interleave(support.shots, dim=-2)
            images = dist.Normal(centres, support.images.var.sqrt()).to_event(1)
            pyro.sample("embeddings", images.mask(support.mask.flatten(1)), obs=support.images.loc)


def guide(support):
    start = support.product()
    width = pyro.param("spread_width", support.loc.new_full((), 0.1), constraints.positive)
    with pyro.plate("tasks", support.tasks, dim=-2):
        log_spread = pyro.param("log_spread", support.loc.new_zeros(support.tasks, 1), event_dim=0)
        pyro.sample("spread", dist.LogNormal(log_spread, width))
        with pyro.plate("classes", support.ways, dim=-1):
            loc = pyro.param("loc", start.loc, event_dim=1)
            pyro.sample("prototypes", dist.Normal(loc, start.var.sqrt()).to_event(1))


def main(iterations=200, episodes=200):
    learner = pm.PrototypeLearner(
        program=pm.PyroPair(model, guide, pm.Generative()),
        embedding=pm.GaussianEmbedding(spread=0.25),
        inner=pm.InnerLoop(steps=3, rate=0.01),
    )
    run = pm.meta_train(learner, pm.load_dataset("glyphs"), queries=5, iterations=iterations)
    print(pm.evaluate(run.learner, run.dataset.test, episodes))


if __name__ == "__main__":
    main()
