"""The tasks on which a sweep fits and scores the evidence. They are the same for every variant."""

import math
from operator import itemgetter

import torch
from torch import Tensor

from ppl_meta.data import Split
from ppl_meta.diagnostics.frozen_tasks import CPU, FrozenTasks
from ppl_meta.diagnostics.frozen_tasks.core import to_cpu_float64
from ppl_meta.evaluation.features import create_episode_sampler, encode_rows
from ppl_meta.learners.base.head import SupportFeatures
from ppl_meta.learners.prototype import PrototypeLearner
from ppl_meta.structures.episode import EpisodeShape
from ppl_meta.studies.sweeps.evidence_fit import TaskBatch
from ppl_meta.utils.parameters import Weights
from ppl_meta.utils.random import create_root_key, split_keys
from ppl_meta.utils.trees import map_tensors

_MAX_VALUES_PER_BATCH = 2**17


def sample_balanced_tasks(
    split: Split, classes: Tensor, ways: int, shots: int, task_count: int
) -> tuple[Tensor, Tensor]:
    """Sample tasks that use `classes`, and the images of each, as evenly as possible.

    Each pass divides the shuffled classes into tasks, and takes the next `shots` images of every class.

    Returns:
        The class indices [task, way] and the image indices [task, way, shot] within `split`.
    """
    generator, counts = torch.Generator().manual_seed(0), torch.tensor(split.counts)
    starts, tasks_per_pass = counts.cumsum(0) - counts, len(classes) // ways
    shuffled_rows = torch.cat([torch.randperm(count, generator=generator) for count in split.counts])
    pass_count = math.ceil(task_count / tasks_per_pass)
    orders = [
        torch.randperm(len(classes), generator=generator)[: tasks_per_pass * ways] for _ in range(pass_count)
    ]
    task_classes = classes[torch.cat(orders)].view(-1, ways, 1)[:task_count]
    positions = (torch.arange(task_count) // tasks_per_pass * shots)[:, None, None] + torch.arange(shots)
    rows = starts[task_classes] + shuffled_rows[starts[task_classes] + positions % counts[task_classes]]
    return task_classes[..., 0], rows


def encode_tasks(learner: PrototypeLearner, split: Split, classes: Tensor, rows: Tensor) -> SupportFeatures:
    """Return the features of the tasks of `sample_balanced_tasks`, in float64 on the CPU."""
    sampler = create_episode_sampler(learner, split, EpisodeShape(2, 1, 1))
    features = encode_rows(learner, sampler, rows.flatten()).unflatten(0, (len(rows), -1))
    slots = torch.arange(rows[0].numel()).view(rows.shape[1:]).expand_as(rows)
    return to_cpu_float64(
        SupportFeatures(features, slots, side=None if split.side is None else split.side[classes])
    )


def create_task_batches(
    learner: PrototypeLearner, weights: Weights, encoded: SupportFeatures
) -> list[TaskBatch]:
    """Embed `encoded` with the head's `weights`, in batches that bound the memory use."""
    task_count = len(encoded.slots)
    keys = split_keys(create_root_key(0, "evidence", CPU), (task_count,))
    batch_count = math.ceil(encoded.slots.numel() * learner.head.embedding.latent / _MAX_VALUES_PER_BATCH)
    batches = []
    for indices in torch.arange(task_count).chunk(batch_count):
        features = map_tensors(itemgetter(indices), encoded)
        support = learner.head.embed_support(weights, features)
        tasks = FrozenTasks(learner, weights, support, keys[indices], torch.zeros(len(indices), 0), 1.0, None)
        batches.append(TaskBatch(tasks, features.features))
    return batches
