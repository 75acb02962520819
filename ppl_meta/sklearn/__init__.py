"""Few-shot classification as a scikit-learn estimator. It needs the `sklearn` extra."""

from ppl_meta.sklearn.classifier import FewShotClassifier

__all__ = ["FewShotClassifier"]
