import pytest
import torch

from ppl_meta.training.run_directory import LAST_CHECKPOINT_FILE, RunDirectory
from tests.helpers import TINY_CLI_OPTIONS, assert_identical, get_cli_error, invoke_cli


def test_resume_extends_run_given_only_its_directory(run_directory, tmp_path):
    invoke_cli("train", *TINY_CLI_OPTIONS, "--set", "schedule=constant", "--iterations", 2, "--out", tmp_path)
    assert (
        invoke_cli("train", "--resume", "--iterations", 4, "--device", "cpu", "--out", tmp_path).exit_code
        == 0
    )
    assert_identical(
        RunDirectory(tmp_path).read_checkpoint(LAST_CHECKPOINT_FILE),
        RunDirectory(run_directory).read_checkpoint(LAST_CHECKPOINT_FILE),
    )


def test_incompatible_parts_give_one_line_error(tmp_path):
    options = (
        "--method",
        "bayes-prototypes",
        "--prior",
        "student-t",
        "--guide",
        "conjugate",
        "--out",
        tmp_path,
    )
    assert get_cli_error("train", *TINY_CLI_OPTIONS, *options).strip().endswith("automatic or attention.")


def test_resume_without_method_requires_existing_run(tmp_path):
    assert "not a run directory" in get_cli_error("train", "--resume", "--out", tmp_path)


def test_options_override_config_file_and_preset(tmp_path):
    text = 'iterations = 1\nways = 4\nshots = 2\nnormalisation = "query"\n[inner]\nsteps = 3\nrate = 0.02\n'
    (tmp_path / "settings.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    options = "--ways", 3, "--inner-steps", 2, "--set", "inner.adapt=head", "--set", "prior.held=true"
    invoke_cli(
        "train",
        *TINY_CLI_OPTIONS,
        "--config",
        tmp_path / "settings.toml",
        *options,
        "--out",
        tmp_path / "run",
    )
    config = RunDirectory(tmp_path / "run").read_config()
    assert (config.training["ways"], config.training["shots"]) == (3, 2)
    assert [config.learner["inner"][key] for key in ("steps", "rate", "adapt")] == [2, 0.02, "head"]
    assert config.learner["prior"] == {"name": "support", "held": True}
    assert "transductive" in invoke_cli("evaluate", tmp_path / "run", "--episodes", 2).stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--dataset omniglot --data no/such/path", "no/such/path does not exist"),
        ("--config no/such.toml", "no/such.toml"),
        ("--ways 1000", "need 1000 classes, but the train split has"),
        ("--shots 30", "has 24 images, but 30 shots and 2 queries need 32"),
        ("--method abpmll", "Did you mean 'abpml'"),
        ("--dataset omniglott", "Did you mean 'omniglot'"),
        ("--guide harmonik", "Did you mean 'harmonic'"),
        ("--set learning_rat=1", "Did you mean 'learning_rate'"),
        ("--set inner.rat=1", "Did you mean 'rate'"),
        ("--set inner.rate=-1", "greater than 0"),
        ("--set inner.rate=nan", "finite"),
        ("--set inner=3", "must be a name or a table"),
        ("--set normalisation=layer", "'pooled', 'support', 'query'"),
        ("--set rate", "key=value"),
        ("--iterations 0", "greater than or equal to 1"),
        ("--device tpu", "Unknown device"),
        pytest.param(
            "--device cuda",
            "no CUDA GPU",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="has a GPU"),
        ),
    ],
)
def test_invalid_option_gives_one_error_and_writes_nothing(tmp_path, options, message):
    assert message in get_cli_error("train", *TINY_CLI_OPTIONS, *options.split(), "--out", tmp_path / "run")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", [["train", *TINY_CLI_OPTIONS], ["demo"]])
def test_existing_run_is_not_modified(run_directory, command):
    before = {path: path.read_bytes() for path in run_directory.iterdir()}
    assert "already holds a run" in get_cli_error(*command, "--out", run_directory)
    assert {path: path.read_bytes() for path in run_directory.iterdir()} == before
