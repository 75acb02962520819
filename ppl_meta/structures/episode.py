"""Batches of few-shot tasks. The first dimension of every tensor is the task."""

from collections.abc import Sequence
from enum import Enum
from typing import Annotated, NamedTuple, Self

import torch
from pydantic import Field
from torch import Tensor

from ppl_meta.utils.duplicates import compute_duplicate_mask

WayCount = Annotated[int, Field(ge=2, le=10_000)]
ClassCount = Annotated[int, Field(ge=2, le=1_000_000)]
PerClassCount = Annotated[int, Field(ge=1, le=10_000)]
UnlabeledPerClassCount = Annotated[int, Field(ge=0, le=10_000)]

UNLABELED_INDEX = -2
"""The class index of an unlabelled image. The index -1 marks padding."""


class ImageShape(NamedTuple):
    """The shape of one image. A feature vector has the shape `(feature_count, 1, 1)`."""

    channels: int
    height: int
    width: int

    def __str__(self) -> str:
        return f"{self.channels}×{self.height}×{self.width}"

    @property
    def is_feature_vector(self) -> bool:
        """Whether the height and the width are both 1."""
        return self.height == self.width == 1

    @property
    def description(self) -> str:
        """The shape as a noun phrase, for error messages."""
        return f"vectors of {self.channels} features" if self.is_feature_vector else f"images of shape {self}"


class InputKind(Enum):
    """The content of a batch of examples [task, example, ...]."""

    PIXELS = "pixels"
    """[task, image, channel, height, width]"""
    VECTORS = "vectors"
    """[task, row, feature, 1, 1]: feature vectors that are inputs to the encoder."""
    ENCODED = "encoded"
    """[task, image, feature]: the encoder's output."""

    @classmethod
    def from_batch(cls, batch: Tensor) -> "InputKind":
        """Infer the kind of `batch` from its shape."""
        if batch.dim() == 3:
            return cls.ENCODED
        return cls.VECTORS if ImageShape(*batch.shape[2:]).is_feature_vector else cls.PIXELS


class EpisodeShape(NamedTuple):
    """An episode has `ways` classes, each with `shots` support images and `queries` images to classify."""

    ways: int = 5
    shots: int = 1
    queries: int = 15


class SupportImages(NamedTuple):
    """The support sets of a batch of tasks.

    Only `slots` is padded to the size of the largest class, so each image is encoded once.
    """

    images: Tensor
    """[task, image, ...]: pixels in [0, 1], feature vectors or encoder outputs; see `kind`."""
    slots: Tensor
    """[task, class, shot]: indices into the task's images, padded with -1."""
    valid_mask: Tensor | None = None
    """[task, image]: False for padding. None when there is no padding."""
    unlabelled: Tensor | None = None
    """[task, n]: indices of the unlabelled images, padded with -1."""
    side: Tensor | None = None
    """[task, class, n]: side information, such as each class's attributes."""

    @staticmethod
    def compute_class_membership(slots: Tensor, features: Tensor) -> Tensor:
        """Return the one-hot class membership [task, class, image] that `slots` defines.

        `features` [task, image, ...] determines the number of images, the dtype and the device.
        """
        image_count = features.shape[1]
        # Padding is scattered to an extra last column, which is then dropped.
        padded = features.new_zeros(*slots.shape[:2], image_count + 1)
        return padded.scatter(2, slots.where(slots >= 0, image_count), 1.0)[..., :-1]

    @property
    def kind(self) -> InputKind:
        return InputKind.from_batch(self.images)

    def get_class_sizes(self) -> Tensor:
        """Return the number of images in each class, [task, class]."""
        return (self.slots >= 0).sum(2)

    def get_labels(self) -> Tensor:
        """Return the class index of each image, [task, image], with -1 for padding and unlabelled images."""
        slots, image_count = self.slots, self.images.shape[1]
        classes = torch.arange(slots.shape[1], device=slots.device)[:, None].expand_as(slots)
        padded = slots.new_full((len(slots), image_count + 1), -1)
        return padded.scatter(1, slots.where(slots >= 0, image_count).flatten(1), classes.flatten(1))[:, :-1]

    def get_class_indices(self) -> Tensor:
        """Return `get_labels()`, but with `UNLABELED_INDEX` for unlabelled images."""
        if self.unlabelled is None:
            return self.get_labels()
        is_unlabelled = self._replace(slots=self.unlabelled[:, None]).get_labels() == 0
        return self.get_labels().masked_fill(is_unlabelled, UNLABELED_INDEX)

    def compute_class_means(self) -> Tensor:
        """Return the mean of each class, [task, class, feature]. `images` must hold encoder outputs."""
        (tasks, ways, _), features = self.slots.shape, self.images
        task_offsets = (ways + 1) * torch.arange(tasks, device=features.device)[:, None]
        rows = (task_offsets + self.get_labels() + 1).view(-1, 1)  # an extra first row collects the padding
        flat_features = features.flatten(0, 1)  # scatter_add is vectorized on the CPU for 2-D tensors
        sums = flat_features.new_zeros(tasks * (ways + 1), flat_features.shape[1]).scatter_add(
            0, rows.expand_as(flat_features), flat_features
        )
        return sums.unflatten(0, (tasks, -1))[:, 1:] / self.get_class_sizes()[..., None]

    def drop_duplicates(self) -> "SupportImages":
        """Return the support sets with only the first occurrence of each image within its class."""
        images, labels = self.images, self.get_class_indices()
        is_duplicate = torch.stack(list(map(compute_duplicate_mask, images, labels))) & (labels != -1)
        if not is_duplicate.any():
            return self
        is_retained = ~is_duplicate.all(0)
        labels = labels.masked_fill(is_duplicate, -1)[:, is_retained]
        return self.from_labels(images[:, is_retained], labels, self.slots.shape[1], self.side)

    def truncate_classes(self, sizes: Sequence[int]) -> "SupportImages":
        """Return the first `sizes[c]` images of each class `c < len(sizes)`.

        The images must be in class-major order, as `from_class_major` stores them.
        """
        shots, device = self.slots.shape[2], self.slots.device
        rows = [way * shots + shot for way, size in enumerate(sizes) for shot in range(size)]
        indices = torch.tensor(rows, device=device)
        labels = (indices // shots).expand(len(self.slots), -1)
        side = None if self.side is None else self.side[:, : len(sizes)]
        return self.from_labels(self.images[:, indices], labels, len(sizes), side)

    @classmethod
    def from_class_major(cls, images: Tensor) -> Self:
        """Create support sets from `images` [task, class, shot, ...]."""
        tasks, ways, shots = images.shape[:3]
        slots = torch.arange(ways * shots, device=images.device).view(ways, shots)
        return cls(images.flatten(1, 2), slots.expand(tasks, ways, shots))

    @classmethod
    def from_labels(cls, images: Tensor, labels: Tensor, ways: int, side: Tensor | None = None) -> Self:
        """Create support sets from labelled images in any order.

        Args:
            images: [task, image, ...]. Padding is replaced by zeros.
            labels: [task, image]: a class index in [0, ways), -1 for padding, or `UNLABELED_INDEX`.
            ways: The number of classes.
            side: Side information [task, class, n].
        """
        valid_mask, is_unlabelled = labels != -1, labels == UNLABELED_INDEX
        unlabelled = _compute_slot_indices(is_unlabelled.long() - 1, 1)[:, 0] if is_unlabelled.any() else None
        if valid_mask.all():
            return cls(images, _compute_slot_indices(labels, ways), None, unlabelled, side)
        images = images.where(valid_mask.view(*valid_mask.shape, *[1] * (images.dim() - 2)), 0)
        return cls(images, _compute_slot_indices(labels, ways), valid_mask, unlabelled, side)


def _compute_slot_indices(labels: Tensor, ways: int) -> Tensor:
    """Return each class's image indices [task, class, shot], padded with -1, for `labels` [task, image]."""
    sorted_labels, order = labels.sort(dim=1, stable=True)
    classes = torch.arange(ways + 1, device=labels.device).repeat(len(labels), 1)
    bounds = torch.searchsorted(sorted_labels.contiguous(), classes)[..., None]
    positions = bounds[:, :-1] + torch.arange(max(1, int(bounds.diff(dim=1).max())), device=labels.device)
    slots = order.gather(1, positions.flatten(1).clamp(max=labels.shape[1] - 1)).view_as(positions)
    return slots.masked_fill(positions >= bounds[:, 1:], -1)


class Episode(NamedTuple):
    """A batch of tasks, each with a support set and labelled queries."""

    support: SupportImages
    query: Tensor
    """[task, image, channel, height, width], in [0, 1]."""
    labels: Tensor
    """[task, image]: the class index of each query within its task."""
    keys: Tensor
    """[task]: the random key of each task."""
    classes: Tensor
    """[task, class]: the index of each class within the split."""

    def get_global_labels(self) -> Tensor:
        """Return the split's class index [task, image] of each support image, followed by each query's."""
        support = self.classes.repeat_interleave(self.support.images.shape[1] // self.classes.shape[1], 1)
        return torch.cat([support, self.classes.gather(1, self.labels)], 1)

    def get_labeled_queries(self) -> SupportImages:
        """Return the queries and their labels as a `SupportImages`."""
        return SupportImages.from_class_major(self.query.unflatten(1, (self.classes.shape[1], -1)))

    def merge_support_and_queries(self) -> SupportImages:
        """Return the support images followed by the queries, as one labelled set."""
        (images, slots, *_), queries = self.support, self.get_labeled_queries()
        return SupportImages(
            torch.cat([images, self.query], 1), torch.cat([slots, queries.slots + images.shape[1]], 2)
        )
