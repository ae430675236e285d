"""The manual stays true: its examples run, its links lead somewhere, and its messages exist."""

import ast
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

import gpuprof_ext as gp
from tests.support import perfetto
from tests.support.notebooks import execute, text_of

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLES = {
    f"{page.name}-{number}": example
    for page in PAGES
    for number, example in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example_runs(name, tmp_path):
    if "import torch" in EXAMPLES[name]:
        pytest.importorskip("torch")
    shutil.copytree(ROOT / "notebooks" / "recordings", tmp_path / "notebooks" / "recordings")
    done = subprocess.run(
        [sys.executable, "-c", EXAMPLES[name]], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, section in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if section:
            headings = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.MULTILINE)
            assert section in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_readme_lists_every_page():
    listed = set(re.findall(r"\]\(([^)#]*)", PAGES[0].read_text()))
    assert {page.relative_to(ROOT).as_posix() for page in PAGES[1:]} - listed == set()


@pytest.mark.parametrize(
    ("page", "notebook"), [("walkthrough", "slow_training"), ("recipes/out-of-memory", "memory")]
)
def test_quoted_output_is_from_the_notebook(page, notebook):
    cells = nbformat.read(ROOT / "notebooks" / f"{notebook}.ipynb", as_version=4).cells
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    shown = "\n".join(
        output.get("text") or output.get("data", {}).get("text/plain", "") for output in outputs
    )
    blocks = re.findall(r"```text\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text(), re.DOTALL)
    assert blocks
    assert [line for line in "".join(blocks).splitlines() if line not in shown] == []


def test_the_slow_notebooks_first_report_names_all_six_faults():
    cells = nbformat.read(ROOT / "notebooks" / "slow_training.ipynb", as_version=4).cells
    report = next(cell for cell in cells if cell.get("outputs")).outputs[0].data
    faults = [found[1] for cell in cells if (found := re.match(r"## ([a-z-]+)\n", cell.source))]
    assert len(faults) == 6
    assert [rule for rule in faults if f"{rule}, about" not in report["text/plain"]] == []
    assert "<svg" in report["text/html"] or "<img" in report["text/html"]


def test_option_reference_is_current():
    writer = runpy.run_path(str(ROOT / "scripts" / "write_options.py"))
    assert writer["PAGE"].read_text() == writer["page"](), "run scripts/write_options.py"


def test_quoted_messages_of_tracing_are_real():
    trees = (ast.parse(path.read_text()) for path in (ROOT / "gpuprof_ext" / "capture").rglob("*.py"))
    texts = [str(node.value) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    of_tracing, _ = (ROOT / "docs" / "messages.md").read_text().split("\n## Files\n")
    quoted = re.findall(r"^\| (?!Message)(.+?) \|", of_tracing, re.MULTILINE)
    assert len(quoted) > 20
    assert [message for message in quoted if not any(message in text for text in texts)] == []


def test_tour_without_a_gpu_shows_the_recording_as_one(tmp_path):
    shutil.copytree(ROOT / "notebooks", tmp_path, dirs_exist_ok=True)
    cells = execute(tmp_path / "tour.ipynb", tmp_path, {"CUDA_VISIBLE_DEVICES": ""}).cells
    shown = "\n".join(text_of(cell) for cell in cells if "outputs" in cell)
    assert "Not traced: " in shown
    assert "A recording" in shown
    assert "NVIDIA H100" in shown
    assert "<script" in (tmp_path / "report.html").read_text()
    summary, found = gp.load(tmp_path / "run.json.gz").summary(), perfetto.imported(tmp_path / "run.json.gz")
    assert (found["kernels"], found["errors"]) == (summary.kernels, {})
    assert found["flows"] == summary.kernels + summary.memcpys + summary.memsets > 1000


@pytest.mark.parametrize("name", ["memory", "slow_training"])
def test_notebooks_that_need_a_gpu_keep_their_outputs(name):
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)
    nbformat.validate(notebook)
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
