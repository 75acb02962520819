import gc
import json

import pytest
import torch
from torch import nn

from ppl_meta import (
    Conv4,
    Training,
    evaluate,
)
from ppl_meta.acceleration.execution import Execution
from ppl_meta.acceleration.traced_execution import TracedExecution
from ppl_meta.data import EpisodeSampler
from ppl_meta.training.step import TrainingStep, compute_meta_gradient
from tests.helpers import (
    CPU,
    TOY_IMAGE_SHAPE,
    assert_identical,
    build_float64_learner,
    clone_state,
    create_tiny_learner,
    create_toy_dataset,
    create_toy_split,
    get_cli_error,
    invoke_cli,
)
from tests.training_process import SGD_TRAIN_ARGS, TRAIN_ARGS, assert_results_close

DATASET = create_toy_dataset()


def create_step(learner=None, execution=None, **settings):
    training = Training(**{"ways": 3, "queries": 2, "tasks": 2} | settings)
    learner = (learner or create_tiny_learner()).build(TOY_IMAGE_SHAPE)
    sampler = EpisodeSampler(create_toy_split(), training.episode_shape, CPU, learner.updates.dtype)
    return TrainingStep(learner, sampler, training, execution or Execution())


def test_update_matches_clipped_adam_with_cosine_schedule():
    step, learner = (
        create_step(build_float64_learner(), iterations=3, schedule="cosine", clip_norm=0.1),
        build_float64_learner(),
    )
    optimizer = torch.optim.Adam(learner.parameters())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3)
    batch_stats = []
    for index in range(3):
        step()
        result, gradients = compute_meta_gradient(
            learner, step.sample_episode(torch.tensor(index)), Execution()
        )
        batch_stats.append(result.buffers["backbone.running_moments"])  # batch statistics: `updates` is 0
        for name, weight in learner.named_parameters():
            weight.grad = gradients[name].clone()
        assert nn.utils.clip_grad_norm_(learner.parameters(), 0.1) > 0.1
        optimizer.step()
        schedule.step()
    torch.testing.assert_close(list(step.learner.parameters()), list(learner.parameters()), rtol=0, atol=1e-7)
    torch.testing.assert_close(step.learner.backbone.running_moments, torch.stack(batch_stats).mean(0))


def test_interleaved_steps_match_sequential_steps():
    def create_steps():
        return create_step(create_tiny_learner(Conv4(4, dropout=0.2))), create_step(
            create_tiny_learner(Conv4(8)), TracedExecution(), seed=1
        )

    sequential, interleaved = create_steps(), create_steps()
    for step in sequential:
        for _ in range(4):
            step()
    for _ in range(4):
        for step in interleaved:
            step()
    for first, second in zip(sequential, interleaved, strict=True):
        assert_identical(clone_state(first.learner), clone_state(second.learner))


def count_live_tensors():
    return sum(type(value) is torch.Tensor for value in gc.get_objects())


@pytest.mark.parametrize("execution", [Execution(), TracedExecution()], ids=["eager", "traced"])
def test_training_and_evaluation_do_not_leak_tensors(execution):
    step = create_step(execution=execution, tasks=8)

    def train_and_evaluate():
        for _ in range(10):
            step()
        evaluate(step.learner, DATASET.test, 50, ways=3)

    train_and_evaluate()
    gc.collect()
    gc.disable()  # GPU memory runs out long before the cycle collector runs
    try:
        before = count_live_tensors()
        for _ in range(3):
            train_and_evaluate()
        assert count_live_tensors() <= before
    finally:
        gc.enable()


def test_task_depends_only_on_seed_iteration_and_index():
    def sample_queries(iteration, **settings):
        return create_step(**settings).sample_episode(torch.tensor(iteration)).query

    assert_identical(sample_queries(3, tasks=5)[:2], sample_queries(3, tasks=2))
    for other in (sample_queries(4), sample_queries(3, seed=1), sample_queries(3).flip(0)):
        assert not torch.equal(sample_queries(3), other)


def test_non_finite_update_changes_no_state():
    step = create_step()
    step()
    step.learner.backbone.encoder.pixel_std.zero_()
    before = (
        clone_state(step.learner),
        {name: value.clone() for name, value in step.optimizer.state_dict().items()},
    )
    step()
    assert_identical((clone_state(step.learner), step.optimizer.state_dict()), before)
    assert step.pop_metrics()["skipped"] == 1


def test_gradient_accumulation_matches_full_batch(single_process_run, tmp_path):
    assert (
        "2 tasks at once"
        in invoke_cli("train", *SGD_TRAIN_ARGS, "--set", "tasks_at_once=2", "--out", tmp_path).stderr
    )
    assert_results_close(tmp_path, single_process_run)


def test_chunk_size_is_reduced_to_fit_memory_and_recorded(single_process_run, tmp_path, monkeypatch):
    monkeypatch.setattr("ppl_meta.utils.memory.MAX_HOST_MEMORY_FRACTION", 1e-9)
    invoke_cli("train", *SGD_TRAIN_ARGS, "--out", tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["training"]["tasks_at_once"] == 1
    assert_results_close(tmp_path, single_process_run)


def test_out_of_memory_error_names_settings_to_lower(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "ppl_meta.training.step._compute_loss_and_gradients", lambda *_: torch.empty(2**60, dtype=torch.uint8)
    )
    assert "out of memory. Lower queries" in get_cli_error("train", *TRAIN_ARGS, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()
