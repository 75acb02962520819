"""A user-defined hyperprior keeps its method's settings, and its hooks work with every base learner."""

import re
import shlex

import numpy as np
import own_hyperprior
import pytest
import torch
from own_hyperprior import SizeHyperprior
from torch import nn

import ppl_meta as pm
from ppl_meta.acceleration.execution import Execution
from ppl_meta.training.methods import create_learner_from_settings, get_method_settings
from ppl_meta.training.specs import merge_settings
from ppl_meta.training.step import compute_meta_gradient
from tests.helpers import TOY_IMAGE_SHAPE, invoke_cli, sample_toy_episode

EXAMPLE_HYPERPRIOR = f"{own_hyperprior.__file__}:SizeHyperprior"
METHODS = [name for name in pm.available()["methods"] if name.startswith("e3bm")]


def get_scales(method, changes):
    hyperprior = create_learner_from_settings(
        merge_settings(get_method_settings(method, "glyphs", changes), changes)
    )[0].hyperprior
    return hyperprior.rate_scale, hyperprior.vote_scale


@pytest.mark.parametrize(
    "name", [*pm.available()["hyperpriors"], EXAMPLE_HYPERPRIOR], ids=lambda name: name[-14:]
)
def test_naming_a_hyperprior_keeps_the_scales_of_each_method(name):
    for method in METHODS:
        scale = 0.2 if method == "e3bm-imprinting" else 1e-4
        assert get_scales(method, {"hyperprior": name}) == (scale, scale)
        assert get_scales(method, {"hyperprior": {"name": name, "rate_scale": 0.5}}) == (0.5, scale)


def test_subclass_constructor_sets_omitted_arguments():
    class FixedScaleHyperprior(SizeHyperprior):
        def __init__(self, hidden: int = 4):
            super().__init__(hidden, rate_scale=0.3, vote_scale=0.4)

    hyperprior = FixedScaleHyperprior(8, vote_scale=0.1)
    assert (hyperprior.hidden, hyperprior.rate_scale, hyperprior.vote_scale) == (8, 0.3, 0.1)
    with pytest.raises(pm.InputError, match="rate_scale"):
        FixedScaleHyperprior(rate_scale=-1)


class LearnedDescriptorHyperprior(SizeHyperprior):
    def __init__(self):
        super().__init__(rate_scale=0.01, vote_scale=0.2)
        self.projection = nn.Linear(2, 5)

    def describe(self, mean, features, slots):
        return self.projection(super().describe(mean, features, slots))


@pytest.mark.parametrize("learner_class", [pm.Maml, pm.Mtl, pm.Sib, pm.Imprinting, pm.PrototypeLearner])
def test_describe_sets_the_input_size_and_its_weights_are_trained(learner_class):
    learner = learner_class(
        encoder=pm.Conv4(6), inner=pm.InnerLoop(2, 0.01), hyperprior=LearnedDescriptorHyperprior()
    )
    _, gradients = compute_meta_gradient(
        learner.build(TOY_IMAGE_SHAPE, ways=3).double(), sample_toy_episode(), Execution()
    )
    assert gradients["hyperprior.projection.weight"].abs().min() > 0


def test_descriptor_without_a_feature_dimension_raises():
    class Flat(SizeHyperprior):
        def describe(self, mean, features, slots):
            return mean.norm(dim=1)

    with pytest.raises(pm.IncompatibleError, match=r"Flat.describe must return shape \[task, n\]"):
        pm.Imprinting(hyperprior=Flat()).build(TOY_IMAGE_SHAPE)


def test_command_line_stores_the_scales_of_the_method(tmp_path):
    features = torch.randn(40 * 45, 4, generator=torch.Generator().manual_seed(0)).numpy()
    np.savez(tmp_path / "features.npz", features=features, labels=np.repeat(range(40), 45))
    options = shlex.split("--iterations 1 --tasks 2 --set validation_episodes=2 --set hyperprior.hidden=32")
    paths = "--data", tmp_path / "features.npz", "--out", tmp_path / "run"
    result = invoke_cli(
        "train", "--method", "e3bm-imprinting", "--hyperprior", EXAMPLE_HYPERPRIOR, *paths, *options
    )
    assert result.exit_code == 0, result.stderr
    hyperprior = pm.load_run(tmp_path / "run", trust_code=True).learner.hyperprior
    assert (hyperprior.hidden, hyperprior.rate_scale, hyperprior.vote_scale) == (32, 0.2, 0.2)


def test_example_classifies_its_synthetic_features(capsys):
    own_hyperprior.main(iterations=2, episodes=10)
    assert float(re.search(r"accuracy ([\d.]+)%", capsys.readouterr().out)[1]) > 80
