"""Write a prior and a guide, check them, train them and evaluate them."""

import pyro.distributions as dist
import torch
from torch import nn

import ppl_meta as pm
from ppl_meta.testing import check_part


class LaplacePrior(pm.Prior):
    """Sparse prototypes: a Laplace distribution with a learned scale for each dimension."""

    def __init__(self, scale: float = 1.0):
        super().__init__()
        self.scale = scale

    def build(self, latent):
        self.log_scale = nn.Parameter(torch.full((latent,), self.scale).log())

    def forward(self, support):
        scale = self.log_scale.exp()
        return dist.Laplace(torch.zeros_like(scale), scale).to_event(1)


class ShrinkingGuide(pm.Guide):
    """Shrinks each class mean towards zero with a learned pseudo-count."""

    def build(self, latent):
        self.log_pseudo_count = nn.Parameter(torch.zeros(latent))

    def forward(self, support, prior):
        count = support.counts + self.log_pseudo_count.exp()
        loc = support.class_sum(support.loc) / count
        return pm.Gaussians(loc, support.class_mean(support.var) / count).distribution()


def main(iterations=200, episodes=200):
    check_part(LaplacePrior(), guide=ShrinkingGuide(), likelihood=pm.Generative())

    learner = pm.PrototypeLearner(
        pm.Conv4(),
        prior=LaplacePrior(),
        guide=ShrinkingGuide(),
        likelihood=pm.Generative(),
        embedding=pm.GaussianEmbedding(spread=0.25),
        inner=pm.InnerLoop(steps=0),
        outer=pm.OuterObjective(support_elbo=0.01),
    )
    run = pm.meta_train(learner, pm.load_dataset("glyphs"), shots=2, queries=5, iterations=iterations)
    print(pm.evaluate(run.learner, run.dataset.test, episodes))


if __name__ == "__main__":
    main()
