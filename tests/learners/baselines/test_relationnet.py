"""The method against a reference implementation in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.learners.helpers import (
    WAYS,
    build_small_baseline,
    compute_class_means,
    predict_log_probs,
    sample_episode,
)


def test_predictions_match_reference():
    learner, episode = build_small_baseline("relationnet", transductive=True), sample_episode()
    support, query = (
        learner.features(images[0]).unflatten(1, (4, 4, 4))
        for images in (episode.support.images, episode.query)
    )
    maps = torch.stack([torch.cat([mean, item]) for item in query for mean in compute_class_means(support)])
    for convolution, norm in zip((learner.first, learner.second), learner.norms, strict=True):
        maps = F.max_pool2d(
            F.batch_norm(convolution(maps), None, None, norm.gain, norm.shift, True).relu(), 2
        )
    assert_close(
        predict_log_probs(learner, episode), learner.score(maps.flatten(1)).view(-1, WAYS).log_softmax(-1)
    )
    assert learner.transductive
