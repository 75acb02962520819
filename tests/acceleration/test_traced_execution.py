"""Traced and compiled execution match eager execution, and need no host transfers."""

import logging

import pytest
import torch
from timing.launches import meta_execution
from torch.utils._python_dispatch import TorchDispatchMode

import ppl_meta as pm
from ppl_meta import (
    EpisodeShape,
    InnerLoop,
    Maml,
    Mtl,
    ResNet12,
    load_run,
    meta_train,
)
from ppl_meta.acceleration.compiler import Compiler
from ppl_meta.acceleration.execution import Execution
from ppl_meta.acceleration.traced_execution import TracedExecution
from ppl_meta.data import EpisodeSampler
from ppl_meta.training.step import compute_meta_gradient
from tests.acceleration.helpers import HostReadingPrior, create_training_step, requires_compiler, requires_gpu
from tests.dispatch_modes import HostTraffic
from tests.helpers import (
    CPU,
    TINY_TRAINING_SETTINGS,
    TOY_IMAGE_SHAPE,
    build_float64_learner,
    clone_state,
    create_tiny_learner,
    create_toy_dataset,
    create_toy_split,
    sample_toy_episode,
)


def test_run_config_records_eager_fallback(tmp_path):
    learner = create_tiny_learner(prior=HostReadingPrior("item"), inner=pm.InnerLoop(adapt="head"))
    pm.meta_train(
        learner,
        create_toy_dataset(),
        tmp_path / "run",
        iterations=1,
        execution="traced",
        **TINY_TRAINING_SETTINGS,
    )
    record = pm.load_run(tmp_path / "run", learner=learner).config.execution
    assert (
        "PrototypeLearner.compute_support_loss runs eagerly" in record.shortfalls[0] and not record.captured
    )


def test_recording_count_is_independent_of_inner_steps():
    executions = TracedExecution(), TracedExecution()
    for execution, steps in zip(executions, (2, 6), strict=True):
        compute_meta_gradient(
            build_float64_learner(inner=InnerLoop(steps=steps, rate=0.01)), sample_toy_episode(), execution
        )
    assert len(executions[0].recordings) == len(executions[1].recordings) == 3


@requires_compiler
def test_compiled_meta_gradient_matches_eager():
    """The learner is small, as C++ compiles slowly. `ppl-meta selftest` covers the others."""
    learner = Maml(torch.nn.Flatten(), InnerLoop(2, 0.01)).build(TOY_IMAGE_SHAPE, ways=3).double()
    execution = TracedExecution(compiler=Compiler())
    for seed in (0, 1):
        episode = sample_toy_episode(seed=seed)
        torch.testing.assert_close(
            compute_meta_gradient(learner, episode, execution),
            compute_meta_gradient(learner, episode, Execution()),
        )
    assert execution.fused_stage_count == 6 and not execution.fallback_reasons


def trace_graphs_for_fusion(learner, episode, dtype=None):
    """Return the meta-gradient from the graphs that Inductor would compile, and those graphs."""
    execution = TracedExecution(dtype, meta_execution(fused=True).compiler)
    result = compute_meta_gradient(learner, episode, execution)
    assert not execution.fallback_reasons
    return result, [
        stage.graph for recording, _ in execution.recordings.values() for stage in recording.stages
    ]


def test_fused_stages_avoid_max_pool_and_unfold_images_once():
    learner, episode = (
        build_float64_learner(inner=InnerLoop(2, 0.01), normalisation="support"),
        sample_toy_episode(),
    )
    result, graphs = trace_graphs_for_fusion(learner, episode)
    torch.testing.assert_close(result, compute_meta_gradient(learner, episode, Execution()))
    assert not any("max_pool" in graph.to_json() for graph in graphs)
    assert ["aten.unfold" in graph.to_json() for graph in graphs] == [True] + [False] * 5


def test_resnet_convolutions_use_channels_last_bfloat16():
    class ConvolutionSpy(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "convolution" in func.__name__:
                convolved_maps.extend(
                    maps for maps in args[: 1 + ("backward" in func.__name__)] if maps.shape[1] > 1
                )
            return func(*args, **(kwargs or {}))

    convolved_maps, learner = [], Mtl(ResNet12(40), inner=InnerLoop(1, order=1)).build((3, 32, 32))
    sampler = EpisodeSampler(create_toy_split(image=(3, 32, 32)), EpisodeShape(2, 1, 1), CPU)
    with ConvolutionSpy():
        compute_meta_gradient(learner, sampler.sample_episode(torch.arange(1)), Execution(torch.bfloat16))
    assert len(convolved_maps) == 16 * 4 and {maps.dtype for maps in convolved_maps} == {torch.bfloat16}
    assert all(maps.is_contiguous(memory_format=torch.channels_last) for maps in convolved_maps)


def test_bfloat16_convolutions_keep_log_probs_in_float32():
    learner, episode = build_float64_learner().float(), sample_toy_episode(dtype=torch.float32)
    (bfloat16_result, bfloat16_gradients), (float32_result, gradients) = (
        compute_meta_gradient(learner, episode, execution)
        for execution in (TracedExecution(torch.bfloat16), Execution())
    )
    assert bfloat16_result.log_probs.dtype == torch.float32 and bfloat16_result.loss != float32_result.loss
    torch.testing.assert_close(bfloat16_result.loss, float32_result.loss, rtol=0.02, atol=0)
    flat = [
        torch.cat([value.flatten() for value in gradient_set.values()])
        for gradient_set in (bfloat16_gradients, gradients)
    ]
    assert torch.cosine_similarity(*flat, dim=0) > 0.9


@pytest.mark.parametrize("read_method", ["item", "list", "mask"])
def test_untraceable_region_runs_eagerly_with_one_warning(read_method, caplog):
    learner = build_float64_learner(prior=HostReadingPrior(read_method), inner=InnerLoop(adapt="head"))
    execution = TracedExecution()
    for seed in (0, 1):
        episode = sample_toy_episode(seed=seed)
        torch.testing.assert_close(
            compute_meta_gradient(learner, episode, execution),
            compute_meta_gradient(learner, episode, Execution()),
        )
    messages = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
    assert len(messages) == 1 and "runs eagerly" in messages[0] and "\n" not in messages[0]
    assert not execution.is_fully_traced and any(execution.recordings.values())


def test_traced_update_has_no_host_transfers():
    step = create_training_step(TracedExecution())
    step()
    with HostTraffic() as traffic:
        step._accumulate_gradients()
        step._apply_update()
    assert not traffic.found


@requires_gpu
def test_gpu_episodes_match_cpu_episodes():
    step = create_training_step(TracedExecution(compiler=Compiler()), torch.device("cuda", 0))
    counter = torch.tensor(7)
    on_gpu = step.execution(step.sample_episode)(counter.cuda())
    torch.testing.assert_close(
        on_gpu,
        create_training_step(Execution()).sample_episode(counter),
        check_device=False,
        rtol=0,
        atol=1e-3,
    )


@requires_gpu
def test_gpu_run_loads_and_resumes_on_cpu(tmp_path):
    data, gpu_settings = (
        create_toy_dataset(),
        TINY_TRAINING_SETTINGS | {"device": "cuda", "execution": "traced"},
    )
    run = meta_train(create_tiny_learner(), data, tmp_path, iterations=6, **gpu_settings)
    loaded = load_run(tmp_path, device="cpu")
    torch.testing.assert_close(clone_state(loaded.learner), clone_state(run.learner), check_device=False)
    assert (
        meta_train(
            create_tiny_learner(), data, tmp_path, resume=True, iterations=8, **TINY_TRAINING_SETTINGS
        ).history[-1]["iteration"]
        == 8
    )
