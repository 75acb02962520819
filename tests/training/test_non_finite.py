import pyro
import pytest
import torch
from torch import nn

from ppl_meta import (
    DivergenceError,
    EpisodeShape,
    Gaussians,
    Prior,
    meta_train,
)
from tests.helpers import (
    TINY_TRAINING_SETTINGS,
    TOY_IMAGE_SHAPE,
    create_tiny_learner,
    create_toy_dataset,
)

DATASET = create_toy_dataset()


class SingularPrior(Prior):
    def __init__(self, fault: str):
        super().__init__()
        self.fault, self.zero = fault, nn.Parameter(torch.zeros(1))

    def forward(self, support):
        loc = torch.zeros_like(support.loc[:, :1, 0])
        hyperprior = Gaussians(
            loc + (self.zero.sqrt() if self.fault == "gradient" else self.zero.log()), loc + 1
        )
        return Gaussians(pyro.sample("centre", hyperprior.distribution()), loc + 1).distribution()


@pytest.mark.parametrize(
    ("fault", "message"), [("value", "value or log-density"), ("gradient", "first gradient")]
)
def test_divergence_error_names_non_finite_site(fault, message, monkeypatch):
    learner = create_tiny_learner(prior=SingularPrior(fault))
    with torch.no_grad():
        learner.head.program.prior.zero += 1  # finite during check_trainable
    learner.build(TOY_IMAGE_SHAPE).check_trainable(EpisodeShape(3, 1, 2))
    monkeypatch.setattr(learner, "check_trainable", lambda shape: None)
    nn.init.zeros_(learner.head.program.prior.zero)
    with pytest.raises(DivergenceError, match=f"{message}.*Pyro site 'centre'"):
        meta_train(learner, DATASET, iterations=3, **TINY_TRAINING_SETTINGS)
