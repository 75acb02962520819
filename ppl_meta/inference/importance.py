"""Importance sampling for a model whose density does not factorise over the embedding's dimensions.

In many dimensions almost no draw of a prototype has a high likelihood for a query. So each query gets its own
proposal, shifted and narrowed by the gradient and curvature that a few pilot draws estimate.
"""

import torch
from torch import Tensor

from ppl_meta.inference.queries import LatentSamples, compute_slot_scores, create_single_query_tasks
from ppl_meta.models.program import Program
from ppl_meta.structures.gaussians import Gaussians

PILOT_DRAW_COUNT = 8
NOISE_KEY, SCALE_KEY = "<noise>", "<scale>"
"""The keys in `LatentSamples.values` of the importance site's standardised noise and scale."""


def compute_importance_log_weights(program: Program, latents: LatentSamples, queries: Gaussians) -> Tensor:
    """Return log-weights [draw, task, query, class] for `queries`, given the guide's `latents`.

    The mean weight over draws estimates the predictive density of `program` for each query and class.
    """
    name, create_graph = str(program.structure.importance_site), torch.is_grad_enabled()
    pilot_values = {site: value[:PILOT_DRAW_COUNT] for site, value in latents.values.items()}
    pilot_noise = pilot_values.pop(NOISE_KEY)
    query_latents = create_single_query_tasks(latents._replace(values=pilot_values), queries)
    pilot = dict(query_latents.values)
    with torch.enable_grad():
        perturbation = torch.zeros_like(pilot[name], requires_grad=True)
        pilot[name] = torch.addcmul(pilot[name], pilot[SCALE_KEY], perturbation)
        scores = compute_slot_scores(
            program, query_latents._replace(values=pilot, draw_count=PILOT_DRAW_COUNT)
        )
        (gradients,) = torch.autograd.grad(scores.sum(), perturbation, create_graph=create_graph)

    gradients = gradients.unflatten(1, queries.loc.shape[:2])
    noise_mean = pilot_noise.mean(0)[:, None]
    centered_noise = pilot_noise[:, :, None] - noise_mean
    curvature = (gradients * (-centered_noise / centered_noise.square().sum(0))).sum(0).clamp(min=0)
    shift, scale = (gradients.mean(0) + curvature * noise_mean) / (1 + curvature), (1 + curvature).rsqrt()

    # Each query's noise is `shift + scale * noise`. Only the samples have both a draw and a query dimension.
    values = dict(latents.values)
    noise, std, samples = values.pop(NOISE_KEY), values.pop(SCALE_KEY), values.pop(name)
    samples = torch.addcmul(samples[:, :, None], std[:, :, None], shift)
    samples = torch.addcmul(samples, (std * noise)[:, :, None], scale - 1)
    noise, shift, scale = noise.flatten(3), shift.flatten(3), scale.flatten(3)
    log_weights = torch.einsum(
        "stcd,tqcd->stqc",
        torch.cat([noise.square(), noise], -1),
        torch.cat([(1 - scale.square()) / 2, -shift * scale], -1),
    ) + (scale.log() - shift.square() / 2).sum(-1)
    query_latents = create_single_query_tasks(latents._replace(values=values), queries)
    query_latents = query_latents._replace(values={**query_latents.values, name: samples.flatten(1, 2)})
    scores = compute_slot_scores(program, query_latents)[..., 0]
    return scores.unflatten(1, queries.loc.shape[:2]) + log_weights
