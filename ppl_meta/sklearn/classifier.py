"""A scikit-learn estimator for few-shot classification."""

from os import PathLike
from typing import Any, Self

import numpy as np
import torch
from scipy.special import log_softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_consistent_length, check_is_fitted, column_or_1d

from ppl_meta.acceleration.devices import resolve_device
from ppl_meta.data.columns import FeatureNames, match_columns, read_column_names
from ppl_meta.data.imputation import TableNames, impute_table
from ppl_meta.data.inputs import convert_to_inputs, require_image_framing, validate_pixel_range
from ppl_meta.data.labels import convert_labels_to_strings, reject_invisible_differences
from ppl_meta.errors import InputError
from ppl_meta.learners.base.learner import Learner
from ppl_meta.learners.baselines.protonet import ProtoNet
from ppl_meta.models.closed_form.isotropic import FeatureSummary
from ppl_meta.models.encoders import Pretrained
from ppl_meta.sklearn.support import build_support
from ppl_meta.sklearn.validation import collect_classes, validate_examples, validate_queries
from ppl_meta.training.run import Run, load_run

_MAX_CHUNK_ELEMENTS = 1_000_000


class FewShotClassifier(ClassifierMixin, BaseEstimator):
    """A Bayesian classifier that needs only one example per class and has no hyperparameters to tune.

    By default `X` holds feature vectors of any scale, such as embeddings or the columns of a table.

    Args:
        encoder: The name of a pretrained encoder, such as "facebook/dinov2-small". `X` then holds images, in
            any form that `Learner.adapt` accepts, and the default model classifies their features.
        run: A run, a run directory or a learner. `X` then holds its inputs, and its posterior classifies.
        priors: The class prior of the queries: "equal", "empirical" for the frequencies of the examples, or a
            positive weight for each of `classes_`.
        device: The device of `encoder`, or of a run loaded from a directory: "auto", "cpu", "cuda:1", etc.

    Attributes:
        classes_: The sorted class labels.
        class_count_: The number of examples of each class.
        posterior_: With a `run`, its `Posterior`, whose classes are the labels as strings.
    """

    def __init__(
        self,
        encoder: str | None = None,
        run: Run | Learner | str | PathLike[str] | None = None,
        priors: Any = "equal",
        device: str = "auto",
    ) -> None:
        self.encoder, self.run, self.priors, self.device = encoder, run, priors, device

    def fit(self, X: Any, y: Any) -> Self:
        """Fit the classifier, discarding any earlier examples.

        Args:
            X: Features of shape [example, feature], or images if there is an `encoder` or a `run`.
            y: Labels of shape [example].

        Returns:
            The estimator.
        """
        return self._fit_examples(X, y, None, reset=True)

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Add examples of existing or new classes. The result equals one `fit` to all the examples.

        Args:
            X: The new examples, as for `fit`.
            y: Their labels, of shape [example].
            classes: Optional labels to declare. A class with no example has probability zero.

        Returns:
            The estimator.
        """
        return self._fit_examples(X, y, classes, reset=not self.__sklearn_is_fitted__())

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "classes_")

    def _fit_examples(self, X: Any, y: Any, classes: Any, reset: bool) -> Self:
        if self.encoder is not None and self.run is not None:
            raise InputError("Give either `encoder` or `run`, not both.")
        if reset:
            self._learner = self._load_learner()
            self._column_names: FeatureNames = read_column_names(X)
        row_names = X.index if reset and hasattr(X, "iloc") else None
        if self._learner is None:
            X, y = validate_examples(self, self._align_columns(X), y, reset=reset)
        else:
            y = column_or_1d(y, warn=True)
            check_consistent_length(X, y)
        all_classes = collect_classes(
            y, *[] if reset else [self.classes_], *[] if classes is None else [classes]
        )
        reject_invisible_differences(all_classes)
        labels = y if reset else np.concatenate([self._labels, y])
        counts = np.bincount(np.searchsorted(all_classes, labels), minlength=len(all_classes))
        log_priors = self._compute_log_priors(counts)
        if self.run is None:
            features = self._extract_features(X)
            examples = features.copy() if reset else np.concatenate([self._examples, features])
            self._fit_model(examples, labels, TableNames("the examples", self._column_names, row_names))
        else:
            assert self._learner is not None
            names = convert_labels_to_strings(y)
            self.posterior_: Any = (
                self._learner.adapt(X, names) if reset else self.posterior_.update(X, names)
            )
        self._labels: np.ndarray = labels.copy()
        self.classes_: np.ndarray = all_classes
        self.class_count_, self._log_prior = counts, log_priors
        return self

    @torch.inference_mode()
    def _fit_model(self, examples: np.ndarray, labels: np.ndarray, names: TableNames) -> None:
        features, indices = examples, np.unique(labels, return_inverse=True)[1]
        if self.encoder is None:
            features, _ = impute_table(examples, names, indices)
        summary = FeatureSummary.from_support(
            build_support(features, indices), is_embedding=self.encoder is not None
        )
        self._predictive = summary.infer_predictive()
        # `partial_fit` detects extreme cells again in the originals, so that it equals one `fit`.
        self._examples: np.ndarray = examples
        self._imputed_examples: np.ndarray = features

    def _align_columns(self, X: Any) -> Any:
        """Reorder the columns of `X` to match `fit`. scikit-learn checks only string column names."""
        if hasattr(self, "feature_names_in_") or not hasattr(X, "iloc"):
            return X
        order, _ = match_columns(read_column_names(X), self._column_names)
        return X if order is None else X.iloc[:, order]

    def _load_learner(self) -> Learner | None:
        if self.encoder is not None:
            learner = ProtoNet(Pretrained(self.encoder))  # only its features are used
            return learner.build(require_image_framing(learner.framing).shape).to(resolve_device(self.device))
        if self.run is None or isinstance(self.run, Learner):
            return self.run
        return (self.run if isinstance(self.run, Run) else load_run(self.run, device=self.device)).learner

    def _compute_log_priors(self, counts: np.ndarray) -> np.ndarray:
        if isinstance(self.priors, str):
            weights = {"equal": np.ones(len(counts)), "empirical": counts}.get(self.priors, np.empty(0))
        else:
            weights = np.asarray(self.priors, float)
        if weights.shape != counts.shape or not (np.isfinite(weights) & (weights > 0))[counts > 0].all():
            raise InputError(
                f'priors must be "equal", "empirical" or {len(counts)} positive numbers; got {self.priors!r}.'
            )
        return np.log(weights[counts > 0])

    def _extract_features(self, X: Any) -> np.ndarray:
        if (learner := self._learner) is None:
            return X
        batches = (
            batch
            for chunk in convert_to_inputs(X, None, learner.framing).chunks
            for batch in chunk[0].split(32)
        )
        features = [
            learner.features(validate_pixel_range(batch).to(learner.updates)).cpu() for batch in batches
        ]
        return torch.cat(features).double().numpy()

    @torch.inference_mode()
    def _classify_features(self, features: np.ndarray) -> np.ndarray:
        """Return log-probabilities [row, class] under equal priors, for the classes that have examples."""
        chunk_size = max(1, _MAX_CHUNK_ELEMENTS // max(features.shape[1], len(self.classes_)))
        chunks = (features[None, start : start + chunk_size] for start in range(0, len(features), chunk_size))
        # The copy is writable and has positive strides, as PyTorch requires.
        return np.concatenate(
            [self._predictive.classify_features(torch.from_numpy(chunk.copy()))[0][0] for chunk in chunks]
        )

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Return the log-probabilities of the queries `X`, of shape [query, class], ordered as `classes_`."""
        check_is_fitted(self)
        has_examples = self.class_count_ > 0
        if self._learner is None:
            names = TableNames("the queries", self._column_names, X.index if hasattr(X, "iloc") else None)
            X = validate_queries(self, self._align_columns(X))
            X, _ = impute_table(X, names, reference=self._imputed_examples)
        if self.run is None:
            class_log_probs = self._classify_features(self._extract_features(X))
        else:
            order = np.searchsorted(
                self.posterior_.classes, convert_labels_to_strings(self.classes_[has_examples])
            )
            class_log_probs = self.posterior_.log_predict(X).double().cpu().numpy()[:, order]
        log_probs = np.full((len(class_log_probs), len(has_examples)), -np.inf)
        log_probs[:, has_examples] = log_softmax(class_log_probs + self._log_prior, 1)
        return log_probs

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probabilities of the queries `X`, of shape [query, class], ordered as `classes_`."""
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable label of each query in `X`, of shape [query]."""
        indices = self.predict_proba(X).argmax(1)
        return self.classes_[indices]
