"""Linear-Gaussian tasks, whose posterior and evidence have closed forms."""

import numpy as np
import torch
from scipy import stats

import ppl_meta as pm
from ppl_meta import Gaussians, Support
from ppl_meta.inference.traces import estimate_elbo_terms, sample_guide_output
from ppl_meta.models.abpml import PrototypeProgram
from ppl_meta.utils.random import fork_seeded_rng
from tests.helpers import create_generator

LATENT_SIZE, PRIOR_SCALE = 2, 1.5
TRAINING_STEPS = 200


def sample_tasks(seed, tasks=2, ways=3, shots=3, ragged=True):
    """Sample tasks from the linear-Gaussian model. If `ragged`, classes have from 1 to `shots` images."""
    rng = create_generator(seed)
    shape = (tasks, ways, shots, LATENT_SIZE)
    prototypes = PRIOR_SCALE * torch.randn(tasks, ways, 1, LATENT_SIZE, generator=rng)
    var = 0.5 + torch.rand(shape, generator=rng)
    sizes = torch.randint(1 if ragged else shots, shots + 1, (tasks, ways, 1), generator=rng)
    loc = prototypes + var.sqrt() * torch.randn(shape, generator=rng)
    return Support(loc.double(), var.double(), torch.arange(shots) < sizes)


def create_program(guide, prior=None, likelihood=None):
    """Return a float64 program with `guide`. The default prior and likelihood match `sample_tasks`."""
    program = PrototypeProgram(
        prior or pm.StandardNormalPrior(PRIOR_SCALE), guide, likelihood or pm.Generative()
    )
    with fork_seeded_rng(0, torch.device("cpu")):
        program.build(LATENT_SIZE)
    return program.double()


def create_keys(support, seed=0):
    return torch.arange(support.tasks) + 1000 * seed


def infer_posterior(program, support):
    return sample_guide_output(program, support, create_keys(support), 1).distribution


def compute_exact_posterior(support, loc=0.0, scale=PRIOR_SCALE):
    precision = support.mask[..., None] / support.var
    var = 1 / (scale**-2 + precision.sum(2))
    return Gaussians(var * (loc / scale**2 + (precision * support.loc).sum(2)), var)


def compute_log_evidence(support, class_scale=PRIOR_SCALE, center_scale=0.0):
    """Return the log evidence [task] of `support`, whose images are jointly Gaussian in each dimension."""
    totals = []
    for loc, var, mask, labels in zip(*support.images, support.mask.flatten(1), support.labels, strict=True):
        same_class = (labels[mask, None] == labels[mask]).numpy()
        shared = center_scale**2 + class_scale**2 * same_class
        dimensions = zip(loc[mask].T.numpy(), var[mask].T.numpy(), strict=True)
        totals.append(
            sum(
                stats.multivariate_normal(cov=shared + np.diag(column_var)).logpdf(column)
                for column, column_var in dimensions
            )
        )
    return torch.tensor(totals)


def estimate_bound(objective, program, support, seed=0):
    """Return the lower bound [task] on the log evidence that `objective` estimates."""
    return -objective(program, support, create_keys(support, seed), 1.0) * support.mask.sum((1, 2))


def compute_log_ratios(program, support):
    """Return log p(prototypes, images) - log q(prototypes), [draw, task], for 5 samples of the guide."""
    terms = estimate_elbo_terms(program, support, create_keys(support), 5, analytic=False)
    return (terms.log_likelihood - terms.divergence).detach()


def assert_training_recovers_posterior(guide):
    """Train `guide` on the ELBO, and check its KL divergence to the exact posterior of new tasks."""
    program, test_tasks = create_program(guide, pm.StandardNormalPrior(3.0)), sample_tasks(10_000, tasks=20)
    evidence = compute_log_evidence(test_tasks, class_scale=3.0)
    with torch.no_grad():  # the default initialization is already close to the posterior
        getattr(guide, "start", guide).anchor_log_var.fill_(-2.2)

    def estimate_kl():  # KL(guide ‖ posterior), per task
        terms = estimate_elbo_terms(program, test_tasks, create_keys(test_tasks), 500, analytic=False)
        return float((evidence - (terms.log_likelihood - terms.divergence).detach()).mean())

    initial_kl, optimizer = estimate_kl(), torch.optim.Adam(program.parameters(), 0.03, betas=(0.9, 0.9))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, TRAINING_STEPS)
    for step in range(TRAINING_STEPS):
        optimizer.zero_grad()
        (-estimate_bound(pm.Elbo(16), program, sample_tasks(step, tasks=16), step).mean()).backward()
        optimizer.step()
        schedule.step()
    assert initial_kl > 0.5 and -0.01 < estimate_kl() < 0.03
