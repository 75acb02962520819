"""Detection of identical images by pixel hash, to prevent leakage into validation and test data."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence

from ppl_meta.data.labeled_images import LabeledImage

logger = logging.getLogger("ppl_meta")


def find_duplicate_groups(pixel_hashes: Iterable[int]) -> list[list[int]]:
    """Return the indices of each value that occurs more than once in `pixel_hashes`."""
    indices_by_hash = defaultdict(list)
    for index, pixel_hash in enumerate(pixel_hashes):
        indices_by_hash[pixel_hash].append(index)
    return [group for group in indices_by_hash.values() if len(group) > 1]


def spans_multiple_classes(group: Sequence[int], items: Sequence[LabeledImage]) -> bool:
    """Return whether the `items` at the indices `group` have more than one label."""
    return len({items[index].label for index in group}) > 1


def log_duplicates(heading: str, groups: Sequence[Sequence[int]], items: Sequence[LabeledImage]) -> None:
    """Log a warning with `heading` and one line for each of `groups`, which hold indices into `items`."""

    def describe_item(item: LabeledImage) -> str:
        return f"{item.source.name} ({', '.join(filter(None, (item.label, item.split)))})"

    if groups:
        lines = (" = ".join(describe_item(items[index]) for index in group) for group in groups)
        logger.warning("\n  ".join([heading, *lines]))


def find_leaked_indices(items: Sequence[LabeledImage], pixel_hashes: Iterable[int]) -> set[int]:
    """Log the duplicates among `items`, and return the indices to drop from validation and test.

    Items are duplicates if their `pixel_hashes` are equal. Of duplicates within one class, the first is kept.
    Training images are never dropped.
    """
    leaked_indices, reported_groups = set(), []
    for group in find_duplicate_groups(pixel_hashes):
        is_multi_class = spans_multiple_classes(group, items)
        dropped_indices = [
            index for index in group[0 if is_multi_class else 1 :] if items[index].split != "train"
        ]
        leaked_indices.update(dropped_indices)
        if is_multi_class or dropped_indices:
            reported_groups.append(group)
    outcome = (
        f"Validation and test leave out {len(leaked_indices)}"
        if leaked_indices
        else "Only training uses them"
    )
    heading = f"These images are identical. {outcome}:"
    log_duplicates(heading, reported_groups, items)
    return leaked_indices
