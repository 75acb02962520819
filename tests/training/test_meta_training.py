import pytest

from ppl_meta import (
    evaluate,
    load_run,
    meta_train,
)
from ppl_meta.training.run_directory import BEST_CHECKPOINT_FILE, LAST_CHECKPOINT_FILE
from tests.helpers import (
    TINY_TRAINING_SETTINGS,
    assert_identical,
    clone_state,
    create_tiny_learner,
    create_toy_dataset,
    disable_optimizer,
)

DATASET = create_toy_dataset()


def test_run_lowers_loss_and_reloads_best_weights(tmp_path):
    with disable_optimizer():
        before = evaluate(
            meta_train(create_tiny_learner(), DATASET, iterations=5, **TINY_TRAINING_SETTINGS).learner,
            DATASET.train,
            50,
        )
    run = meta_train(
        create_tiny_learner(),
        DATASET,
        tmp_path / "run",
        iterations=60,
        validate_every=10,
        learning_rate=0.01,
        **TINY_TRAINING_SETTINGS,
    )
    after = evaluate(run.learner, DATASET.train, 50)
    assert after.nll < 0.75 * before.nll and after.shape.ways == 3

    (tmp_path / "run").rename(tmp_path / "moved")
    loaded = load_run(tmp_path / "moved", device="cpu")
    assert_identical(clone_state(loaded.learner), clone_state(run.learner))
    assert loaded.history == run.history
    accuracies = [record["val_accuracy"] for record in run.history if "val_accuracy" in record]
    assert len(accuracies) == 6 and evaluate(
        loaded.learner, DATASET.val, 4, queries=2, seed=1
    ).accuracy == max(accuracies)
    assert {path.name for path in (tmp_path / "moved").iterdir()} - {".lock"} == {
        "config.json",
        "metrics.jsonl",
        BEST_CHECKPOINT_FILE,
        LAST_CHECKPOINT_FILE,
    }


def test_metrics_are_sent_to_callback_and_tensorboard(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    records = []
    run = meta_train(
        create_tiny_learner(),
        DATASET,
        tmp_path,
        iterations=4,
        validate_every=2,
        callback=records.append,
        tensorboard=True,
        **TINY_TRAINING_SETTINGS,
    )
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("val_nll")
    assert records == run.history and [event.step for event in events] == [2, 4]
    assert [event.value for event in events] == pytest.approx([record["val_nll"] for record in records])
