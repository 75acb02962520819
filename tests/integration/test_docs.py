"""Check the manual's links, code references, settings tables and tutorial."""

import ast
import json
import re
import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md")), *sorted(DOCS.glob("*.ipynb"))]


def read_prose(page):
    text = page.read_text("utf-8")
    if page.suffix == ".ipynb":
        cells = json.loads(text)["cells"]
        text = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    return re.sub(r"```.*?```", "", text, flags=re.DOTALL)


def find_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_prose(page)):
        target = page.parent / (path or page.name)
        if not target.exists() or (anchor and anchor not in find_anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert not broken


def find_definitions(path):
    """Return the names of the functions and classes in `path`, and of each method as `Class.method`."""
    kinds = ast.FunctionDef, ast.ClassDef
    nodes = [node for node in ast.parse(path.read_text("utf-8")).body if isinstance(node, kinds)]
    methods = {
        f"{node.name}.{member.name}" for node in nodes for member in node.body if isinstance(member, kinds)
    }
    return {node.name for node in nodes} | methods


def test_functions_in_episode_walkthrough_exist():
    text = read_prose(DOCS / "architecture.md").partition("## One episode through the code")[2]
    references = re.findall(r"`([\w.]+)`(?: \||\s+in)\s+\[[^]]+\]\((\.\./[^)]+)\)", text)
    assert len(references) == text.count(".py)") > 30, "a file is linked without a function before it"
    assert [(name, path) for name, path in references if name not in find_definitions(DOCS / path)] == []


def test_paths_in_architecture_exist():
    paths = re.findall(
        r"`([\w.]+/[\w./-]*|\w+\.py)`", read_prose(DOCS / "architecture.md").partition("## Tests")[0]
    )
    bases = ROOT, ROOT / "ppl_meta", ROOT / "ppl_meta" / "learners"
    assert len(paths) > 25
    assert [path for path in paths if not any((base / path).exists() for base in bases)] == []


@pytest.fixture(scope="module")
def generated_reference():
    hooks = runpy.run_path(str(ROOT / "scripts" / "site_pages.py"))
    return hooks["fill_settings_tables"](read_prose(DOCS / "reference.md"), hooks["load_package"]())


def find_settings(text):
    """Return (name, default, description) for each row of the generated tables in `text`."""
    tables = "".join(re.findall(r"<!-- settings: .*?<!-- end -->", text, re.DOTALL))
    return re.findall(r"^\| `([\w.]+)` \| (.*?) \| (.*?) ?\|", tables, re.MULTILINE)


def test_stored_settings_match_the_code(generated_reference):
    actual = {row[:2] for row in find_settings(read_prose(DOCS / "reference.md"))}
    expected = {row[:2] for row in find_settings(generated_reference)}
    assert {("shots", "`1`"), ("prior.df", "`4.0`"), ("class_share", "`0.33`")} <= expected
    assert actual == expected, "Run `python scripts/site_pages.py` to update docs/reference.md."


def test_every_setting_has_a_description(generated_reference):
    assert [name for name, _, description in find_settings(generated_reference) if not description] == []


TUTORIAL = json.loads((DOCS / "tutorial.ipynb").read_text("utf-8"))
CODE_CELLS = [cell for cell in TUTORIAL["cells"] if cell["cell_type"] == "code"]


def test_tutorial_has_no_stored_outputs():
    assert CODE_CELLS and not any(cell["outputs"] or cell["execution_count"] for cell in CODE_CELLS)


@pytest.mark.slow
def test_tutorial_runs_on_glyphs_with_tiny_budget(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(plt, "show", lambda: None)
    plt.switch_backend("agg")
    namespace = {"__name__": "tutorial"}
    for cell in CODE_CELLS:
        first_line, *other_lines = cell["source"]
        if first_line.startswith("%%writefile"):
            Path(first_line.split()[1]).write_text("".join(other_lines), "utf-8")
            continue
        exec(compile("".join(cell["source"]), f"tutorial.ipynb, cell {cell['id']}", "exec"), namespace)
        plt.close("all")
        if "parameters" in cell["metadata"].get("tags", ()):
            namespace |= {"dataset_name": "glyphs", "width": 4, "episodes": 10}
            namespace |= {"encoder_updates": 2, "model_updates": 2}

    assert [row["rank"] for row in namespace["sweep"].rows] == [1, 2]
    assert len(namespace["sensitivity"]) == 10 and namespace["sensitivity"]["prior"].notna().all()
    assert set(namespace["loo"].index) == {"Baseline", "Class scales"}
    assert (namespace["output_directory"] / "table" / "compare.tex").exists()
    assert namespace["export_error"] < 1e-4
