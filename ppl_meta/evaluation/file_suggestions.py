"""`suggest_labels` for a pool of image files or feature files."""

import logging
import os
from collections.abc import Iterable, Iterator
from typing import Any, cast

import numpy as np
from torch import Tensor
from tqdm import tqdm

from ppl_meta.data.cache import load_cached_json
from ppl_meta.data.columns import NamedArray
from ppl_meta.data.framing import Framing
from ppl_meta.data.images.decode import (
    ImageSource,
    UnreadableImagesError,
    apply_framing,
    compute_cache_version,
    decode_into_array,
)
from ppl_meta.data.inputs import require_image_framing
from ppl_meta.evaluation.features import get_cached_features
from ppl_meta.evaluation.file_prediction import (
    FeatureRows,
    Queries,
    StrPath,
    get_batch_slices,
    predict_queries,
    read_queries,
)
from ppl_meta.evaluation.suggestions import suggest_from_batches, suggest_labels
from ppl_meta.learners.base.learner import Learner
from ppl_meta.learners.base.posterior import Posterior

log = logging.getLogger("ppl_meta")


class _PoolDecoder:
    """Decodes a pool in batches, and records which images are unreadable."""

    def __init__(self, sources: list[ImageSource], framing: Framing) -> None:
        self.sources, self.framing = sources, framing
        self.failures: dict[int, str] = {}
        self.has_decoded = False

    def decode_images(self, rows: slice) -> Tensor:
        """Return the framed images in `rows`. An unreadable image is black."""
        sources, framing = self.sources[rows], self.framing
        pixels = np.zeros((len(sources), framing.channels, framing.resize, framing.resize), np.uint8)
        decoded = decode_into_array(pixels, sources, framing)
        self.failures |= {rows.start + index: reason for index, reason in decoded.failures.items()}
        self.has_decoded = True
        return apply_framing(pixels, framing)

    def find_failures(self) -> list[tuple[int, str]]:
        """Return the index and the error message of each unreadable image."""
        for rows in [] if self.has_decoded else get_batch_slices(len(self.sources)):
            self.decode_images(rows)
        return list(self.failures.items())


def _iter_readable_batches(posterior: Posterior, decoder: _PoolDecoder) -> Iterator[Tensor]:
    """Yield the readable images as batches `[1, image, ...]`, or a frozen encoder's cached features."""
    sources, learner, features = decoder.sources, cast(Learner, posterior.learner), None
    if learner.frozen_encoder is not None:  # each round of labelling passes the same pool
        identity = "pool", os.path.dirname(os.path.abspath(sources[0].name))
        version = compute_cache_version(sources)
        features = get_cached_features(learner, identity, version, len(sources), decoder.decode_images)
        decoder.failures = dict(load_cached_json(identity, version, decoder.find_failures))
    for rows in tqdm(get_batch_slices(len(sources)), "Classifying", leave=False, disable=None):
        batch = decoder.decode_images(rows) if features is None else features[rows]
        if readable := [index for index in range(len(batch)) if rows.start + index not in decoder.failures]:
            yield batch[readable][None].to(posterior.like)


def suggest_queries(posterior: Posterior, pool: Queries, count: int, seed: int) -> list[dict[str, Any]]:
    """Return the rows of `suggest_files` for `pool`, the output of `read_queries`."""
    if isinstance(pool, FeatureRows):
        indices = suggest_labels(posterior, pool.features, count, seed)
        names = [pool.names[index] for index in indices]
        table = NamedArray(pool.features.values[indices], pool.features.column_names, names)
        return predict_queries(posterior, FeatureRows(names, table)) if indices else []
    decoder = _PoolDecoder(pool, require_image_framing(posterior.learner.framing))
    indices = suggest_from_batches(posterior, _iter_readable_batches(posterior, decoder), count, seed)
    if failures := [f"{pool[index].name}: {reason}" for index, reason in decoder.failures.items()]:
        if len(failures) == len(pool):
            raise UnreadableImagesError(failures)
        log.warning("%s", UnreadableImagesError(failures))
    readable = [source for index, source in enumerate(pool) if index not in decoder.failures]
    return predict_queries(posterior, [readable[index] for index in indices]) if indices else []


def suggest_files(
    posterior: Posterior, images: StrPath | Iterable[StrPath], count: int = 10, seed: int = 0
) -> list[dict[str, Any]]:
    """Apply `suggest_labels` to files, as `ppl-meta suggest --json` does.

    Args:
        posterior: The posterior of a single task, given the images that are labelled so far.
        images: The unlabelled pool: one or more images, directories or archives; or feature files. An
            unreadable image is skipped with a warning.
        count: The number of images to select, at most 2,000.
        seed: The seed of the subsample from which a pool of thousands of images is selected.

    Returns:
        The rows of `predict_files` for the selected images, in the order of selection.
    """
    paths = [images] if isinstance(images, str | os.PathLike) else [*images]
    return suggest_queries(posterior, read_queries(paths, posterior), count, seed)
