"""The hierarchical prior against the closed-form evidence."""

import torch

import ppl_meta as pm
from tests.guides.linear_gaussian import (
    compute_log_evidence,
    compute_log_ratios,
    create_program,
    sample_tasks,
)


def test_hierarchical_guide_is_exact():
    program, support = (
        create_program(pm.ConjugateGuide(), pm.HierarchicalPrior(scale=2, spread=0.5)),
        sample_tasks(0),
    )
    expected = compute_log_evidence(support, class_scale=0.5, center_scale=2).expand(5, -1)
    torch.testing.assert_close(compute_log_ratios(program, support), expected)
