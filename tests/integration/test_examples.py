"""The examples and experiments run, and the docs show the examples as they are."""

import ast
import importlib
import json
import re
from functools import partial
from pathlib import Path

import benchmark_e3bm
import numpy as np
import pretrained
import pytest
from click.testing import CliRunner

import ppl_meta as pm
from tests.helpers import TINY_CLI_OPTIONS, disable_optimizer, invoke_cli, write_class_directories

ROOT = Path(__file__).parents[2]
TRAINING_EXAMPLES = ["horseshoe", "new_prior_and_guide", "pyro_pair", "quick_start", "watch_training"]


def test_every_example_is_run():
    assert {path.stem for path in (ROOT / "examples").glob("*.py")} == {
        *TRAINING_EXAMPLES,
        "posterior_in_arviz",
        "classify_photos",
        "sweep_priors",  # in tests/studies/test_sweeps.py
        "label_and_export",
        "own_features",
        "own_hyperprior",  # in tests/models/hyperpriors/test_base.py
        "with_scikit_learn",
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", TRAINING_EXAMPLES)
def test_training_example_beats_its_untrained_learner(name, capsys, monkeypatch):
    example = importlib.import_module(name)
    monkeypatch.setattr(pm, "meta_train", partial(pm.meta_train, tasks=2, validation_episodes=2))

    def measure_accuracy(iterations):
        example.main(iterations, episodes=20)
        return float(re.search(r"accuracy ([\d.]+)%", capsys.readouterr().out)[1])

    trained = measure_accuracy(24)
    monkeypatch.setattr(example, "check_part", lambda *parts, **options: None, raising=False)
    with disable_optimizer():
        assert trained > measure_accuracy(4) + 5


@pytest.mark.filterwarnings("ignore")
def test_arviz_example(tmp_path, capsys):
    invoke_cli(
        "train", *TINY_CLI_OPTIONS, "--method", "bayes-prototypes", "--iterations", 1, "--out", tmp_path
    )
    importlib.import_module("posterior_in_arviz").main(tmp_path)
    assert "elpd_loo" in capsys.readouterr().out and (tmp_path / "forest.png").exists()


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda page: page.name
)
def test_code_in_the_docs_comes_from_the_examples(page):
    lines = "\n".join(
        line.strip() for path in (ROOT / "examples").glob("*.py") for line in path.read_text().splitlines()
    )
    text = page.read_text()
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        for paragraph in re.split(r"\n\n+", block.strip()):
            assert "\n".join(line.strip() for line in paragraph.splitlines()) in lines


def test_features_example(capsys):
    importlib.import_module("own_features").main(iterations=2)
    assert ast.literal_eval(capsys.readouterr().out.splitlines()[-1]) == ["ant", "bee", "cat"]


def test_scikit_learn_example(capsys):
    importlib.import_module("with_scikit_learn").main()
    assert float(capsys.readouterr().out.split()[0]) > 0.75


@pytest.mark.slow
def test_label_and_export_example(tmp_path, capsys):
    importlib.import_module("label_and_export").main(tmp_path / "digits.onnx")
    assert float(capsys.readouterr().out.split()[-1]) > 0.75


@pytest.mark.slow
def test_active_learning_experiment(tmp_path, monkeypatch):
    script = importlib.import_module("active_learning")
    monkeypatch.setattr(script, "TIMED_REQUESTS", [(300, 5)])
    rng, labels = np.random.default_rng(0), np.arange(30).repeat(30)
    features = (0.7 * rng.normal(size=(30, 40))[labels] + rng.normal(size=(900, 40))).astype(np.float32)
    splits = np.array(["train", "val", "test"]).repeat(300)
    np.savez(tmp_path / "toy.npz", features=features, labels=labels, split=splits)
    arguments = [str(tmp_path / "toy.npz"), "--tasks", "3", "--figure", str(tmp_path / "curves.png")]
    output = CliRunner().invoke(script.main, arguments, catch_exceptions=False).stdout
    accuracies = [float(value) for value in re.findall(r"equal \| \d+ \| ([\d.]+)", output)]
    assert len(accuracies) == 6 and accuracies[2] > accuracies[0]
    assert (tmp_path / "curves.png").exists()


def test_photo_example(tmp_path, capsys, hub):
    photos = write_class_directories(tmp_path / "photos", ["ant", "bee"], each=2)
    importlib.import_module("classify_photos").main(photos, photos / "bee", tmp_path / "posterior")
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()] == ["bee", "bee"]


def test_pretrained_experiment(small_model):
    command = f"--encoder {small_model[0]} --dataset glyphs --episodes 20"
    output = CliRunner().invoke(pretrained.main, command, catch_exceptions=False).stdout
    matches = re.findall(r"accuracy ([\d.]+)%.*\n  nearest class mean ([\d.]+)%; ours (\S+)%", output)
    one_shot, five_shots = ([float(number) for number in row] for row in matches)
    assert 30 < one_shot[1] < five_shots[1]
    for accuracy, nearest, gain in (one_shot, five_shots):
        assert accuracy - nearest == pytest.approx(gain, abs=0.02)


def test_e3bm_benchmark_agrees_with_its_plain_loops():
    result = CliRunner().invoke(
        benchmark_e3bm.main, "--quick --repeats 1 --device cpu", catch_exceptions=False
    )
    assert [list(row["peers"]) for row in json.loads(result.stdout)] == [["plain loop"], ["plain loop"], []]
