"""Feature caching: in memory for an encoder that does not adapt, and on disk for a frozen one."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ppl_meta.data import EpisodeSampler, Split
from ppl_meta.data.cache import get_or_create_cache_entry
from ppl_meta.data.images.decode import DECODER_VERSION
from ppl_meta.learners.base.learner import Learner
from ppl_meta.models.encoders import Pretrained
from ppl_meta.structures.episode import EpisodeShape
from ppl_meta.utils.memory import get_max_batch_pixels, map_batches_with_oom_retry
from ppl_meta.utils.parameters import compute_checksum

ENCODING_BATCH_SIZE = 32


def get_cached_features(
    learner: Learner, identity: object, version: object, count: int, load_images: Callable[[slice], Tensor]
) -> Tensor:
    """Return the frozen encoder's features [count, feature], from the disk cache if possible.

    Args:
        learner: A learner with a frozen encoder.
        identity: The cache key of the images.
        version: A value that invalidates the cache entry when it changes.
        count: The number of images.
        load_images: Returns the images in a slice of `range(count)`.
    """
    encoder = learner.frozen_encoder
    assert encoder is not None

    def write_features(directory: Path) -> None:
        starts = tqdm(range(0, count, ENCODING_BATCH_SIZE), "Encoding", leave=False, disable=None)
        parts = [
            learner.features(load_images(slice(start, start + ENCODING_BATCH_SIZE)).to(learner.updates)).cpu()
            for start in starts
        ]
        np.save(directory / "features.npy", torch.cat(parts).numpy())

    encoder_identity = (
        learner.framing,
        compute_checksum(encoder.state_dict()),
        learner.mirror_average,
        learner.shift_average,
    )
    # Equal weights give other features under another activation function or number of attention heads.
    definitions = [module.definition for module in encoder.modules() if isinstance(module, Pretrained)]
    architectures = [definition.architecture for definition in definitions if definition]
    directory = get_or_create_cache_entry(
        "features", (identity, *encoder_identity, *architectures), version, write_features
    )
    return torch.from_numpy(np.load(directory / "features.npy", "c"))


def precompute_features(
    learner: Learner, sampler: EpisodeSampler, batches: Sequence[Tensor]
) -> EpisodeSampler:
    """Return `sampler` with the images of the key `batches` encoded once, if the learner allows it."""
    if not (sampler.has_images and learner.encodes_images_alone):
        return sampler
    is_used = torch.zeros(len(sampler.values), dtype=torch.bool, device=sampler.values.device)
    for keys in batches:
        is_used[sampler.sample_indices(keys, traceable=False)[1].to(is_used.device)] = True
    rows = is_used.nonzero()[:, 0]
    return sampler.with_features(rows, encode_rows(learner, sampler, rows))


def encode_rows(learner: Learner, sampler: EpisodeSampler, rows: Tensor) -> Tensor:
    """Return the features [row, feature] of these rows of the sampler's split, on the learner's device."""
    framing, rows = sampler.source.framing, rows.to(sampler.values.device)
    if not sampler.has_images:
        return sampler.values[rows].to(learner.updates)
    batch_size = max(1, get_max_batch_pixels(learner.updates.device) // framing.size**2)

    def encode_batch(batch: Tensor, _: int) -> Tensor:
        return learner.features(framing.view_stored(sampler.values[batch].to(learner.updates)))

    return torch.cat(list(map_batches_with_oom_retry(rows, batch_size, encode_batch)))


def create_episode_sampler(
    learner: Learner, source: Split, shape: EpisodeShape, augment: bool = False
) -> EpisodeSampler:
    """Return a sampler of `source` on the device of `learner`.

    If the encoder is frozen, it samples cached features, to which `augment` does not apply.
    """
    (source, shape), features = source.reframed(learner.framing).fitted(shape), None
    source.check(shape)
    if learner.frozen_encoder is not None and not source.framing.features:
        features = get_cached_features(
            learner, source.fingerprint, DECODER_VERSION, sum(source.counts), source.images
        )
    device, dtype = learner.updates.device, learner.updates.dtype
    return EpisodeSampler(source, shape, device, dtype, augment=augment, features=features)
