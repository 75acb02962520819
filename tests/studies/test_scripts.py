"""The scripts in experiments/ that define an `Experiment`."""

import importlib
import itertools

import augmentation
import baselines
import e3bm
import headline
import pytest
import results_page
import torch
import variants
from click.testing import CliRunner
from PIL import Image

import ppl_meta as pm
from ppl_meta.studies import experiment, jobs, tables
from ppl_meta.training.methods import create_learner_from_settings, get_method_settings
from ppl_meta.training.specs import merge_settings
from tests.studies.helpers import invoke_smoke_budget, read_results

SMOKE_ROW_PATTERNS = {
    "sun_ways": ["*-way"],
    "headline": ["*Conv-4", "MAML*query statistics"],
    "diagnosis": ["ABPML", "Episode statistics"],
}
"""The rows to train in scripts whose other rows repeat the code paths of these, or of another script."""


@pytest.fixture(scope="module")
def shared_output_directory(tmp_path_factory):
    """Scripts that share an output directory reuse each other's runs."""
    return tmp_path_factory.mktemp("experiments")


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in results_page.SCRIPTS if name != "e3bm"])
def test_script_runs_with_smoke_budget(name, shared_output_directory):
    script = importlib.import_module(name).EXPERIMENT
    # The other data sets and shots would train the same methods on the same glyphs.
    dataset = "mini-imagenet" if name.endswith("table1") else script.rows[0].dataset
    options = (
        "--dataset",
        dataset,
        "--shots",
        script.rows[0].shots,
        *(f"--row={pattern}" for pattern in SMOKE_ROW_PATTERNS.get(name, ())),
    )
    output = invoke_smoke_budget(script.main, shared_output_directory, *options).stdout
    stem = shared_output_directory / f"{name}-smoke"
    results = tables.read_csv(stem.with_suffix(".csv"))
    assert results and not any(result["not_run"] for result in results), output
    for result in results:
        assert result["published"] in output
        assert result["transductive"] == any(
            fragment in result["label"]
            for fragment in ("uery statistics", "pisode statistics", "transductive", "SIB")
        )
    assert all(stem.with_suffix(suffix).stat().st_size > 3000 for suffix in (".png", ".pdf"))
    assert stem.with_suffix(".tex").read_text("utf-8").count(r"\textbf") == len(results)


@pytest.mark.parametrize("name", results_page.SCRIPTS)
def test_rows_are_unique_and_have_valid_settings(name):
    rows = importlib.import_module(name).EXPERIMENT.rows
    assert len({(row.label, row.column) for row in rows}) == len(rows)
    for row in rows:
        settings = row.resolve_settings()
        create_learner_from_settings(settings | ({"classes": 64} if "classes" in settings else {}))


@pytest.mark.parametrize("name", ["headline", "recipe"])
def test_recipe_scripts_train_default_model(name):
    priors = {
        row.resolve_settings()["prior"]
        for row in importlib.import_module(name).EXPERIMENT.rows
        if row.method == "joint-prototypes"
    }
    assert priors == {"two-covariance"}


def test_headline_minutes_select_recipe_and_abpml_first(tmp_path, monkeypatch):
    planned_jobs = []
    monkeypatch.setattr(experiment, "forecast_training_time", lambda jobs, _: planned_jobs.extend(jobs))
    invoke_smoke_budget(headline.main, tmp_path, "--minutes", 15, "--estimate")
    assert [job.method for job in planned_jobs] == ["joint-prototypes", "abpml", "abpml"]
    plan = invoke_smoke_budget(headline.main, tmp_path, "--minutes", 15, "--plan").stdout
    *_, last_line = lines = plan.splitlines()
    assert len(lines) == 1 + 4 and 10 < float(last_line.split()[-1]) <= 15


def test_e3bm_pairs_rows_with_base_learner_and_ablation(tmp_path, monkeypatch):
    call_numbers = itertools.count(1)

    def fake_evaluate(*_, **__):
        """Return a different accuracy on each call, because one update would leave all rows equal."""
        labels = (torch.arange(64) >= next(call_numbers) ** 2).long().view(4, 16)
        log_probs = torch.tensor([0.9, 0.1]).log().expand(4, 16, 2)
        return pm.Evaluation(log_probs, labels, pm.EpisodeShape(2, 1, 8), False)

    monkeypatch.setattr(jobs, "evaluate", fake_evaluate)
    monkeypatch.setattr(e3bm, "SCALES", e3bm.SCALES[:2])
    options = "--host maml --budget smoke --iterations 1"
    CliRunner().invoke(e3bm.main, f"{options} --out {tmp_path}", catch_exceptions=False)
    base_row, *e3bm_rows = rows = read_results(tmp_path)
    assert len({row["accuracy"] for row in rows}) == 5
    assert base_row["command"].endswith(f"e3bm.py {options}")
    for ablation_row, row in (e3bm_rows[:2], e3bm_rows[2:]):
        for key, reference in (("over_host", base_row), ("over_twin", ablation_row)):
            assert row[key] == pytest.approx(row["accuracy"] - reference["accuracy"], abs=1e-5)


def test_baselines_cpu_budget_applies_to_each_job(tmp_path, monkeypatch):
    planned_jobs = []
    monkeypatch.setattr(experiment, "load_dataset", lambda *_: pm.load_dataset("glyphs"))
    monkeypatch.setattr(experiment, "forecast_training_time", lambda jobs, _: planned_jobs.extend(jobs))
    CliRunner().invoke(baselines.main, f"--budget cpu --estimate --out {tmp_path}", catch_exceptions=False)
    settings = {job.method: job.settings for job in planned_jobs}
    assert settings.keys() == {row.method for row in baselines.ROWS} > baselines.CPU_BUDGET.keys()
    for method, overrides in baselines.CPU_BUDGET.items():
        assert merge_settings(settings[method], overrides) == settings[method]


def test_augmentation_shrink_overwrites_stale_copy_but_not_source(tmp_path):
    source, copy = tmp_path / "dogs", tmp_path / "augmentation-copy-20"
    for directory in (source / "pug", copy / "stale"):
        directory.mkdir(parents=True)
        Image.new("L", (50, 40), 200).save(directory / "0.jpg", "PNG")  # Stanford Dogs has such a file

    def invoke_shrink(data):
        return invoke_smoke_budget(augmentation.main, tmp_path, "--estimate", "--shrink", 20, "--data", data)

    assert "Shifts, shrunk to 20" in invoke_shrink(source).stdout
    assert "Pass the original" in invoke_shrink(copy).stderr
    (path,) = copy.rglob("*.jpg")
    with Image.open(path) as image:
        assert (path.parent.name, image.format, image.size) == ("pug", "JPEG", (20, 20))
        assert image.getpixel((9, 9)) == (200,) * 3


def test_variants_cover_every_part():
    settings_text = str(
        [(get_method_settings(row.method, "glyphs", row.settings), row.settings) for row in variants.ROWS]
    )
    names = [name for kind in ("priors", "guides", "likelihoods") for name in pm.available()[kind]]
    abpml_defaults, require_other_data = {"support", "harmonic", "plug-in"}, {"side-information"}
    assert {name for name in names if f"'{name}'" not in settings_text} == abpml_defaults | require_other_data


def test_results_page_is_up_to_date():
    text = results_page.PAGE.read_text(encoding="utf-8")
    assert results_page.fill_tables(results_page.add_missing_sections(text)) == text
    assert "| not run" not in text
