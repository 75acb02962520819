"""Feature columns are matched by name wherever a table enters."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import ppl_meta as pm
from ppl_meta.sklearn import FewShotClassifier
from tests.helpers import TINY_TRAINING_SETTINGS, assert_identical

LABELS = np.repeat(np.arange(12), 10)
COLUMNS = ["mass", "length", "width", "time"]
SHUFFLED = ["time", "mass", "width", "length"]
SUPPORT_ROWS = np.arange(0, 30, 2)


def make_table(columns=COLUMNS):
    """Columns differ in scale, and the last has an offset that the framing must subtract."""
    generator = np.random.default_rng(0)
    values = generator.normal(size=(12, 4))[LABELS] + 0.1 * generator.normal(size=(len(LABELS), 4))
    return pd.DataFrame(values * [1, 10, 100, 1] + [0, 0, 0, 1e9], columns=columns)


TABLE = make_table()
SUPPORT, SUPPORT_LABELS, QUERIES = TABLE.iloc[SUPPORT_ROWS], LABELS[SUPPORT_ROWS], TABLE.iloc[1:30:2]


def train_run(table, output_directory=None, iterations=2, **options):
    dataset = pm.dataset_from_features(table, LABELS)
    return pm.meta_train(
        pm.ProtoNet(), dataset, output_directory, iterations=iterations, **TINY_TRAINING_SETTINGS, **options
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return pm.load_run(train_run(TABLE, tmp_path_factory.mktemp("named") / "run").path, device="cpu")


@pytest.fixture(scope="module")
def expected(run):
    probabilities = run.learner.adapt(SUPPORT.to_numpy(), SUPPORT_LABELS).predict(QUERIES.to_numpy())
    assert probabilities.argmax(1).tolist() == LABELS[1:30:2].tolist()
    return probabilities


@pytest.mark.parametrize(
    "convert",
    [
        lambda table: table,
        lambda table: pa.Table.from_pandas(table, preserve_index=False),
        lambda table: [row for _, row in table.iterrows()],
    ],
    ids=["data frame", "arrow table", "list of series"],
)
def test_adapt_and_predict_match_reordered_columns(run, expected, convert):
    posterior = run.learner.adapt(convert(SUPPORT[SHUFFLED]), SUPPORT_LABELS)
    assert_identical(posterior.predict(convert(QUERIES[COLUMNS[::-1]])), expected)


def test_batch_of_data_frames_is_matched_per_task(run):
    posterior = run.learner.adapt([SUPPORT, SUPPORT[SHUFFLED]], [SUPPORT_LABELS] * 2)
    first, second = posterior.predict([QUERIES[COLUMNS[::-1]], QUERIES])
    assert (first - second).abs().max() < 1e-6


@pytest.mark.parametrize("columns", [COLUMNS, range(4)])
def test_saved_posterior_keeps_support_names_when_run_has_none(columns, tmp_path):
    table = make_table(columns)
    learner = train_run(table.to_numpy()).learner
    posterior = learner.adapt(table.iloc[SUPPORT_ROWS], SUPPORT_LABELS)
    pm.save_posterior(posterior, tmp_path / "posterior")
    loaded = pm.load_posterior(tmp_path / "posterior", device="cpu")
    assert_identical(loaded.predict(table.iloc[:, ::-1]), posterior.predict(table.to_numpy()))
    assert learner.adapt(table.iloc[SUPPORT_ROWS].to_numpy(), SUPPORT_LABELS).feature_names == ()


def test_update_and_conformal_calibration_match_reordered_columns(run):
    posterior = run.learner.adapt(SUPPORT, SUPPORT_LABELS)
    ordered, shuffled = (posterior.update(TABLE[names][30:33], 3) for names in (COLUMNS, SHUFFLED))
    assert_identical(shuffled.predict(TABLE[SHUFFLED]), ordered.predict(TABLE))
    ordered, shuffled = (
        pm.at_error_rate(posterior, 0.2, QUERIES[names], LABELS[1:30:2]) for names in (COLUMNS, SHUFFLED)
    )
    assert_identical(shuffled.thresholds, ordered.thresholds)
    assert pm.at_error_rate(posterior, 0.4).predict_or_abstain(QUERIES[SHUFFLED]) == [*LABELS[1:30:2]]


def test_evaluation_and_diagnostics_match_reordered_columns(run):
    splits = [pm.dataset_from_features(TABLE[names], LABELS).test for names in (COLUMNS, SHUFFLED)]
    assert_identical(*(pm.evaluate(run.learner, split, 4).log_probs for split in splits))
    shape = pm.EpisodeShape(3, 1, 2)
    predictions = [pm.diagnostics.collect_predictions(run.learner, split, shape, 4) for split in splits]
    assert_identical(*(prediction["clean"].log_probs for prediction in predictions))


def test_init_matches_reordered_columns(run):
    ordered, shuffled = (train_run(TABLE[names], init=run.path) for names in (COLUMNS, SHUFFLED))
    assert_identical(shuffled.learner.state_dict(), ordered.learner.state_dict())
    assert shuffled.config.data.framing == run.config.data.framing


def test_resume_matches_reordered_columns_and_refuses_swapped_names(tmp_path):
    results = []
    for name, columns in (("ordered", COLUMNS), ("shuffled", SHUFFLED)):
        train_run(TABLE, tmp_path / name)
        results.append(train_run(TABLE[columns], tmp_path / name, 3, resume=True).learner.state_dict())
    assert_identical(*results)
    with pytest.raises(pm.InputError, match="not those that it was trained on"):
        train_run(make_table(SHUFFLED), tmp_path / "ordered", 4, resume=True)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE.rename(columns={"mass": "weight"}), "missing 'mass'; unexpected 'weight'"),
        (TABLE.drop(columns="width"), "missing 'width'"),
        (TABLE.assign(species="cat"), "unexpected 'species'"),
        (TABLE[[*COLUMNS, "mass"]], "duplicate names 'mass'"),
    ],
)
def test_other_columns_are_refused_by_name(run, table, message):
    with pytest.raises(pm.InputError, match=message):
        run.learner.adapt(table, LABELS)
    with pytest.raises(pm.InputError, match=message):
        run.learner.adapt(SUPPORT, SUPPORT_LABELS).predict(table)


def test_evaluation_refuses_other_columns_by_name(run):
    dataset = pm.dataset_from_features(TABLE.rename(columns={"mass": "weight"}), LABELS)
    with pytest.raises(pm.InputError, match="missing 'mass'; unexpected 'weight'"):
        pm.evaluate(run.learner, dataset.test, 2)


def test_classifier_matches_reordered_columns(run, expected):
    classifier = FewShotClassifier(run=run).fit(SUPPORT[SHUFFLED], SUPPORT_LABELS)
    np.testing.assert_allclose(classifier.predict_proba(QUERIES[COLUMNS[::-1]]), expected, atol=1e-6)
    table = make_table(range(4))
    classifier = FewShotClassifier().fit(table.iloc[SUPPORT_ROWS], SUPPORT_LABELS)
    np.testing.assert_array_equal(
        classifier.predict_proba(table.iloc[:, ::-1]), classifier.predict_proba(table)
    )
    with pytest.raises(ValueError, match="feature names should match"):
        FewShotClassifier().fit(SUPPORT, SUPPORT_LABELS).predict(QUERIES[SHUFFLED])
