"""A whole model as one Pyro function. It has no guide, and no separate rule for classifying queries."""

import pyro
import pyro.distributions as dist
import torch

import ppl_meta as pm


def horseshoe(support):
    ones = torch.ones(support.loc.shape[-1])
    with pyro.plate("tasks", support.tasks, dim=-3):
        tau = pyro.sample("tau", dist.HalfCauchy(1.0))
        with pyro.plate("classes", support.ways, dim=-2):
            lam = pyro.sample("lam", dist.HalfCauchy(ones).to_event(1))
            z = pyro.sample("prototypes", dist.Normal(0.0, tau[..., None] * lam).to_event(1))
            with pyro.plate("shots", support.shots, dim=-1):
                pyro.sample("embeddings", dist.Normal(z, support.var.sqrt()).to_event(1), obs=support.loc)


def main(iterations=200, episodes=200):
    learner = pm.PrototypeLearner(program=pm.PyroPair(horseshoe))
    run = pm.meta_train(learner, pm.load_dataset("glyphs"), queries=5, iterations=iterations)
    print(pm.evaluate(run.learner, run.dataset.test, episodes))


if __name__ == "__main__":
    main()
