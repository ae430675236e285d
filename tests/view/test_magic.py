"""The main job, typed into a real notebook, on the stand-in GPU."""

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.browser

SET_UP = """
%load_ext gpuprof_ext
import os
from tests.standin import Gpu
gpu = Gpu()
def train_step():
    gpu.copy(40_000_000)
    for name in ("forward", "backward", "update"):
        gpu.launch(name, 2_000_000)
    gpu.synchronize()
"""


def test_the_report_is_live_while_the_cell_runs_on(notebook, tmp_path):
    done = tmp_path / "done"
    notebook.evaluate("None", after=SET_UP)
    loop = f"while not os.path.exists({str(done)!r}):\n    train_step()\n'last value'"
    try:
        viewer = notebook.show(f"%%gputrace --duration 100ms --export {tmp_path}/run.json.gz\n{loop}")
        expect(viewer.container).to_contain_text("[*]")
        expect(viewer.root).to_contain_text("GPU busy")
        expect(viewer.root).to_contain_text("gpu.launch(name, 2_000_000)")
        expect(viewer.label("Stream 7")).to_be_visible()
        expect(viewer.container).to_contain_text("Saved ")
    finally:
        done.touch()
    expect(viewer.container.locator(".jp-OutputArea-executeResult")).to_contain_text("'last value'")
    expect(viewer.container.locator(".gp-viewer")).to_have_count(1)
