import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torchmetrics.functional.classification import multiclass_calibration_error

from ppl_meta import EpisodeShape, Evaluation, InnerLoop, evaluate
from ppl_meta.acceleration.traced_execution import TracedExecution
from ppl_meta.data import EpisodeSampler, sampler
from ppl_meta.evaluation import episodes as evaluator
from ppl_meta.evaluation.episodes import create_episode_keys, evaluate_episodes
from tests.helpers import CPU, build_float64_learner, create_generator, create_toy_split


def test_summary_matches_reference_implementations():
    logits = 2 * torch.randn(40, 30, 5, generator=create_generator(0)).double()
    labels = (logits + 3 * torch.randn(logits.shape, generator=create_generator(1))).argmax(-1)
    summary = Evaluation(logits.log_softmax(-1), labels, EpisodeShape(5, 1, 6), False).summary()
    probs, flat = logits.softmax(-1).flatten(0, 1), labels.flatten()
    per_episode = (logits.argmax(-1) == labels).numpy().mean(1)
    expected = {
        "accuracy": per_episode.mean(),
        "ci95": 1.96 * per_episode.std(ddof=1) / np.sqrt(40),
        "nll": F.cross_entropy(logits.flatten(0, 1), flat),
        "brier": (probs - F.one_hot(flat)).square().sum(-1).mean(),
        "ece": multiclass_calibration_error(probs, flat, 5, norm="l1"),
        "mce": multiclass_calibration_error(probs, flat, 5, norm="max"),
    }
    assert {key: summary[key] for key in expected} == pytest.approx(
        {key: float(value) for key, value in expected.items()}, rel=1e-5
    )


def test_episode_result_is_independent_of_batch_size(monkeypatch):
    learner, source = build_float64_learner(), create_toy_split()
    batched = evaluate(learner, source, 6, ways=3)
    monkeypatch.setattr(evaluator, "get_max_batch_pixels", lambda device: 1)
    torch.testing.assert_close(evaluate(learner, source, 4, ways=3).log_probs, batched.log_probs[:4])
    assert not torch.allclose(evaluate(learner, source, 6, ways=3, seed=1).log_probs, batched.log_probs)


@pytest.mark.parametrize("inner", [InnerLoop(steps=0), InnerLoop(adapt="head")])
def test_non_adapting_encoder_encodes_each_image_once(inner):
    learner, source, batch_sizes = build_float64_learner(inner=inner), create_toy_split(), []
    hook = learner.backbone.encoder.register_forward_pre_hook(
        lambda _, inputs: batch_sizes.append(inputs[0].shape[:2].numel())
    )
    result = evaluate(learner, source, 40, ways=3, shots=2, queries=2)
    hook.remove()
    assert sum(batch_sizes) == sum(source.counts)

    last_episode = EpisodeSampler(source, result.shape, CPU, torch.float64).sample_episode(
        create_episode_keys(0, 40, CPU)[-1:]
    )
    posterior = learner.adapt(last_episode.support.images[0], [0, 0, 1, 1, 2, 2])
    torch.testing.assert_close(result.log_probs[-1], posterior.log_predict(last_episode.query[0]))


def test_traced_evaluation_matches_eager():
    learner, sampler = (
        build_float64_learner(),
        EpisodeSampler(create_toy_split(), EpisodeShape(3, 2, 2), CPU, torch.float64),
    )
    traced, eager = (
        evaluate_episodes(learner, sampler, 4, 0, execution=execution).log_probs
        for execution in (TracedExecution(), None)
    )
    torch.testing.assert_close(traced, eager)


@pytest.mark.parametrize("limits", [None, [20, 21, 300, 600]])
def test_numpy_and_torch_index_sampling_agree(limits):
    keys = create_episode_keys(0, 400, torch.device("cpu")).view(100, 4)
    limits = limits and torch.tensor(limits).expand_as(keys)
    assert torch.equal(
        sampler._sample_indices_numpy(keys, 600, 20, limits), sampler._sample_indices(keys, 600, 20, limits)
    )
