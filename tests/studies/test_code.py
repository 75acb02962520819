"""User code is part of a job's cache key."""

import ppl_meta as pm
from ppl_meta.studies import Row
from ppl_meta.studies.budgets import create_row_job
from ppl_meta.studies.jobs import DatasetHandle


def test_editing_user_code_changes_run_directory(tmp_path):
    path, glyphs = tmp_path / "custom.py", DatasetHandle(pm.load_dataset, pm.load_dataset("glyphs"))
    row = Row("custom", "bayes-prototypes", "glyphs", settings={"prior": f"{path}:CustomPrior"})
    directories = []
    for body in ("pass", "pass", "changed = True"):
        path.write_text(f"import ppl_meta\nclass CustomPrior(ppl_meta.GaussianPrior):\n    {body}\n")
        directories.append(create_row_job(row, glyphs, "short", {}, 0, tmp_path).output_directory)
    assert directories[0] == directories[1] != directories[2]
