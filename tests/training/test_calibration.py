"""The allocation of episodes in the calibration that follows training."""

from collections import Counter

import torch
from tqdm import tqdm

import ppl_meta as pm
from ppl_meta.calibration.temperature import Calibration
from ppl_meta.data import EpisodeSampler
from ppl_meta.training import calibration
from tests.helpers import CPU


def test_adapted_encoder_gets_fewer_episodes_above_its_shots(monkeypatch):
    pixels = torch.randint(
        256, (48, 1, 16, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    split = pm.Split.of_images("val", pixels, ("a", "b", "c"), (16,) * 3)
    learner = pm.PrototypeLearner(pm.Conv4(width=8)).build(split.image_shape)
    episode_counts, progress_bars, fit = Counter(), [], learner.fit

    def count_episodes(weights, support, keys, execution):
        episode_counts[support.slots.shape[2]] += len(keys)
        return fit(weights, support, keys, execution)

    def create_progress_bar(**options):
        progress_bars.append(tqdm(**options | {"disable": False}))
        return progress_bars[-1]

    monkeypatch.setattr(learner, "fit", count_episodes)
    monkeypatch.setattr(calibration, "tqdm", create_progress_bar)
    sampler = EpisodeSampler(split, pm.EpisodeShape(2, 2, 4), CPU)
    result = calibration.calibrate_learner(learner, sampler, 80, Calibration(), progress=True)
    assert [knot.shots for knot in result.by_shots] == [1, 2, 5, 10]
    assert episode_counts == {1: 20, 2: 20, 5: 13, 10: 9}
    # The imbalanced settings use each of the 20 episodes once, and the class share uses the last knot's.
    assert progress_bars[0].n == progress_bars[0].total == episode_counts.total() + 20 + 9
