"""`suggest_labels`, through the public API."""

import pytest
import torch

import ppl_meta as pm
from ppl_meta.evaluation import suggestions
from tests.helpers import create_generator, create_tiny_learner, create_toy_split
from tests.stored_formats import load_posterior, read_format_2_tasks, unpack_archive


def sample_clusters(labels, seed=0, separation=0.6, feature_count=40):
    """Return a noisy vector for each label. Equal seeds give equal class means."""
    generator = create_generator(seed)
    means = separation * torch.randn(5, feature_count, generator=generator)
    return means[labels] + torch.randn(len(labels), feature_count, generator=generator)


def adapt_to_first_rows(vectors, labels, row_count=5):
    return pm.EmpiricalBayes(pm.Features()).adapt(vectors[:row_count], labels[:row_count])


@pytest.fixture(scope="module")
def task():
    """A one-shot posterior of 5 classes, and vectors whose first 5 rows are its support set."""
    labels = torch.arange(65) % 5
    vectors = sample_clusters(labels)
    return adapt_to_first_rows(vectors, labels), vectors


def test_suggestions_beat_a_balanced_random_choice():
    labels, gains = torch.arange(1205) % 5, []
    for seed in range(6):
        vectors = sample_clusters(labels, seed)
        posterior, pool = adapt_to_first_rows(vectors, labels), vectors[5:205]
        suggested, random = (
            posterior.update(pool[indices], labels[indices]).predict(vectors[205:]).argmax(1) == labels[205:]
            for indices in (pm.suggest_labels(posterior, pool, 10), list(range(10)))
        )
        gains.append(suggested.float().mean() - random.float().mean())
    assert torch.stack(gains).mean() > 0.02


@pytest.mark.parametrize("separation", [0.6, 30.0])
def test_near_duplicates_are_suggested_once(separation, caplog):
    labels = torch.arange(25) % 5
    vectors = sample_clusters(labels, separation=separation)
    pool = vectors.repeat(4, 1) + 0.05 * torch.randn(100, 40, generator=create_generator(1))
    indices = pm.suggest_labels(adapt_to_first_rows(vectors, labels), pool, 30)
    assert sorted(index % 25 for index in indices) == list(range(5, 25))
    assert "only 20 images are distinct" in caplog.text


def test_pool_of_support_images_gives_no_suggestions(task):
    posterior, vectors = task
    assert pm.suggest_labels(posterior, vectors[:5]) == []
    assert pm.suggest_labels(posterior, vectors[:6]) == [5]


def test_points_in_two_dimensions_are_not_mistaken_for_duplicates():
    labels = torch.arange(105) % 5
    vectors = sample_clusters(labels, separation=3, feature_count=2)
    assert len(set(pm.suggest_labels(adapt_to_first_rows(vectors, labels), vectors[5:], 90))) == 90


def test_subsample_keeps_a_rare_class(monkeypatch):
    monkeypatch.setattr(suggestions, "_MIN_CANDIDATE_COUNT", 40)
    monkeypatch.setattr(suggestions, "_CHUNK_SIZE", 300)
    labels = torch.cat([torch.arange(3), torch.arange(2000) % 2, torch.tensor([2, 2, 2])])
    vectors = sample_clusters(labels, separation=3)
    posterior = adapt_to_first_rows(vectors, labels, 3)
    indices = pm.suggest_labels(posterior, vectors[3:], 10)
    assert 2 in labels[3:][indices]
    assert indices != pm.suggest_labels(posterior, vectors[3:], 10, seed=1)
    monkeypatch.setattr(suggestions, "_CHUNK_SIZE", 5000)
    assert indices == pm.suggest_labels(posterior, vectors[3:], 10)


@pytest.fixture(scope="module")
def stored_directory(tmp_path_factory):
    return unpack_archive(2, tmp_path_factory.mktemp("format_2"))


@pytest.mark.parametrize("method", ["abpml", "joint-prototypes", "protonet", "features-default"])
def test_stored_posterior_skips_duplicates(method, stored_directory):
    posterior = load_posterior(stored_directory / method, "unequal")
    queries = read_format_2_tasks(stored_directory / method)["unequal"]["queries"]
    indices = pm.suggest_labels(posterior, torch.cat([queries, queries]), 3)
    assert len({index % len(queries) for index in indices}) == 3


def test_maml_needs_its_support_images(stored_directory):
    images = create_toy_split().images(slice(24))
    posterior = pm.Maml(pm.Conv4(width=4)).adapt(images[::8], [0, 1, 2])
    assert {0, 8, 16}.isdisjoint(pm.suggest_labels(posterior, images, 24))
    stored = load_posterior(stored_directory / "maml", "equal")
    with pytest.raises(pm.InputError, match="needs its old images"):
        pm.suggest_labels(stored, torch.zeros(2, *stored.learner.image_shape))


@pytest.mark.parametrize("count", [0, -1, 2.5, True, 2001])
def test_invalid_count_is_refused(task, count):
    with pytest.raises(pm.InputError, match="count must be an integer from 1 to 2,000"):
        pm.suggest_labels(*task, count)


def test_transductive_posterior_is_refused():
    images = create_toy_split().images(slice(16))
    posterior = create_tiny_learner(inner=pm.InnerLoop(0), normalisation="query").adapt(images[::8], [0, 1])
    with pytest.raises(pm.IncompatibleError, match="transductive"):
        pm.suggest_labels(posterior, images)
