"""Episode sampling on the device. An episode is a pure function of its key."""

import copy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppl_meta.data.dataset import Split
from ppl_meta.structures.episode import Episode, EpisodeShape, SupportImages
from ppl_meta.utils.random import derive_keys, sample_uniform, split_keys

MAX_GPU_MEMORY_FRACTION = 0.3
"""A split is stored on the GPU if it needs less than this fraction of the free memory."""


def _sample_indices(keys: Tensor, size: int, count: int, limits: Tensor | None = None) -> Tensor:
    """Sample `count` indices without replacement for each of `keys`, giving [*keys.shape, count].

    The indices are below `size`, and also below `limits` [*keys.shape] if that is given.
    """
    positions = torch.arange(size, device=keys.device)
    ranks = split_keys(keys, (size,))  # ties are broken by position, identically on every device
    if limits is not None:
        ranks = ranks.where(positions < limits[..., None], -1)
    return (ranks * size + positions).topk(count).indices


def _sample_indices_numpy(keys: Tensor, size: int, count: int, limits: Tensor | None = None) -> Tensor:
    """Return the same result as `_sample_indices`, about five times faster for a large `size`.

    It uses 32-bit arithmetic and a partial sort, so it runs only on the CPU and cannot be traced.
    """
    positions: Any = np.arange(size, dtype=np.uint32)
    key_column: Any = keys.numpy().astype(np.uint32).reshape(-1, 1)
    ranks: Any = derive_keys(key_column, positions)
    if limits is not None and limits.min() < size:
        ranks *= positions < limits.numpy().reshape(-1, 1)
    flat_indices = np.flatnonzero(ranks >= np.partition(ranks, -count)[:, -count, None])
    if len(flat_indices) > count * len(ranks):  # a key's ranks are distinct, but one may tie with the padding
        return _sample_indices(keys, size, count, limits)
    selected = flat_indices.reshape(-1, count)
    ordered = np.take_along_axis(selected, np.argsort(~ranks.take(selected)), -1)
    return torch.from_numpy(ordered % size).view(*keys.shape, count)


def _mask_random_shots(support: SupportImages, keys: Tensor) -> SupportImages:
    """Mask the `slots` of `support` down to random class sizes, which are equal in half of the tasks.

    Masking keeps the shape of every batch the same.
    """
    _, ways, max_shots = support.slots.shape
    balance_uniforms, sizes = sample_uniform(keys, (1 + ways, 1)).split([1, ways], 1)
    sizes = max_shots * torch.where(balance_uniforms < 0.5, sizes[:, :1], sizes)
    return support._replace(
        slots=support.slots.where(torch.arange(max_shots, device=keys.device) < sizes, -1)
    )


def _apply_label_noise(rows: Tensor, keys: Tensor, shots: int, noise_fractions: Tensor) -> Tensor:
    """Return `rows` [task, way, shot + query] with some support images exchanged between classes.

    For every n up to `shots`, ⌊n × noise_fractions[task]⌋ of a class's first n images come from other
    classes.
    """
    (_, ways, column_count), device = rows.shape, rows.device
    cumulative_noise_counts = (
        noise_fractions[:, None] * torch.arange(column_count + 1, device=device).clamp(max=shots) + 1e-4
    ).long()
    class_offsets = cumulative_noise_counts.diff() * (1 + split_keys(keys, (column_count,)) % (ways - 1))
    return rows.gather(1, (torch.arange(ways, device=device)[:, None] + class_offsets[:, None]) % ways)


class RawBatch(NamedTuple):
    """The stored values of a batch of tasks, before preprocessing. Support images precede queries."""

    values: Tensor
    """uint8 images, or features."""
    aspect_ratios: Tensor
    classes: Tensor


def _fits_on_device(values: Tensor, device: torch.device) -> bool:
    return (
        device.type != "cuda" or values.nbytes < MAX_GPU_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]
    )


class EpisodeSampler:
    """Samples batches of episodes from a split.

    The split is stored on `device` if it fits. Otherwise each batch is copied from the host.

    Args:
        source: The split.
        shape: The number of ways, shots and queries.
        device: The device of the episodes.
        dtype: The floating-point type of the episodes.
        augment: Whether to apply the split's augmentation.
        features: Encoder outputs [image, feature] for the whole split, to use in place of its images.
    """

    def __init__(
        self,
        source: Split,
        shape: EpisodeShape,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        *,
        augment: bool = False,
        features: Tensor | None = None,
    ) -> None:
        source.check(shape)
        self.source, self.shape, self.dtype = source, shape, dtype
        self.augmentation = source.augmentation if augment else None
        self.aspect_ratios, self.has_images = source.pixels.aspect_ratios, features is None
        self._store_values(source.pixels.images if features is None else features, device)
        self._feature_indices: Tensor | None = None
        self.label_noise, self._has_mixed_noise = 0.0, False
        self._has_mixed_shots, self.unlabeled_count = False, 0
        self._side_information = None if source.side is None else source.side.to(device, dtype)
        counts = torch.tensor(source.counts)
        bounds = torch.stack([counts.cumsum(0) - counts, counts])
        self._class_bounds = {target.type: bounds.to(target) for target in (bounds.device, device)}

    def _store_values(self, values: Tensor, device: torch.device) -> None:
        self.is_on_device = _fits_on_device(values, device)
        self.values = values.to(device if self.is_on_device else "cpu")
        self.aspect_ratios = self.aspect_ratios.to(self.values.device)

    def with_features(self, rows: Tensor, features: Tensor) -> "EpisodeSampler":
        """Return a sampler that uses `features` [row, feature] in place of the images at `rows`.

        It is valid only for episodes that contain no other image.
        """
        sampler = copy.copy(self)
        sampler._store_values(features, features.device)
        sampler.has_images = False
        device = sampler.values.device
        sampler._feature_indices = torch.zeros_like(sampler.aspect_ratios, dtype=torch.int64)
        sampler._feature_indices[rows.to(device)] = torch.arange(len(rows), device=device)
        return sampler

    def with_shape(self, shape: EpisodeShape) -> "EpisodeSampler":
        """Return a sampler for episodes of `shape` that shares this sampler's storage."""
        self.source.check(shape)
        sampler = copy.copy(self)
        sampler.shape = shape
        return sampler

    def with_mixed_shots(self, max_shots: int | None) -> "EpisodeSampler":
        """Return a sampler whose classes have from 1 to `max_shots` shots, or `self` if that is None.

        `max_shots` is limited by the size of the smallest class. Half of the tasks are balanced. Unused
        images stay in the batch, but no slot refers to them.
        """
        if max_shots is None:
            return self
        max_shots = min(max(max_shots, self.shape.shots), min(self.source.counts) - self.shape.queries)
        sampler = self.with_shape(self.shape._replace(shots=max_shots))
        sampler._has_mixed_shots = True
        return sampler

    def with_label_noise(self, fraction: float, mixed: bool = False) -> "EpisodeSampler":
        """Return a sampler that mislabels `fraction` of each class's support images, rounded down.

        If `mixed`, a third of the tasks have that fraction, a third have no noise, and the rest have a
        uniformly random fraction in between.
        """
        sampler = copy.copy(self)
        sampler.label_noise, sampler._has_mixed_noise = fraction, mixed
        return sampler

    def with_unlabelled(self, count: int) -> "EpisodeSampler":
        """Return a sampler that adds `count` unlabelled images of each class to the support set."""
        sampler = self.with_shape(self.shape._replace(shots=self.shape.shots - self.unlabeled_count + count))
        sampler.unlabeled_count = count
        return sampler

    @property
    def labelled_shape(self) -> EpisodeShape:
        """The episode shape, excluding the unlabelled images."""
        return self.shape._replace(shots=self.shape.shots - self.unlabeled_count)

    def sample_indices(self, keys: Tensor, traceable: bool = True) -> tuple[Tensor, Tensor]:
        """Sample the classes and images of one task for each of `keys` [task].

        If `traceable` is False and `keys` is on the CPU, NumPy computes the same result faster.

        Returns:
            The class indices [task, way] and the image indices [task, way, shot + query] within the split.
        """
        sample = _sample_indices_numpy if keys.is_cpu and not traceable else _sample_indices
        (ways, shots, queries), (starts, counts) = self.shape, self._class_bounds[keys.device.type]
        classes = sample(derive_keys(keys, "classes"), len(counts), ways)
        class_keys = split_keys(derive_keys(keys, "images"), (ways,))
        image_indices = sample(class_keys, max(self.source.counts), shots + queries, counts[classes])
        rows = starts[classes][..., None] + image_indices
        if self.label_noise:
            noise_scale = (3 * sample_uniform(derive_keys(keys, "noise")) - 1).clamp(
                0 if self._has_mixed_noise else 1, 1
            )
            rows = _apply_label_noise(
                rows, derive_keys(keys, "labels"), shots, self.label_noise * noise_scale
            )
        return classes, rows

    def _flatten_support_first(self, values: Tensor) -> Tensor:
        """Flatten `values` [task, way, shot + query] so that support and queries are each contiguous."""
        return torch.cat([tensor.flatten() for tensor in values.split(list(self.shape[1:]), -1)])

    def fetch_batch(self, keys: Tensor, traceable: bool = True) -> RawBatch:
        """Gather the values that `sample_indices(keys, traceable)` selects, on the split's device."""
        classes, rows = (indices.to(self.values.device) for indices in self.sample_indices(keys, traceable))
        rows = self._flatten_support_first(rows)
        value_indices = rows if self._feature_indices is None else self._feature_indices[rows]
        return RawBatch(
            self.values.index_select(0, value_indices), self.aspect_ratios.index_select(0, rows), classes
        )

    def sample_episode(self, keys: Tensor, batch: RawBatch | None = None) -> Episode:
        """Return a batch of episodes, one for each of `keys` [task], on the device of `keys`.

        `batch` is the result of `fetch_batch(keys)`, if that has been prefetched.
        """
        ways, shots, queries = self.shape
        values, aspect_ratios, classes = (
            tensor.to(keys.device) for tensor in batch or self.fetch_batch(keys)
        )
        inputs, framing = values.to(self.dtype), self.source.framing
        if self.has_images and self.augmentation is None:
            inputs = framing.view_stored(inputs)
        elif self.has_images and self.augmentation is not None:
            image_keys = self._flatten_support_first(
                split_keys(derive_keys(keys, "transform"), (ways, shots + queries))
            )
            inputs = framing.with_channels(
                self.augmentation(inputs / 255, image_keys, aspect_ratios, framing.size)
            )
        support, query = inputs.tensor_split([len(keys) * ways * shots])
        labels = torch.arange(ways, device=keys.device)[:, None].expand(len(keys), ways, queries)
        support_set = SupportImages.from_class_major(support.unflatten(0, (len(keys), ways, shots)))
        if self.unlabeled_count:
            slots, unlabeled_slots = support_set.slots.split(
                [shots - self.unlabeled_count, self.unlabeled_count], 2
            )
            support_set = support_set._replace(slots=slots, unlabelled=unlabeled_slots.flatten(1))
        if self._side_information is not None:
            support_set = support_set._replace(side=self._side_information[classes])
        return Episode(
            _mask_random_shots(support_set, derive_keys(keys, "shots"))
            if self._has_mixed_shots
            else support_set,
            query.unflatten(0, (len(keys), -1)),
            labels.flatten(1),
            derive_keys(keys, "learner"),
            classes,
        )
