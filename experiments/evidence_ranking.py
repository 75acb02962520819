"""Check a sweep's ranking against known answers. Usage: python experiments/evidence_ranking.py CHECK...

closed-form   The Gaussian prior's fitted evidence, against its maximum from the analysis of variance.
recovery      The ranking of four priors, on data drawn from each of them.
horseshoe     The horseshoe's annealed evidence, against quadrature.
"""

import click
import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy import special, stats
from torch import nn

import ppl_meta as pm
from ppl_meta.diagnostics import EvidenceEstimate, FrozenTasks, estimate_log_evidence

SHOTS = 5
# The evidence does not depend on the training by query loss, so that is cut to a minimum.
SETTINGS = {"embedding": "identity", "iterations": 1, "validation_episodes": 2}


class FactorPrior(pm.GaussianPrior):
    """prototype ~ N(loc + factors @ loadings, scale²). With zero loadings it is the Gaussian prior."""

    def __init__(self, rank: int = 2):
        super().__init__()
        self.rank = rank

    def build(self, latent):
        super().build(latent)
        self.loadings = nn.Parameter(0.05 * torch.randn(self.rank, latent))

    def forward(self, support):
        with pyro.plate("classes", support.ways, dim=-1):
            factors = pyro.sample("factors", dist.Normal(self.loc.new_zeros(self.rank), 1.0).to_event(1))
        return dist.Normal(self.loc + factors @ self.loadings, self.log_scale.exp()).to_event(1)


PRIORS = {
    "gaussian": "gaussian",
    "student-t": pm.StudentTPrior(df=3),
    "factor": FactorPrior(),
    "mixture": "mixture",
}


def sample_dataset(prior: str, class_count: int = 500, feature_count: int = 16, units=1.0) -> pm.Dataset:
    """Sample `SHOTS` vectors for each class from a key of `PRIORS`, and multiply the features by `units`."""
    rng, shape = np.random.default_rng(0), (class_count, feature_count)
    prototypes = rng.standard_t(3, shape) if prior == "student-t" else rng.normal(size=shape)
    if prior == "factor":
        prototypes += rng.normal(size=(class_count, 2)) @ rng.normal(size=(2, feature_count))
    if prior == "mixture":
        prototypes *= rng.lognormal(0, 0.7, (4, feature_count))[rng.integers(4, size=class_count)]
    between_std, within_std = rng.lognormal([[0], [-1]], 0.4, (2, feature_count))
    noise = rng.normal(0, within_std, (class_count, SHOTS, feature_count))
    vectors = units * (1 + between_std * prototypes[:, None] + noise)
    return pm.dataset_from_features(vectors.reshape(-1, feature_count), np.arange(class_count).repeat(SHOTS))


def compute_gaussian_maximum(split) -> float:
    """Return the Gaussian model's maximum log evidence per image of `split`, whose classes have `SHOTS`."""
    vectors = split.images(slice(None)).double().numpy().reshape(len(split.classes), SHOTS, -1)
    within, between = vectors.var(1, ddof=1).mean(0), SHOTS * vectors.mean(1).var(0)
    pooled = vectors.var((0, 1))  # the maximum if the prior's variance would otherwise be negative
    within, between = (np.where(between > within, values, pooled) for values in (within, between))
    return -(((SHOTS - 1) * np.log(within) + np.log(between)) / SHOTS + np.log(2 * np.pi) + 1).sum() / 2


def integrate_horseshoe(vectors: np.ndarray, variance: float) -> np.ndarray:
    """Return the horseshoe's log evidence [task] of `vectors` [task, class, shot, feature], by quadrature."""
    shots, means = vectors.shape[2], vectors.mean(2)
    log_global, log_product = np.arange(-6, 3, 0.02), np.arange(-16, 14, 0.25)  # of τ, and of τ · λ
    local_weights = 0.25 * stats.hypsecant.pdf(log_product[:, None] - log_global)
    densities = stats.norm.pdf(means[..., None], 0, np.sqrt(np.exp(2 * log_product) + variance / shots))
    log_joint = np.log(densities @ local_weights).sum((1, 2)) + stats.hypsecant.logpdf(log_global)
    log_within = stats.norm.logpdf(vectors, means[:, :, None], variance**0.5).sum(2)
    log_within += np.log(2 * np.pi * variance / shots) / 2
    return special.logsumexp(log_joint, -1) + np.log(0.02) + log_within.sum((1, 2))


def anneal_horseshoe(vectors: np.ndarray, variance: float) -> EvidenceEstimate:
    """Return the library's estimate of `integrate_horseshoe(vectors, variance)`."""
    task_count, ways, shots, feature_count = vectors.shape
    learner = pm.PrototypeLearner(
        prior=pm.HorseshoePrior(),
        guide=pm.AutomaticGuide(),
        embedding=pm.IdentityEmbedding(variance),
    ).build((feature_count, 1, 1))
    images = torch.from_numpy(vectors).float().reshape(task_count, -1, feature_count, 1, 1)
    labels = torch.arange(ways).repeat_interleave(shots).expand(task_count, -1)
    return estimate_log_evidence(FrozenTasks.of(learner.adapt(images, labels)))


def check_closed_form() -> None:
    for name, units in {"equal": 1.0, "0.001 to 1000": np.logspace(-3, 3, 16)}.items():
        dataset = sample_dataset("gaussian", units=units)
        row = pm.sweep(None, {"prior": ["gaussian"]}, dataset=dataset, settings=SETTINGS, episodes=2).best
        print(
            f"Units {name}: {row['training_elbo']:.4f}, maximum {compute_gaussian_maximum(dataset.train):.4f}"
        )


def check_recovery() -> None:
    for name in PRIORS:
        result = pm.sweep(
            None, {"prior": PRIORS}, dataset=sample_dataset(name), settings=SETTINGS, episodes=2
        )
        cells = (
            "{label} {log_evidence_difference:.3f} ± {log_evidence_difference_ci95:.3f}".format(**row)
            for row in result.rows
        )
        print(f"Data from {name}:", "; ".join(cells), flush=True)


def check_horseshoe() -> None:
    rng = np.random.default_rng(0)
    for task_count, ways, shots, feature_count in (24, 3, 2, 30), (12, 5, 5, 96), (12, 5, 5, 512):
        for name in ("dense", "sparse"):
            prototypes = rng.normal(size=(task_count, ways, 1, feature_count))
            if name == "sparse":
                prototypes = (0.3 * prototypes * rng.standard_cauchy(prototypes.shape)).clip(-60, 60)
            vectors = prototypes + rng.normal(0, 0.5**0.5, (task_count, ways, shots, feature_count))
            estimate = anneal_horseshoe(vectors, 0.5)
            error = float(estimate.log_evidence.mean()) - integrate_horseshoe(vectors, 0.5).mean()
            print(
                f"{ways * feature_count} scales, {name}: {error:+.2f} nats per task, "
                f"stated error {estimate.mean_error:.2f}",
                flush=True,
            )


CHECKS = {"closed-form": check_closed_form, "recovery": check_recovery, "horseshoe": check_horseshoe}


@click.command(help=__doc__)
@click.argument("checks", nargs=-1, type=click.Choice(list(CHECKS)))
def main(checks: tuple[str, ...]) -> None:
    for name in checks or CHECKS:
        CHECKS[name]()


if __name__ == "__main__":
    main()
