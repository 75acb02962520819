"""A framing that stores the column names of a feature table."""

from dataclasses import dataclass, field, fields

from ppl_meta.data.columns import FeatureNames
from ppl_meta.data.framing import Framing


@dataclass(frozen=True)
class TableFraming(Framing):
    """The framing of feature vectors whose columns have names."""

    feature_names: FeatureNames = field(kw_only=True)


def get_feature_names(framing: Framing | None) -> FeatureNames:
    """Return the column names of `framing`, or an empty tuple if it has none."""
    return framing.feature_names if isinstance(framing, TableFraming) else ()


def attach_feature_names(framing: Framing, feature_names: FeatureNames) -> Framing:
    """Return a `TableFraming` of `framing` with `feature_names`, or `framing` if they are empty."""
    if not feature_names:
        return framing
    values = {item.name: getattr(framing, item.name) for item in fields(Framing)}
    return TableFraming(**values, feature_names=feature_names)
