"""Time evaluation against baselines: with inner steps, with unequal shots, and on cached features."""

import torch
from reference.plain_abpml import Network, predict_without_meta_gradient
from torch.utils.data import DataLoader, Sampler

import ppl_meta as pm
from ppl_meta.acceleration.execution import Execution
from ppl_meta.data import EpisodeSampler
from ppl_meta.evaluation.episodes import create_episode_keys, evaluate_episodes
from ppl_meta.utils.parameters import get_weights
from timing.agreement import disable_tf32, require_agreement
from timing.clock import measure_milliseconds
from timing.workloads import PAPER, UNTUNED, create_random_split

SHAPE = pm.EpisodeShape(5, 5, 15)


class _LegacySampler(Sampler):
    def __init__(self, data_source: None) -> None:
        """Accept `data_source`, which easyfsl 1.5 passes and PyTorch has removed."""


def benchmark_inner_steps(device: torch.device, mode: str, episodes: int, repeats: int) -> dict:
    """Time ABPML in the execution `mode` and a higher loop on `episodes` tasks of mini-ImageNet's shape."""
    workload = PAPER[2]
    timed_execution = workload.create_execution(device, "eager" if mode == "auto" else mode, "float32")
    learner = workload.create_step(device, Execution()).learner
    sampler = EpisodeSampler(create_random_split(workload.image_shape), SHAPE, device)
    network = Network(learner, channels_last=True)

    def predict(execution: Execution = timed_execution) -> torch.Tensor:
        return evaluate_episodes(learner, sampler, episodes, 0, execution=execution).log_probs

    def predict_with_higher() -> torch.Tensor:
        tasks = map(sampler.sample_episode, create_episode_keys(0, episodes, device).split(1))
        sizes = [SHAPE.shots] * SHAPE.ways
        return torch.stack(
            [
                predict_without_meta_gradient(
                    network, task.support.images[0], sizes, task.query[0], None, workload.recipe
                )
                for task in tasks
            ]
        ).cpu()

    with disable_tf32():
        require_agreement("higher", predict(), predict_with_higher(), 0.1)
    result = {
        "workload": f"Evaluating {episodes} episodes of mini-ImageNet 5-way 5-shot, D = 5",
        "ours_ms": measure_milliseconds(predict, device, repeats),
        "peers": {"higher": measure_milliseconds(predict_with_higher, device, 1)},
    }
    return result | (
        {}
        if timed_execution.mode == "eager"
        else {"eager_ms": measure_milliseconds(lambda: predict(Execution()), device, 1)}
    )


def with_unequal_shots(device: torch.device, repeats: int) -> dict:
    """Time `adapt` and a higher loop on `device`, for one task with imbalanced classes."""
    workload, sizes = UNTUNED[2], [7, 2, 4]
    learner = workload.create_step(device, Execution()).learner
    labels = torch.arange(3).repeat_interleave(torch.tensor(sizes))
    support, query = torch.rand(sum(sizes) + 1000, *workload.image_shape, device=device).split(
        [sum(sizes), 1000]
    )
    network = Network(learner, channels_last=True)

    def predict() -> torch.Tensor:
        return learner.adapt(support, labels).log_predict(query)

    def predict_with_higher() -> torch.Tensor:
        return predict_without_meta_gradient(network, support, sizes, query, None, workload.recipe)

    require_agreement("higher", predict(), predict_with_higher(), 0.1)
    return {
        "workload": "Adapting to 7, 2 and 4 images of 32×32, D = 3, and classifying 1,000",
        "ours_ms": measure_milliseconds(predict, device, repeats),
        "peers": {"higher": measure_milliseconds(predict_with_higher, device, repeats)},
    }


def on_cached_features(device: torch.device, episodes: int, repeats: int) -> dict:
    """Time ProtoNet and easyfsl on `episodes` tasks of 640 cached features, including episode sampling."""
    from easyfsl.datasets import FeaturesDataset
    from easyfsl.methods import PrototypicalNetworks
    from easyfsl.samplers import TaskSampler
    from easyfsl.utils import evaluate

    class CompatibleTaskSampler(TaskSampler, _LegacySampler):
        pass

    split, labels = create_random_split((1, 16, 16), 20, 600), torch.arange(20).repeat_interleave(600)
    generator = torch.Generator().manual_seed(0)
    features = 0.2 * torch.randn(20, 640, generator=generator)[labels] + torch.randn(
        len(labels), 640, generator=generator
    )
    learner, baseline = pm.ProtoNet().build(split.image_shape).to(device), PrototypicalNetworks().to(device)
    sampler, dataset = (
        EpisodeSampler(split, SHAPE, device, features=features),
        FeaturesDataset(labels.tolist(), features, list(split.classes)),
    )
    tasks = CompatibleTaskSampler(dataset, *SHAPE, episodes)
    loader = DataLoader(dataset, batch_sampler=tasks, collate_fn=tasks.episodic_collate_fn)

    task = sampler.sample_episode(create_episode_keys(0, 1, device))
    baseline.process_support_set(
        task.support.images[0], torch.arange(5, device=device).repeat_interleave(SHAPE.shots)
    )
    state = learner.fit(get_weights(learner), task.support, task.keys, Execution())
    expected = (-baseline(task.query[0]).square()).log_softmax(-1)  # its scores are unsquared distances
    require_agreement(
        "easyfsl", learner.log_probs(state, task.query, Execution())[0].detach(), expected, 1e-3
    )
    return {
        "workload": f"Evaluating {episodes} 5-way 5-shot episodes on cached features",
        "ours_ms": measure_milliseconds(
            lambda: evaluate_episodes(learner, sampler, episodes, 0).accuracy, device, max(repeats, 3)
        ),
        "peers": {
            "easyfsl": measure_milliseconds(
                lambda: evaluate(baseline, loader, str(device), use_tqdm=False), device, repeats
            )
        },
    }
