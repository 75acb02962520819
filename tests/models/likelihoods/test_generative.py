"""The closed forms of the generative likelihood."""

import pytest
import torch
from scipy import special, stats

import ppl_meta as pm
from ppl_meta import Gaussians
from ppl_meta.inference.traces import sample_guide_output
from tests.guides.linear_gaussian import (
    create_keys,
    create_program,
    sample_tasks,
)


@pytest.mark.parametrize(
    "guide", [pm.ConjugateGuide(), pm.LowRankGuide(rank=1)], ids=["diagonal", "low-rank"]
)
def test_generative_predictive_matches_monte_carlo_integration(guide):
    program, support, queries = create_program(guide), sample_tasks(0), sample_tasks(1).images
    prototypes = sample_guide_output(program, support, create_keys(support), 10_000)
    draws = prototypes.draws.detach().numpy()[:, :, None]
    densities = stats.norm(draws, queries.var.sqrt()[:, :, None]).logpdf(queries.loc[:, :, None]).sum(-1)
    torch.testing.assert_close(program.likelihood.logits(queries, prototypes), torch.tensor(densities))
    expected = torch.tensor(special.logsumexp(densities, 0)).softmax(-1)
    torch.testing.assert_close(
        program.likelihood.predictive(queries, prototypes).exp(), expected, rtol=0, atol=0.02
    )


def test_generative_shared_variance_path_matches_the_general_path():
    loc, var, class_locs, class_vars = (
        0.1 + torch.rand(2, size, 5, generator=torch.Generator().manual_seed(size)) for size in (4, 1, 3, 3)
    )
    classes, shared = Gaussians(class_locs, class_vars).distribution(), var.expand_as(loc)
    densities = (
        pm.Generative().log_density(Gaussians(loc, image_var), classes)
        for image_var in (shared, shared.contiguous())
    )
    torch.testing.assert_close(*densities)
