"""Running notebooks in a real kernel."""

import os
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient


def results_folder():
    """Where GPU tests leave what is worth keeping."""
    return Path(os.environ.get("GPUPROF_RESULTS") or tempfile.mkdtemp())


def run(notebook, folder, env=None, **options):
    client = NotebookClient(
        notebook, kernel_name="python3", timeout=240, record_timing=False, store_widget_state=False, **options
    )
    return client.execute(cwd=str(folder), env={**os.environ, **(env or {})})


def run_cells(*sources, folder, env=None, **options):
    """The executed cells."""
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    return run(nbformat.v4.new_notebook(cells=cells), folder, env, **options).cells


def execute(path, folder=None, env=None):
    """Run a notebook file, and save it among the results even if a cell fails."""
    notebook = nbformat.read(path, as_version=4)
    try:
        return run(notebook, folder or tempfile.mkdtemp(), env)
    finally:
        nbformat.write(notebook, results_folder() / Path(path).name)


def text_of(cell):
    """All that a cell showed, as plain text."""
    return "\n".join(
        output.get("text")
        or output.get("data", {}).get("text/plain")
        or "\n".join(output.get("traceback", ()))
        for output in cell.outputs
    )
