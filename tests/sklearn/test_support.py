import numpy as np
import pytest
from sklearn.datasets import load_wine

from ppl_meta.sklearn import FewShotClassifier, support


def test_duplicate_rows_of_discrete_features_are_kept():
    answers = np.repeat([0, 1, 0, 1], [18, 2, 2, 18])[:, None]
    model = FewShotClassifier().fit(answers, np.repeat(["no", "yes"], 20))
    assert model.predict_proba([[1]])[0, 1] == pytest.approx(0.9, abs=0.08)


def test_size_limit_applies_to_the_smaller_axis(monkeypatch):
    monkeypatch.setattr(support, "MAX_GRAM_SIZE", 10)
    features, labels = load_wine(return_X_y=True)
    FewShotClassifier().fit(features[::20], labels[::20])
    FewShotClassifier().fit(features[:, :10], labels)
    with pytest.raises(ValueError, match="178 examples of 13 features"):
        FewShotClassifier().fit(features, labels)
