"""The terms of the acquisition criterion, against direct computations."""

import torch
from torch.distributions import Normal

from ppl_meta.evaluation import acquisition
from ppl_meta.evaluation.acquisition import BrierTerms, ConjugateModel, infer_pool_labels, select_batch
from ppl_meta.structures.gaussians import Gaussians
from tests.helpers import create_generator


def create_problem(point_count=12, class_count=3, latent_size=4):
    """Return a model with unequal variances, a pool, and the model's logits [class, point]."""
    generator = create_generator(0)
    loc = torch.randn(class_count, latent_size, generator=generator).double()
    var = 0.1 + 0.7 * torch.rand(loc.shape, generator=generator).double()
    model = ConjugateModel(Gaussians(loc, var), torch.ones(1, 1), 0.7, latent_size)
    points = loc[torch.arange(point_count) % class_count] + torch.randn(
        point_count, latent_size, generator=generator
    )
    return model, points, compute_direct_logits(model.prototypes, points, model.likelihood_power)


def compute_direct_logits(prototypes, points, power):
    loc, var = (values[:, None] for values in prototypes)
    return power * Normal(loc, (1 + var).sqrt()).log_prob(points).sum(-1)


def add_observations(prototypes, points, weights):
    """Return the conjugate update of `prototypes` by `points`, with `weights` [class, point]."""
    precision = 1 / prototypes.var + weights.sum(1, keepdim=True)
    return Gaussians((prototypes.loc / prototypes.var + weights @ points) / precision, 1 / precision)


def compute_brier_scores(logits, label_probs):
    """Return each point's expected Brier score, by enumerating its label."""
    errors = (logits.softmax(0)[None] - torch.eye(len(logits))[..., None]).square().sum(1)
    return (label_probs * errors).sum(0)


def test_score_reduction_is_accurate_for_saturated_float32_logits():
    generator = create_generator(0)
    logits = torch.randn(4, 30, generator=generator) * torch.logspace(-1, 2, 30)
    label_probs = torch.randn(4, 30, generator=generator).softmax(0)
    shifts = torch.randn(4, 30, generator=generator) * torch.logspace(-1, 2, 30)
    actual = BrierTerms.from_logits(logits, label_probs).compute_reductions(torch.arange(4), shifts)
    before = compute_brier_scores(logits.double(), label_probs)
    expected = [
        (before - compute_brier_scores(logits.double() + mask[:, None] * shifts, label_probs)).sum()
        for mask in torch.eye(4)
    ]
    torch.testing.assert_close(actual.double(), torch.stack(expected), rtol=0, atol=1e-4)


def test_mean_field_step_leaves_each_point_out(monkeypatch):
    monkeypatch.setattr(acquisition, "_MEAN_FIELD_ITERATIONS", 1)
    model, points, _ = create_problem()
    # The update is exact for hard labels. These offsets make them hard, and are removed from the result.
    hard_labels = torch.eye(3).double()[:, torch.arange(12) % 3]
    logits = 40 * hard_labels
    offsets = logits - compute_direct_logits(model.prototypes, points, 0.7)
    actual = (infer_pool_labels(model, points, logits).log() - offsets).softmax(0)
    for index in range(len(points)):
        others = hard_labels * (torch.arange(12) != index)
        prototypes = add_observations(model.prototypes, points, others)
        expected = compute_direct_logits(prototypes, points, 0.7)[:, index] + (others.sum(1) + 2).log()
        torch.testing.assert_close(actual[:, index], expected.softmax(0))


def test_batch_equals_exhaustive_greedy_search():
    model, points, logits = create_problem(class_count=2)
    label_probs, prototypes = infer_pool_labels(model, points, logits), model.prototypes
    actual, expected = select_batch(model, points, logits.log_softmax(0).T, 5), []

    def condition_on_label(index, label):
        weights = torch.zeros_like(logits)
        weights[label, index] = 1
        updated = add_observations(prototypes, points, weights)
        shifts = compute_direct_logits(updated, points, 0.7) - compute_direct_logits(prototypes, points, 0.7)
        return updated, logits + shifts * (torch.arange(12) != index)

    def compute_expected_score(index):
        scores = [compute_brier_scores(condition_on_label(index, label)[1], label_probs) for label in (0, 1)]
        return label_probs[:, index] @ torch.stack(scores).sum(1)

    for _ in range(5):
        expected.append(best := min(set(range(12)) - set(expected), key=compute_expected_score))
        prototypes, logits = condition_on_label(best, label_probs[:, best].argmax())
    assert actual == expected
