"""marimo's editor, with the stand-in GPU."""

import os
import re
import secrets

import pytest
from playwright.sync_api import expect

import gpuprof_ext as gp
from tests import standin
from tests.support.viewer.browser import free_port, is_listening, new_page, serving, until
from tests.support.viewer.live import Timeline

pytestmark = pytest.mark.browser

NOTEBOOK = """import marimo

app = marimo.App(width="medium")


@app.cell
def _():
    import gpuprof_ext as gp
    from tests.standin import Gpu

    gpu = Gpu()
    return gp, gpu


@app.cell
def _(gpu):
    def forward():
        gpu.launch("matmul", 3_000_000)

    return (forward,)


@app.cell
def _(forward, gp, gpu):
    with gp.record() as recording:
        forward()
        gpu.launch("update", 1_000_000)
        gpu.synchronize()
    viewer = recording.trace.show()
    return (recording,)


@app.cell
def _(recording):
    recording.trace
    return


@app.cell
def _(gp, recording):
    _trace = recording.trace
    gp.compare(_trace, _trace.what_if(_trace.kernels()[0], speedup=3).trace)
    return
"""
SETTINGS = """
[runtime]
auto_instantiate = true
[display]
theme = "dark"
"""


@pytest.fixture
def page(browser, tmp_path):
    (tmp_path / "notebook.py").write_text(NOTEBOOK)
    (tmp_path / ".marimo.toml").write_text(SETTINGS)
    port, token, log = free_port(), secrets.token_hex(16), tmp_path / "server.log"
    options = ["--headless", "--skip-update-check", "--host=127.0.0.1", f"--port={port}"]
    command = ["marimo", "edit", *options, f"--token-password={token}", tmp_path / "notebook.py"]
    homes = dict.fromkeys(("HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_CACHE_HOME"), str(tmp_path))
    with serving(command, log, os.environ | standin.environment() | homes | {"PYTHONUNBUFFERED": "1"}):
        until(lambda: is_listening(port))
        page = new_page(browser, height=2400)
        page.goto(f"http://127.0.0.1:{port}/?access_token={token}")
        yield page
        page.context.close()


def test_lines_go_by_cell_and_the_viewer_is_live(page, tmp_path):
    cells = page.locator(".marimo-cell")
    view, as_last_value = Timeline(cells.nth(2)), Timeline(cells.nth(3))
    expect(cells.nth(2).locator(".gpuprof-report")).to_be_hidden()
    expect(as_last_value.root).to_contain_text("2 kernels")
    expect(view.root).to_have_attribute("data-theme", "dark")
    expect(cells.nth(4)).to_contain_text("GPU time by kernel")
    expect(cells.nth(4).get_by_alt_text("GPU time before and after")).to_be_visible()

    with page.expect_download() as download:
        view.button(".json.gz").click()
    download.value.save_as(tmp_path / "trace.json.gz")
    trace = gp.load(tmp_path / "trace.json.gz")
    lines = {(row.file, row.line, row.source.strip()) for row in trace.lines()}
    assert ("cell-2", 2, "forward()") in lines
    assert ("cell-1", 2, 'gpu.launch("matmul", 3_000_000)') in lines

    start, end = view.range
    middle = int(trace.to_pandas().query("name == 'matmul'").start_ns.iloc[0]) + 1_500_000
    view.click("Stream 7", middle)
    expect(view.details).to_contain_text(re.compile("matmul.*cell-1, line 2"))
    page.mouse.wheel(0, -300)
    until(lambda: view.range[1] - view.range[0] < 0.9 * (end - start), page)
    page.keyboard.press("r")
    assert view.range == (start, end)
