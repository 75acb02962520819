"""`sweep`, from Python and from the command line."""

import json

import numpy as np
import pytest
import sweep_priors

import ppl_meta as pm
from tests.helpers import get_cli_error, invoke_cli
from tests.studies.helpers import SHORT_TRAINING, interrupt_training

pytestmark = pytest.mark.usefixtures("short_evidence_fit")


def test_sweep_resumes_and_trains_only_new_variants(feature_dataset, tmp_path, monkeypatch):
    def sweep_over_priors(out, *priors):
        settings = SHORT_TRAINING | {"iterations": 3, "embedding": pm.IdentityEmbedding(learn=False)}
        return pm.sweep(None, {"prior": priors}, out, dataset=feature_dataset, settings=settings, episodes=2)

    expected = sweep_over_priors(None, "gaussian", "hierarchical")
    iterations = interrupt_training(monkeypatch, call_number=2)
    with pytest.raises(KeyboardInterrupt):
        sweep_over_priors(tmp_path, "gaussian")
    sweep_over_priors(tmp_path, "gaussian")
    resumed = sweep_over_priors(tmp_path, "gaussian", "hierarchical")
    assert iterations == [0, 1, 2] * 2
    assert [row | {"runs": []} for row in resumed.rows] == expected.rows


def test_compare_groups_sweep_runs_by_label(grid_sweep):
    rows, _ = grid_sweep
    directories = *rows[0]["runs"], *reversed(rows[1]["runs"])
    groups = json.loads(invoke_cli("compare", *directories, "--episodes", 2, "--json").stdout)["groups"]
    assert [(group["label"], group["seeds"]) for group in groups] == [
        (rows[0]["label"], [0, 1]),
        (rows[1]["label"], [1, 0]),
    ]


def test_example_evaluates_best_variant(feature_dataset, capsys, tmp_path):
    path, split = tmp_path / "features.npz", feature_dataset.train
    np.savez(
        path, features=split.images(slice(None)).flatten(1), labels=np.arange(len(split.classes)).repeat(8)
    )
    run = pm.train_method(None, None, None, SHORT_TRAINING | {"ways": 3}, data=path)
    sweep_priors.main(run, tmp_path, settings=SHORT_TRAINING, episodes=2)
    output = capsys.readouterr().out
    assert "StudentTPrior(df=8.0, scale=1.0)" in output
    assert "accuracy" in output.splitlines()[-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--vary", "prior=gaussian,studnet-t"], "Did you mean 'student-t'"),
        (["--vary", "prior"], "key=a,b"),
        (["--vary", "embedding.latent=8,16"], "--end-to-end"),
        (["--vary", "seed=0,1"], "--seeds"),
        (["--vary", "prior=student-t", "--set", "guide=conjugate"], "No combination"),
        ([f"--vary=k{key}=1,2,3,4" for key in range(20)], "at most 1000"),
    ],
)
def test_invalid_option_fails_before_writing_files(options, message, abpml_run_directory, tmp_path):
    assert message in get_cli_error("sweep", abpml_run_directory, *options, "--out", tmp_path / "out")
    assert not list(tmp_path.iterdir())
