"""Notebooks that are run without a browser keep the static report, with its picture."""

import subprocess
import sys

import nbformat
import pytest
from playwright.sync_api import expect

from tests.support.viewer.browser import ROOT, new_page

pytestmark = pytest.mark.browser

# Large enough for the report to replace a placeholder, which both tools must follow.
SOURCE = f"""import sys; sys.path.insert(0, {str(ROOT)!r})
from gpuprof_ext import Trace
from tests.support.viewer.traces import crowd
Trace(crowd(300_000, streams=64)).show()"""


def run(*words):
    subprocess.run([sys.executable, "-m", *words], check=True)


@pytest.mark.parametrize("tool", ["nbconvert", "papermill"])
def test_the_picture_stays_and_little_else(tool, browser, tmp_path):
    notebook, path = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(SOURCE)]), tmp_path / "a.ipynb"
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(notebook, path)
    run(tool, *(["--to=notebook", "--execute", "--inplace"] if tool == "nbconvert" else [path]), path)
    assert path.stat().st_size < 300_000
    report, _ = nbformat.read(path, as_version=4).cells[0].outputs
    assert "<img" in report.data["text/html"]
    if tool == "nbconvert":
        run(tool, "--to=html", path)
        page = new_page(browser)
        page.goto((tmp_path / "a.html").as_uri())
        expect(page.locator(".gpuprof-report")).to_contain_text("150,000 kernels")
        expect(page.locator(".gpuprof-report img")).to_be_visible()
        page.context.close()
