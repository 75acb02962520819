"""A subsampled plate is refused by name, wherever it is."""

import pyro
import pyro.distributions as dist
import pytest
import torch

import ppl_meta as pm
from tests.helpers import build_vector_learner, create_generator

PLATE_NAMES = ("tasks", "classes", "shots")


def make_model(plate_name=None, get_arguments=None, by_index=False):
    def model(support):
        tasks, classes, shots = (
            pyro.plate(name, size, dim=dim, **(get_arguments(size) if name == plate_name else {}))
            for name, size, dim in zip(PLATE_NAMES, support.mask.shape, (-3, -2, -1), strict=True)
        )
        with tasks as task_indices, classes as class_indices:
            prior = dist.Normal(support.loc.new_zeros(2), 1.0).to_event(1)
            prototypes = pyro.sample("prototypes", prior)
            with shots as shot_indices:
                if by_index:
                    images = support.loc[task_indices][:, class_indices][:, :, shot_indices]
                else:
                    images = pyro.subsample(support.loc, event_dim=1)
                pyro.sample("embeddings", dist.Normal(prototypes, 1.0).to_event(1), obs=images)

    return model


def predict_support(learner, shots):
    images = torch.randn(2 * shots, 2, generator=create_generator(0)).double()
    return learner.adapt(images, [0, 1] * shots).predict(images)


@pytest.mark.parametrize("by_index", [False, True])
@pytest.mark.parametrize("plate_name", PLATE_NAMES)
@pytest.mark.parametrize(
    "get_arguments",
    [
        lambda size: {"subsample_size": 1},
        lambda size: {"subsample_size": 100},
        lambda size: {"subsample": torch.arange(size).flip(0)},
    ],
    ids=["smaller", "larger", "permutation"],
)
def test_subsampled_model_plate_is_refused(get_arguments, plate_name, by_index):
    with pytest.raises(pm.IncompatibleError, match=f"'{plate_name}'.*subsample_size.*shots.$"):
        build_vector_learner(2, program=pm.PyroPair(make_model(plate_name, get_arguments, by_index)))


def test_subsampled_guide_plate_is_refused():
    def guide(support):
        with pyro.plate("tasks", support.tasks, dim=-3), pyro.plate("classes", support.ways, 1, dim=-2):
            pyro.sample("prototypes", dist.Normal(support.loc.new_zeros(2), 1.0).to_event(1))

    with pytest.raises(pm.IncompatibleError, match="subsample_size=1"):
        build_vector_learner(2, program=pm.PyroPair(make_model(), guide))


def test_subsampled_plate_in_a_prior_or_likelihood_is_refused():
    class Prior(pm.StandardNormalPrior):
        def forward(self, support):
            with pyro.plate("classes", support.ways, subsample_size=1, dim=-1):
                pyro.sample("offset", super().forward(support))
            return super().forward(support)

    class Likelihood(pm.ImageModel):
        def observe(self, support, prototypes):
            with pyro.plate("images", support.ways * support.shots, subsample_size=1, dim=-1):
                centers = pyro.subsample(pm.for_each_shot(prototypes.draws, support), 1)
                images = pyro.subsample(support.images.loc, 1)
                pyro.sample("embeddings", dist.Normal(centers, 1.0).to_event(1), obs=images)

    for parts in ({"prior": Prior(), "guide": pm.AutomaticGuide()}, {"likelihood": Likelihood()}):
        with pytest.raises(pm.IncompatibleError, match="subsample_size=1"):
            build_vector_learner(2, **parts)


def test_subsample_size_is_checked_for_each_support_set():
    capped = make_model("shots", lambda size: {"subsample_size": min(size, 20)})
    learner, reference = (
        build_vector_learner(2, program=pm.PyroPair(model)) for model in (capped, make_model())
    )
    torch.testing.assert_close(predict_support(learner, 3), predict_support(reference, 3))
    with pytest.raises(pm.IncompatibleError, match="subsample_size=20"):
        predict_support(learner, 21)
