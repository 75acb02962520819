"""The fully connected hyperprior against a reference implementation."""

import torch
import torch.nn.functional as F
from reference.plain_e3bm import ensemble

import ppl_meta as pm
from tests.helpers import create_generator
from tests.models.hyperpriors.perturbation import LABELS, build_perturbed


def test_imprinting_ensemble_matches_reference():
    learner = build_perturbed(pm.Imprinting(hyperprior=pm.FullyConnectedHyperprior(0.1, 0.1)), (5, 1, 1))
    support, query = (3 * torch.randn(10, 5, generator=create_generator(0))).double().split([6, 4])
    directions = F.normalize(support, dim=1)

    def compute_logits(features, theta):
        return 8 * F.cosine_similarity(features[:, None], theta[0], dim=-1)

    def compute_step_inputs(theta):
        gradients = torch.autograd.grad(F.cross_entropy(compute_logits(support, theta), LABELS), theta)
        return gradients, directions.mean(0), gradients[0]

    initial_weights = F.normalize(
        torch.stack([directions[label == LABELS].mean(0) for label in range(3)]), dim=1
    )
    expected = ensemble(
        learner.hyperprior, [initial_weights], compute_step_inputs, lambda theta: compute_logits(query, theta)
    )
    torch.testing.assert_close(learner.adapt(support, LABELS).log_predict(query), expected.detach())
