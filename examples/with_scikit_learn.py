"""Classify the wine data set from two examples per class. Usage: python examples/with_scikit_learn.py"""

from sklearn.datasets import load_wine
from sklearn.model_selection import train_test_split

from ppl_meta.sklearn import FewShotClassifier


def main():
    features, labels = load_wine(return_X_y=True)
    X, X_test, y, y_test = train_test_split(features, labels, train_size=6, stratify=labels, random_state=0)
    classifier = FewShotClassifier().fit(X, y)
    print(classifier.score(X_test, y_test), classifier.predict_proba(X_test[:1]))


if __name__ == "__main__":
    main()
