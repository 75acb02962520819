"""`Posterior.predict` and `Posterior.update`."""

import json
import shutil

import pytest
import torch

import ppl_meta as pm
from ppl_meta import DivergenceError, InnerLoop, InputError, meta_train
from ppl_meta.calibration.temperature import Calibration
from tests.helpers import (
    TINY_TRAINING_SETTINGS,
    TOY_IMAGE_SHAPE,
    assert_identical,
    build_float64_learner,
    create_generator,
    create_tiny_learner,
    create_toy_dataset,
    create_toy_split,
    get_cli_error,
    invoke_cli,
    write_class_directories,
)
from tests.learners.helpers import EPISODE, LABELS, QUERY, SUPPORT

IMAGES = create_toy_split(counts=(4,) * 4).images(slice(None)).double()
IMAGE_LABELS = [name for name in "dbca" for _ in range(4)]
FIRST_ROWS, SECOND_ROWS, THIRD_ROWS = [0, 4], [5, 6, 8, 0], [12]  # more shots, new classes, and a duplicate


def create_generative_learner():
    parts = {"prior": pm.GaussianPrior(), "guide": pm.ConjugateGuide(), "likelihood": pm.Generative()}
    return build_float64_learner(inner=pm.InnerLoop(steps=0), **parts)


def add_default_calibration(learner):
    learner.calibration = Calibration()
    return learner.build(TOY_IMAGE_SHAPE).double()


def select_examples(rows):
    return IMAGES[rows], [IMAGE_LABELS[row] for row in rows]


def test_posterior_is_unaffected_by_further_training():
    learner = create_tiny_learner()
    posterior = learner.adapt(SUPPORT, LABELS)
    before = posterior.predict(QUERY)
    meta_train(learner, create_toy_dataset(), iterations=2, **TINY_TRAINING_SETTINGS)
    assert_identical(posterior.predict(QUERY), before)
    assert not torch.equal(learner.adapt(SUPPORT, LABELS).predict(QUERY), before)


def test_predict_raises_on_task_axis_mismatch():
    with pytest.raises(InputError, match="no task axis"):
        create_tiny_learner().adapt(SUPPORT, LABELS).predict(EPISODE.query)


def test_predict_raises_on_divergence():
    images = torch.rand(6, *TOY_IMAGE_SHAPE, generator=create_generator(0))
    with pytest.raises(DivergenceError, match=r"inner\.rate"):
        create_tiny_learner(inner=InnerLoop(steps=5, rate=1e20)).adapt(images, LABELS).predict(images)


@pytest.mark.parametrize(
    ("create_learner", "is_saved"),
    [
        (create_generative_learner, True),
        (lambda: pm.ProtoNet(pm.Conv4(6)), True),
        (build_float64_learner, False),
    ],
    ids=["generative", "protonet", "abpml"],
)
def test_update_matches_adapting_to_all_examples(create_learner, is_saved, tmp_path):
    learner = add_default_calibration(create_learner())
    expected, first = (
        learner.adapt(*select_examples(FIRST_ROWS + SECOND_ROWS + THIRD_ROWS)),
        learner.adapt(*select_examples(FIRST_ROWS)),
    )
    before = first.predict(IMAGES)
    with torch.no_grad():  # a posterior keeps the weights and the calibration from its creation
        next(learner.parameters()).add_(1)
    learner.calibration = None
    posterior = first.update(*select_examples(SECOND_ROWS))
    if is_saved:
        pm.save_posterior(posterior, tmp_path / "kept")
        posterior = pm.load_posterior(tmp_path / "kept")
    posterior = posterior.update(IMAGES[THIRD_ROWS], "a")
    assert posterior.classes == expected.classes == tuple("abcd")
    queries = torch.cat([IMAGES, IMAGES.sort().values])  # the second half has another texture
    torch.testing.assert_close(
        posterior.predict_with_novelty(queries), expected.predict_with_novelty(queries)
    )
    assert_identical(first.predict(IMAGES), before)


def test_update_raises_if_stored_posterior_has_no_examples(tmp_path):
    pm.save_posterior(build_float64_learner().adapt(*select_examples(FIRST_ROWS)), tmp_path / "kept")
    with pytest.raises(pm.InputError, match="needs its old images"):
        pm.load_posterior(tmp_path / "kept").update(*select_examples(SECOND_ROWS))


def test_update_matches_labels_as_strings_and_warns_on_conflicts(caplog):
    images = IMAGES[FIRST_ROWS].clone()
    posterior = create_generative_learner().adapt(images, [7, 10])
    images.zero_()
    assert posterior.update(IMAGES[[1]], ["7"]).classes == (7, 10) and not caplog.text
    assert posterior.update(IMAGES[[0]], ["cat"]).classes == ("10", "7", "cat")
    assert "1 of the new examples are identical" in caplog.text


def test_cli_update_overwrites_the_posterior_atomically(tmp_path, small_model):
    old_directory, new_directory = (
        write_class_directories(tmp_path / "old", "ac", each=2),
        write_class_directories(tmp_path / "more", "b", each=3),
    )
    posterior_path, encoder = tmp_path / "kept", ("--encoder", small_model[0])
    invoke_cli("predict", *encoder, "--support", old_directory, "--save", posterior_path)
    before, update_command = (
        posterior_path.read_bytes(),
        ("predict", "--posterior", posterior_path, "--support", new_directory, "--save", posterior_path),
    )
    (new_directory / "b" / "broken.png").write_text("not an image")
    assert "broken.png" in get_cli_error(*update_command) and posterior_path.read_bytes() == before
    (new_directory / "b" / "broken.png").unlink()
    invoke_cli(*update_command)
    shutil.copytree(new_directory, old_directory, dirs_exist_ok=True)
    updated, expected_rows = (
        [
            [*row["probabilities"].values(), row["novelty"]]
            for row in json.loads(invoke_cli("predict", *source, old_directory, "--json").stdout)
        ]
        for source in (("--posterior", posterior_path), (*encoder, "--support", old_directory))
    )
    torch.testing.assert_close(updated, expected_rows, atol=1e-4, rtol=0)
