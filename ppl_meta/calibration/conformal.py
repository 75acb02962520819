"""Prediction sets and abstention at a given error rate, by split conformal prediction.

Users choose the size of each class, so the class proportions do not estimate those of the queries. The
guarantee therefore weights all classes equally, or holds for each class separately.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from ppl_meta.component.settings import validate_setting
from ppl_meta.data.labels import match_labels_to_classes
from ppl_meta.errors import IncompatibleError, InputError
from ppl_meta.utils.duplicates import compute_duplicate_mask
from ppl_meta.utils.random import create_root_key, split_keys

if TYPE_CHECKING:
    from ppl_meta.learners.base.posterior import Posterior

ErrorRate = Annotated[float, Field(gt=0, lt=1)]

_ROUNDING_TOLERANCE = 1e-9  # keeps floating-point error from changing a rank, as in 0.1 * 10


def compute_conformity_scores(log_probs: Tensor) -> Tensor:
    """Return `log_probs` `[..., class]` with each maximum set to infinity, so that no set is empty."""
    return log_probs.double().scatter(-1, log_probs.argmax(-1, keepdim=True), math.inf)


def compute_marginal_thresholds(scores: Tensor, labels: Tensor, ways: int, rate: float) -> Tensor:
    """Return thresholds `[class]` whose miscoverage, averaged over the `ways` classes, is at most `rate`.

    `scores` `[image]` are the conformity scores of the held-out images' true `labels` `[image]`. A query is
    exchangeable with the held-out images of its class, so one such image's weight is subtracted from `rate`.
    """
    weights = 1 / (ways * labels.bincount(minlength=ways).double())
    sorted_scores, order = scores.sort()
    ranks = torch.searchsorted(
        weights[labels[order]].cumsum(0), rate - weights + _ROUNDING_TOLERANCE, right=True
    )
    return sorted_scores[ranks.clamp(max=len(scores) - 1)]


def compute_per_class_thresholds(scores: Tensor, labels: Tensor, ways: int, rate: float) -> Tensor:
    """Return thresholds `[class]` whose miscoverage is at most `rate` in each class.

    The arguments are as in `compute_marginal_thresholds`.
    """
    sorted_scores = scores.sort()
    scores_by_class = sorted_scores.values[labels[sorted_scores.indices].argsort(stable=True)]
    counts = labels.bincount(minlength=ways)
    ranks = (rate * (counts.double() + 1) + _ROUNDING_TOLERANCE).long() - 1
    return scores_by_class[counts.cumsum(0) - counts + ranks.minimum(counts - 1)]


def fit_thresholds(log_probs: Tensor, labels: Tensor, rate: float, per_class: bool = False) -> Tensor:
    """Return thresholds `[class]` for `rate`, from held-out `log_probs` `[image, class]` and `labels`."""
    scores = compute_conformity_scores(log_probs).gather(1, labels[:, None])[:, 0]
    compute_thresholds = compute_per_class_thresholds if per_class else compute_marginal_thresholds
    return compute_thresholds(scores, labels, log_probs.shape[1], rate)


def select_sets(log_probs: Tensor, thresholds: Tensor) -> Tensor:
    """Return a mask `[..., class]` of the classes whose `log_probs` reach `thresholds` or are maximal."""
    return compute_conformity_scores(log_probs) >= thresholds


def count_required_images(rate: float, ways: int, per_class: bool = False) -> int:
    """Return the minimum number of held-out images of each class for an error rate of `rate`."""
    return max(1, math.ceil((1 / rate - 1 if per_class else 1 / (rate * ways)) - _ROUNDING_TOLERANCE))


@dataclass(frozen=True, eq=False)
class ConformalPredictor:
    """A posterior with thresholds for prediction sets, as `at_error_rate` returns it.

    Attributes:
        posterior: The posterior whose probabilities are thresholded. It excludes the held-out images.
        error_rate: The guaranteed maximum error rate.
        per_class: Whether the rate holds for each class, or for the average over classes.
        held_out: The number of images on which the thresholds were fitted.
        thresholds: The minimum log-probability `[class]` at which each class is in a set.
    """

    posterior: "Posterior"
    error_rate: float
    per_class: bool
    held_out: int
    thresholds: Tensor = field(repr=False)

    def sets_of(self, log_probs: Tensor) -> Tensor:
        """Return the membership mask `[image, class]` for the posterior's `log_probs` `[image, class]`."""
        return select_sets(log_probs, self.thresholds)

    def predict_sets(self, images: Any) -> list[list[Hashable]]:
        """Return the prediction set of each of `images`, as labels in decreasing order of probability."""
        return self.named_sets(self.posterior.log_predict(images))

    def named_sets(self, log_probs: Tensor) -> list[list[Hashable]]:
        """Return the sets as in `predict_sets`, from the posterior's `log_probs` `[image, class]`."""
        orders, masks = log_probs.argsort(dim=-1, descending=True, stable=True), self.sets_of(log_probs)
        classes = self.posterior.classes
        return [
            [classes[index] for index in order[mask[order]].tolist()]
            for order, mask in zip(orders, masks, strict=True)
        ]

    def predict_or_abstain(self, images: Any) -> list[Hashable | None]:
        """Return the label of each of `images` if its set has exactly one class, and otherwise None."""
        return [names[0] if len(names) == 1 else None for names in self.predict_sets(images)]

    def __str__(self) -> str:
        scope = "for each class" if self.per_class else "averaged over the classes"
        return (
            f"The chance of a wrong label, or of a set without the true class, is at most "
            f"{100 * self.error_rate:g}%, {scope}, for images like the {self.held_out} that were held out."
        )


def at_error_rate(
    posterior: "Posterior",
    error_rate: float,
    images: Any = None,
    labels: Any = None,
    *,
    per_class: bool = False,
) -> ConformalPredictor:
    """Calibrate prediction sets and abstention so that the error probability is at most `error_rate`.

    The probability is over the held-out images and the query, which must be exchangeable within each class.
    It counts all queries, including abstentions.

    Args:
        posterior: The posterior of a single task.
        error_rate: The maximum probability that a set omits the true class, or that a label is wrong.
        images: Held-out images of every class, disjoint from the support set. By default half of each class's
            support images are held out, and the posterior is refitted without them.
        labels: The labels of `images`.
        per_class: Whether the rate must hold for each class. By default it holds for the unweighted average
            over classes, which needs fewer images.

    Returns:
        A predictor with `predict_sets` and `predict_or_abstain`.
    """
    rate = validate_setting("error_rate", ErrorRate, error_rate)
    if posterior.tasks is not None:
        raise InputError("An error rate is set for one task at a time, but this posterior is of a batch.")
    if posterior.learner.transductive:
        raise IncompatibleError(
            "A transductive learner's predictions depend on each other, so no error rate can be guaranteed."
        )
    if (images is None) != (labels is None):
        raise InputError("Pass both the held-out `images` and their `labels`, or neither.")
    if images is None:
        posterior, examples, indices = _split_support_set(posterior, rate, per_class)
    else:
        examples, indices = _prepare_held_out_set(posterior, images, labels)
        class_sizes = indices.bincount(minlength=len(posterior.classes))
        _check_class_sizes(posterior.classes, class_sizes, rate, per_class, reserved_count=0)
    thresholds = fit_thresholds(posterior.log_predict_examples(examples), indices, rate, per_class)
    return ConformalPredictor(posterior, rate, per_class, len(indices), thresholds)


def _check_class_sizes(
    classes: Sequence[Hashable], class_sizes: Tensor, rate: float, per_class: bool, reserved_count: int
) -> None:
    """Raise `InputError` unless `class_sizes`, less `reserved_count` support images, suffice for `rate`."""
    ways = len(classes)
    required_size = count_required_images(rate, ways, per_class) + reserved_count
    min_size, undersized_count = int(class_sizes.min()), int((class_sizes < required_size).sum())
    if not undersized_count:
        return
    scope, location = " in each class" * per_class, "in the support set" if reserved_count else "held out"
    other_classes = f", and {undersized_count - 1} more fall short" * (undersized_count > 1)
    message = (
        f"There are too few labelled images for an error rate of {rate:g}{scope}. Each of the {ways} classes "
        f"needs {required_size} {location}, but {classes[int(class_sizes.argmin())]!r} "
        f"has {min_size}{other_classes}."
    )
    if (available_count := min_size - reserved_count) > 0:
        min_rate = 1 / (available_count + 1 if per_class else available_count * ways)
        min_rate = math.ceil(1e4 * min_rate - _ROUNDING_TOLERANCE) / 1e4
        message += f" The lowest rate that these allow is {min_rate:g}."
    raise InputError(message)


def _split_support_set(
    posterior: "Posterior", rate: float, per_class: bool
) -> tuple["Posterior", Tensor, Tensor]:
    """Return `posterior` refitted on part of its support set, and the other examples and their classes."""
    examples, indices = posterior.examples("Give held-out images to set the error rate on.")
    class_sizes = indices.bincount()
    _check_class_sizes(posterior.classes, class_sizes, rate, per_class, reserved_count=1)
    min_held_out = count_required_images(rate, len(posterior.classes), per_class)
    # Files are often ordered by time or source, so split at random.
    root_key = create_root_key(posterior.seed, "held out", indices.device)
    order = split_keys(root_key, (len(indices),)).argsort(stable=True)
    order = order[indices[order].argsort(stable=True)]
    class_starts = class_sizes.cumsum(0) - class_sizes
    ranks = torch.arange(len(order), device=order.device) - class_starts[indices[order]]
    is_held_out = ranks < (class_sizes // 2).clamp(min=min_held_out)[indices[order]]
    held_out, retained = order[is_held_out], order[~is_held_out].sort().values
    refitted = posterior.refitted(examples[retained], indices[retained], posterior.classes)
    return refitted, examples[held_out], indices[held_out]


def _prepare_held_out_set(posterior: "Posterior", images: Any, labels: Any) -> tuple[Tensor, Tensor]:
    """Return the distinct `images` in the support set's representation, and their class indices."""
    examples = posterior.like_support(posterior.batched(images))[0]
    index_by_label = {label: index for index, label in enumerate(posterior.classes)}
    labels = match_labels_to_classes(posterior.classes, labels, len(examples))
    if unknown := [label for label in labels if label not in index_by_label]:
        raise InputError(f"A held-out image is of class {unknown[0]!r}, which the support set lacks.")
    indices = torch.tensor([index_by_label[label] for label in labels], device=examples.device)
    is_unique = ~compute_duplicate_mask(examples, indices)
    examples, indices = examples[is_unique], indices[is_unique]
    if posterior.support is not None:
        support, support_indices = posterior.examples()
        duplicates = compute_duplicate_mask(
            torch.cat([support, examples]), torch.cat([support_indices, indices])
        )
        if duplicate_count := int(duplicates.sum()):
            raise InputError(
                f"{duplicate_count} of the held-out images are in the support set. "
                "The two sets must be disjoint."
            )
    return examples, indices
