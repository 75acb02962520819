"""Assignment of a custom data set's classes to the training, validation and test splits."""

import hashlib
import logging
from collections.abc import Iterable, Sequence
from itertools import islice
from operator import countOf
from typing import Any

from ppl_meta.data.dataset import SPLITS, ClassNamesBySplit
from ppl_meta.data.labels import remove_invisible_characters
from ppl_meta.errors import InputError, create_unknown_name_error

logger = logging.getLogger("ppl_meta")

_DEFAULT_WAYS = 5


def _assign_class_splits(
    names: Iterable[str], held_out_splits: Sequence[str], seed: int, previous_splits: ClassNamesBySplit
) -> dict[str, str]:
    """Return the split of each class in `names`. A class in `previous_splits` keeps its split.

    Each of `held_out_splits` gets a fifth of the classes, and at least 5 if there are enough. The remaining
    classes are for training.
    """
    shuffled = sorted(names, key=lambda name: hashlib.sha256(ascii((seed, name)).encode()).digest())
    splits = (*held_out_splits, "train")
    if len(shuffled) < 2 * len(splits):
        raise InputError(
            f"{len(shuffled)} classes are too few to split into training, validation and test classes. "
            "To classify with so few, skip training: use ppl-meta predict with an --encoder."
        )
    target_count = max(len(shuffled) // 5, min(_DEFAULT_WAYS, len(shuffled) // len(splits)))
    by_exact_name = {name: split for split in splits for name in previous_splits.get(split, ())}
    by_visible_name = {
        remove_invisible_characters(name): split
        for split in splits
        for name in previous_splits.get(split, ())
    }
    class_splits = {
        name: by_exact_name.get(name, by_visible_name[key])
        for name in shuffled
        if (key := remove_invisible_characters(name)) in by_visible_name
    }
    unassigned = iter([name for name in shuffled if name not in class_splits])
    for split in held_out_splits:
        missing_count = max(0, target_count - countOf(class_splits.values(), split))
        class_splits |= dict.fromkeys(islice(unassigned, missing_count), split)
        if (count := countOf(class_splits.values(), split)) < min(target_count, _DEFAULT_WAYS):
            logger.warning(
                "Only %d classes are left for %s, as an earlier run's split is kept.", count, split
            )
    return class_splits | dict.fromkeys(unassigned, "train")


def assign_example_splits(
    labels: Sequence[str],
    explicit_splits: Sequence[str | None],
    seed: int,
    previous_splits: ClassNamesBySplit,
) -> list[str]:
    """Return the split of each example.

    Args:
        labels: The class of each example.
        explicit_splits: The user's split for each example, or None for "train". If "val" or "test" never
            occurs, it is made from training classes.
        seed: The seed of the random class split.
        previous_splits: The class names in each split of a previous run. Those classes keep their splits.
    """
    pairs = [(label, split or "train") for label, split in zip(labels, explicit_splits, strict=True)]
    held_out_splits = [split for split in ("test", "val") if split not in explicit_splits]
    if not held_out_splits:
        return [split for _, split in pairs]
    class_splits = _assign_class_splits(
        {label for label, split in pairs if split == "train"}, held_out_splits, seed, previous_splits
    )
    return [class_splits[label] if split == "train" else split for label, split in pairs]


def validate_splits(splits: Any, example_count: int, label_count: int, example_noun: str) -> list[str | None]:
    """Return `splits` as a list of split names, or a list of None if `splits` is None.

    Raises:
        InputError: If a name is unknown, or if `example_count`, `label_count` and `len(splits)` differ. The
            message calls the examples `example_noun`.
    """
    example_splits: list[str | None] = [None] * label_count if splits is None else list(map(str, splits))
    if not example_count == label_count == len(example_splits):
        split_note = "" if splits is None else f", with {len(example_splits)} splits"
        raise InputError(f"There are {example_count} {example_noun} and {label_count} labels{split_note}.")
    for split in set(example_splits) - {None, *SPLITS}:
        raise create_unknown_name_error("split", split, SPLITS)
    return example_splits
