"""Adaptation to a labelled support set on disk, and classification of image or feature files."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from ppl_meta.calibration.conformal import ConformalPredictor, at_error_rate
from ppl_meta.data.cache import load_cached_json
from ppl_meta.data.columns import NamedArray, match_columns
from ppl_meta.data.duplicates import find_duplicate_groups, log_duplicates, spans_multiple_classes
from ppl_meta.data.feature_files import is_feature_file, read_features, read_numbered_features
from ppl_meta.data.files import filter_image_files, is_archive, list_files, resolve_existing_path
from ppl_meta.data.framing import Framing
from ppl_meta.data.images.decode import (
    ImageSource,
    apply_framing,
    compute_cache_version,
    decode_readable_images,
    load_framed_images,
)
from ppl_meta.data.inputs import DECODE_CHUNK_SIZE, require_image_framing
from ppl_meta.data.label_checks import reject_near_duplicate_labels
from ppl_meta.data.labeled_images import LabeledImage, read_labeled_images
from ppl_meta.data.labels import NO_LABEL
from ppl_meta.data.side_information_files import read_side_information
from ppl_meta.data.table_framing import attach_feature_names
from ppl_meta.errors import InputError
from ppl_meta.evaluation.features import get_cached_features
from ppl_meta.learners.base.learner import Learner
from ppl_meta.learners.base.posterior import Posterior
from ppl_meta.models.encoders import Features
from ppl_meta.utils.allocator import retain_freed_memory

StrPath = str | os.PathLike[str]

MAX_SUPPORT_IMAGES = 200_000


def get_batch_slices(count: int) -> list[slice]:
    """Return the slices of `range(count)` in which images are decoded."""
    return [slice(start, start + DECODE_CHUNK_SIZE) for start in range(0, count, DECODE_CHUNK_SIZE)]


class _SupportDecoder:
    """Decodes a support set in batches, and records pixel hashes to detect duplicates."""

    def __init__(self, image_sources: Sequence[ImageSource], framing: Framing) -> None:
        self.image_sources, self.framing = image_sources, framing
        self._content_hashes: dict[int, int] = {}

    def decode_images(self, rows: slice) -> Tensor:
        images, decoded = load_framed_images(self.image_sources, rows, self.framing)
        self._content_hashes.update(enumerate(decoded.pixel_hashes.tolist(), rows.start))
        return images

    def find_duplicates(self) -> list[list[int]]:
        if not self._content_hashes:
            for rows in get_batch_slices(len(self.image_sources)):
                self.decode_images(rows)
        return find_duplicate_groups(self._content_hashes.values())


def _read_examples(
    source: StrPath, framing: Framing | None
) -> tuple[NamedArray | list[ImageSource], list[str]]:
    """Return the feature vectors or image sources in `source`, and their labels."""
    path = resolve_existing_path(source)
    examples: Any
    if is_feature_file(path, framing):
        _require_features(framing)
        (vectors, labels, splits, feature_names), row_numbers = read_numbered_features(path, framing=framing)
        examples = NamedArray(vectors, feature_names, row_numbers)
    else:
        require_image_framing(framing)
        examples, labels, splits = map(list, zip(*read_labeled_images(path), strict=True))
    if any(splits):
        raise InputError(
            f"{source} has train, val or test parts. Give the one that holds the support images."
        )
    if len(labels) > MAX_SUPPORT_IMAGES:
        raise InputError(f"{source} has {len(labels):,} images, and the limit is {MAX_SUPPORT_IMAGES:,}.")
    return examples, labels


def _require_features(framing: Framing | None) -> None:
    if framing is not None and not framing.features:
        raise InputError("This learner takes images, and not a file of features.")


def _get_framing(posterior: Posterior) -> Framing | None:
    """Return the learner's framing, with the posterior's column names if it takes feature vectors."""
    framing, shape = posterior.learner.framing, posterior.learner.image_shape
    if shape is None or not shape.is_feature_vector:
        return framing
    return attach_feature_names(framing or Framing.of_features(shape.channels), posterior.feature_names)


def _report_label_conflicts(
    duplicate_groups: list[list[int]], image_sources: Sequence[ImageSource], labels: Sequence[str]
) -> None:
    items = list(map(LabeledImage, image_sources, labels))
    conflicts = [group for group in duplicate_groups if spans_multiple_classes(group, items)]
    log_duplicates("These support images are identical, but have different labels:", conflicts, items)


def adapt_to_files(
    learner: Learner,
    support: StrPath,
    seed: int = 0,
    unlabelled: StrPath | None = None,
    side: StrPath | None = None,
) -> Posterior:
    """Adapt to labelled files, as `ppl-meta predict --support` does.

    Args:
        learner: A trained learner, or one with a pretrained encoder.
        support: A directory with one subdirectory per class, an archive of one, a CSV list, or a feature
            file.
        seed: The seed of any random draws.
        unlabelled: Additional unlabelled images or features, for a semi-supervised model.
        side: An .npz file with one vector per class name, for a model that uses side information.

    Returns:
        The posterior given the support set.
    """
    framing = learner.framing
    if framing is None and isinstance(learner.settings.get("encoder"), Features):
        framing = Framing.of_features(1)  # a placeholder: the support set determines the length
    examples, labels = _read_examples(support, framing)
    side_vectors = None if side is None else read_side_information(side)
    if len({*labels, *(side_vectors or ())}) < 2:
        raise InputError(f"A support set needs at least 2 classes, and {support} has only {labels[0]!r}.")
    if isinstance(examples, NamedArray):
        posterior = learner.adapt(examples, labels, seed=seed, side=side_vectors)
    else:
        posterior = _adapt_to_image_files(
            learner, resolve_existing_path(support), examples, labels, seed, side_vectors
        )
    return posterior if unlabelled is None else update_with_files(posterior, None, unlabelled)


def _adapt_to_image_files(
    learner: Learner, path: Path, image_sources: list[ImageSource], labels: list[str], seed: int, side: Any
) -> Posterior:
    decoder = _SupportDecoder(image_sources, require_image_framing(learner.framing))
    learner.build(decoder.framing.shape, seed, len(set(labels)))
    if learner.frozen_encoder is None:
        images = torch.cat([*map(decoder.decode_images, get_batch_slices(len(labels)))])
        posterior, duplicate_groups = (
            learner.adapt(images, labels, seed=seed, side=side),
            decoder.find_duplicates(),
        )
    else:
        version = compute_cache_version(image_sources)
        features = get_cached_features(learner, path, version, len(labels), decoder.decode_images)
        posterior = learner.adapt_to_features(features, labels, seed, side)
        duplicate_groups = load_cached_json(("copies", path), version, decoder.find_duplicates)
    _report_label_conflicts(duplicate_groups, image_sources, labels)
    return posterior


def update_with_files(
    posterior: Posterior,
    support: StrPath | None,
    unlabelled: StrPath | None = None,
    side: StrPath | None = None,
) -> Posterior:
    """Apply `posterior.update` to files, as `ppl-meta predict --posterior` does.

    Args:
        posterior: The posterior to update. It is not modified.
        support: Additional labelled examples in any form that `adapt_to_files` accepts, or None. One class is
            enough.
        unlabelled: Additional unlabelled images or features, for a semi-supervised model.
        side: An .npz file with one vector per new class name. It requires `support`.

    Returns:
        The updated posterior.
    """
    if support is not None:
        side_vectors = None if side is None else read_side_information(side)
        examples, labels = _read_examples(support, _get_framing(posterior))
        classes = [str(name) for name in posterior.classes]
        if not isinstance(examples, NamedArray) or examples.column_names:  # the same rule as within one file
            reject_near_duplicate_labels(f"With {support}, the posterior", classes + labels, classes)
        posterior = posterior.update(examples, labels, side_vectors)
    elif side is not None:
        raise InputError("Side information can only be added with the images of a --support.")
    if unlabelled is None:
        return posterior
    posterior.learner.require_unlabelled()
    unlabelled_examples = read_queries([unlabelled], posterior)
    return posterior.update(
        unlabelled_examples.features if isinstance(unlabelled_examples, FeatureRows) else unlabelled_examples,
        NO_LABEL,
    )


def fit_conformal_from_files(
    posterior: Posterior, error_rate: float, held_out: StrPath | None, per_class: bool
) -> ConformalPredictor:
    """Return `at_error_rate` for `posterior`, calibrated on the labelled files in `held_out`, if any."""
    examples = () if held_out is None else _read_examples(held_out, _get_framing(posterior))
    return at_error_rate(posterior, error_rate, *examples, per_class=per_class)


def _list_images(path: StrPath) -> list[ImageSource]:
    resolve_existing_path(path)
    expanded_path = Path(path).expanduser()
    files = list_files(expanded_path)
    if expanded_path.is_dir() or is_archive(expanded_path.name):
        files = filter_image_files(files)
    if not files:
        raise InputError(f"There are no images in {path}.")
    return list(files.values())


def _raise_os_error(reason: str) -> bytes:
    raise OSError(reason)


def list_query_images(paths: Iterable[StrPath]) -> list[ImageSource]:
    """Return the files in `paths` in order, expanding directories and archives in name order.

    A path with no images becomes one unreadable image source. If every path is such, raise `InputError`.
    """
    image_sources, reasons = [], []
    for path in paths:
        try:
            image_sources += _list_images(path)
        except (InputError, OSError) as error:
            reasons.append(str(error))
            image_sources.append(ImageSource(os.fspath(path), None, partial(_raise_os_error, str(error))))
    if reasons and len(reasons) == len(image_sources):
        raise InputError(reasons[0])
    return image_sources


class FeatureRows(NamedTuple):
    """Query feature vectors, with a display name for each row."""

    names: list[str]
    features: NamedArray


Queries = list[ImageSource] | FeatureRows


def read_queries(paths: Sequence[StrPath], posterior: Posterior) -> Queries:
    """Return images, or the rows of feature files, each named as in "queries.csv[3]"."""
    framing = _get_framing(posterior)
    is_feature_path = [is_feature_file(path, framing) for path in paths]
    if not any(is_feature_path):
        return list_query_images(paths)
    if not all(is_feature_path):
        raise InputError("The queries must be either images or files of features, and not both.")
    _require_features(framing)
    names, parts, feature_names = [], [], posterior.feature_names
    for path in paths:
        table = read_features(resolve_existing_path(path), labelled=False, framing=framing)
        try:
            order, feature_names = match_columns(table.feature_names, feature_names)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        parts.append(table.features if order is None else table.features[:, order])
        names += [f"{path}[{row}]" for row in range(len(table.features))]
    if len(widths := {part.shape[1] for part in parts}) > 1:
        raise InputError(f"The query files differ in their number of features: {sorted(widths)}.")
    return FeatureRows(names, NamedArray(torch.cat(parts), feature_names, names))


def predict_files(
    posterior: Posterior | ConformalPredictor, images: StrPath | Iterable[StrPath]
) -> list[dict[str, Any]]:
    """Classify files, as `ppl-meta predict --json` does.

    Args:
        posterior: A posterior, or the result of `at_error_rate`. With the latter, each row also has a `set`
            of classes, and its `label` is None unless the set has exactly one.
        images: One or more images, directories or archives; or feature files.

    Returns:
        One row per query, with its `file`, `label`, `probabilities` by class, `novelty` (or None) and the
        posterior's `classifier`. For an unreadable image, all but `file` are None and `error` gives the
        cause.
    """
    paths = [images] if isinstance(images, str | os.PathLike) else [*images]
    base_posterior = posterior if isinstance(posterior, Posterior) else posterior.posterior
    return predict_queries(posterior, read_queries(paths, base_posterior))


def predict_queries(source: Posterior | ConformalPredictor, queries: Queries) -> list[dict[str, Any]]:
    """Return the rows of `predict_files` for `queries`, the output of `read_queries`."""
    posterior, conformal = (source, None) if isinstance(source, Posterior) else (source.posterior, source)
    names = [str(name) for name in posterior.classes]
    empty_row = dict.fromkeys(["label", "probabilities", "novelty", "classifier", *["set"] * bool(conformal)])

    def predict_rows(inputs: Tensor | NamedArray) -> Iterator[dict[str, Any]]:
        log_probs, novelty = posterior.log_predict_with_novelty(inputs)
        sets = conformal.named_sets(log_probs) if conformal else None
        for index, row in enumerate(log_probs):
            result: dict[str, Any] = {
                "label": None if sets and len(sets[index]) > 1 else names[row.argmax()],
                "probabilities": dict(zip(names, row.exp().tolist(), strict=True)),
                "novelty": None if novelty is None else float(novelty[index]),
                "classifier": posterior.classifier,
            }
            yield result | {"set": [*map(str, sets[index])]} if sets else result

    if isinstance(queries, FeatureRows):
        return [
            {"file": name} | row
            for name, row in zip(queries.names, predict_rows(queries.features), strict=True)
        ]
    framing = require_image_framing(posterior.learner.framing)

    def classify_batch(batch: Sequence[ImageSource]) -> Iterator[dict[str, Any]]:
        pixels, decoded = decode_readable_images(batch, framing)
        results = predict_rows(apply_framing(pixels, framing)) if len(pixels) else iter(())
        for index, image_source in enumerate(batch):
            error = decoded.failures.get(index)
            yield {"file": image_source.name} | (empty_row | {"error": error} if error else next(results))

    batches = [slice(None)] if posterior.learner.transductive else get_batch_slices(len(queries))
    progress_bar = tqdm(batches, "Classifying", leave=False, disable=None)
    with retain_freed_memory(posterior.like.device):
        return [row for rows in progress_bar for row in classify_batch(queries[rows])]
