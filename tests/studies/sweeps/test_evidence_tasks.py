"""The tasks on which a sweep fits and scores the evidence."""

import numpy as np
import torch

import ppl_meta as pm
from ppl_meta.studies.sweeps.evidence_tasks import sample_balanced_tasks


def test_balanced_tasks_use_only_the_given_classes_and_each_image_once():
    labels = np.arange(20).repeat(6 + np.arange(20) % 3)
    split = pm.dataset_from_features(np.random.default_rng(0).normal(size=(len(labels), 2)), labels).train
    classes, rows = sample_balanced_tasks(split, torch.arange(1, 7), ways=3, shots=2, task_count=6)
    row_classes = torch.arange(len(split.classes)).repeat_interleave(torch.tensor(split.counts))
    assert torch.equal(row_classes[rows], classes[..., None].expand_as(rows))
    assert classes.flatten().bincount().tolist() == [0, 3, 3, 3, 3, 3, 3]
    assert len(rows.unique()) == rows.numel()
