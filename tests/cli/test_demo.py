import json
from functools import partial

import pytest
from PIL import Image

import ppl_meta as pm
from ppl_meta import demo, diagnostics
from tests.helpers import disable_optimizer, invoke_cli


def test_demo_improves_accuracy_and_writes_figure_and_diagnostics(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs" / "demo").mkdir(parents=True)
    small_settings = {"embedding": {"latent": 8, "spread": 0.25}, "tasks": 2, "validation_episodes": 2}
    monkeypatch.setattr(
        demo, "_SETTINGS", demo._SETTINGS | small_settings
    )  # a small latent keeps diagnostics fast
    monkeypatch.setattr(diagnostics, "diagnose", partial(diagnostics.diagnose, nuts_draws=100))
    output = invoke_cli("demo", "--iterations", 40, "--episodes", 40).stdout
    before, after = (float(line.split("accuracy ")[1].split("%")[0]) for line in output.splitlines()[1:3])
    with disable_optimizer():
        untrained = pm.train_method(demo.DEMO_METHOD, "glyphs", settings=demo._SETTINGS | {"iterations": 10})
    baseline = pm.evaluate(untrained.learner, untrained.dataset.test, 40, queries=5).accuracy
    assert before == pytest.approx(100 * baseline, abs=0.2) and after > before + 5
    checks = json.loads((tmp_path / "runs" / "demo-2" / "summary.json").read_text())["posterior"]
    assert checks["importance"]["ess"] > 10 and checks["nuts"]["r_hat_max"] < 1.1
    assert 0.8 < checks["sbc"]["coverage_90"] < 0.97 and checks["loo"]["se"] > 0
    assert Image.open(tmp_path / "runs" / "demo-2" / "episode.png").width > 500
