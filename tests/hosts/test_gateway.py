"""JupyterLab with its kernels behind a real kernel gateway, both with their default limits."""

from contextlib import closing

import pytest
from playwright.sync_api import expect

import gpuprof_ext as gp
from tests.support.viewer.browser import Jupyter

pytestmark = pytest.mark.browser

# Noise does not compress, so both the timeline and the export pass the 10 MiB of one message.
SHOW = """
import base64, random
from dataclasses import replace
from gpuprof_ext import Trace
from tests.support.viewer.traces import training
noise = base64.b64encode(random.Random(0).randbytes(11 * 2**20)).decode()
events = training()
args = (events.start == 12_000_000).astype(events.args.dtype)
Trace(replace(events, arg_sets=({}, {"noise": noise}), args=args)).show()
"""


def test_large_messages_pass_and_the_notebook_goes_on(browser, tmp_path):
    with Jupyter(tmp_path, behind_gateway=True) as jupyter, closing(jupyter.open(browser)) as notebook:
        view = notebook.show(SHOW)
        view.click("Stream 7", 13_000_000)
        assert "noise" in view.facts()
        with view.page.expect_download() as download:
            view.button(".json.gz").click()
        download.value.save_as(path := tmp_path / "trace.json.gz")
        assert path.stat().st_size > 10 * 2**20
        assert gp.load(path).summary().kernels == 12
        expect(notebook.run("print(6 * 7)").locator(".jp-OutputArea")).to_have_text("42")
        assert "Kernel started" in (tmp_path / "gateway.log").read_text()
        log = (tmp_path / "server.log").read_text()
        assert "Lost connection" not in log
        assert "rate exceeded" not in log
