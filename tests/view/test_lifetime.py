"""The viewer beside a busy kernel, in a long notebook, after a reload, and without a kernel."""

import json

import pytest
from playwright.sync_api import expect

import gpuprof_ext as gp
from tests.support.browser import until
from tests.support.synthetic import MS
from tests.support.timeline import Timeline
from tests.support.viewer_traces import training

pytestmark = pytest.mark.browser


def test_it_draws_and_zooms_while_the_cell_runs_on(notebook, tmp_path):
    view = notebook.show(
        "import os, threading\n"
        "threading.Thread(target=Trace(training()).show).start()\n"
        f"while not os.path.exists({str(tmp_path / 'done')!r}): time.sleep(0.01)"
    )
    try:
        view.button("+").click()
        assert view.range == (10.25 * MS, 30.75 * MS)
        view.click("Stream 7", 13 * MS)
        assert view.facts()["Registers"] == "168"
        view.select("Stream 13", 11.5 * MS, 19 * MS)
        assert view.table("Kernels")[0]["Count"] == "1"
        expect(view.container.locator(".jp-InputPrompt")).to_have_text("[*]:")
    finally:
        (tmp_path / "done").touch()


def test_the_magic_opens_a_recording(notebook, tmp_path):
    path = gp.Trace(training()).save(tmp_path / "run.json.gz")
    view = notebook.show(f"%load_ext gpuprof_ext\n%gputrace --open {path}")
    expect(view.root.locator("header")).to_contain_text("A recording, read from run.json.gz.")
    notebook.evaluate("None")
    assert view.container.locator(".gp-viewer").count() == 1


def test_twenty_timelines_share_the_code(notebook):
    notebook.show("Trace(training()).show()")
    notebook.clear()
    notebook.evaluate("None", after="sent = []; send = get_ipython().kernel.session.send")
    count_bytes = "lambda *a, **k: (sent.extend(map(len, k.get('buffers') or ())), send(*a, **k))[1]"
    notebook.evaluate("None", after=f"get_ipython().kernel.session.send = {count_bytes}")
    cell = notebook.run("for _ in range(20): Trace(training()).show()")
    expect(cell.locator(".gp-frame .xtick:first-child")).to_have_count(20)
    assert (
        20 * 500 < notebook.evaluate("sum(sent)", after="del get_ipython().kernel.session.send") < 20 * 10_000
    )
    first = Timeline(cell.locator(".jp-OutputArea-child").nth(1))
    assert first.pixel("Stream 7", 3 * MS)[3] == 255
    first.hover("Stream 7", 3 * MS)
    expect(first.tooltip).to_contain_text("cutlass")


def held_by_the_browser(page):
    """Bytes in arrays, once the garbage is gone."""
    session = page.context.new_cdp_session(page)
    session.send("HeapProfiler.collectGarbage")
    held = session.send("Runtime.getHeapUsage")["backingStorageSize"]
    session.detach()
    return held


@pytest.mark.parametrize("ending", ["delete the cell", "close"])
def test_closing_frees_the_events_in_browser_and_kernel(notebook, ending):
    before, size = held_by_the_browser(notebook.page), 250_000 * 16
    view = notebook.show("e = crowd(250_000); gone = weakref.ref(e); viewer = Trace(e).show(); del e")
    opened = held_by_the_browser(notebook.page)
    assert opened > before + size
    assert not notebook.evaluate("gone() is None", after="gc.collect()")
    if ending == "close":
        notebook.evaluate("None", after="viewer.close()")
        expect(view.container.locator(".gpuprof-report")).to_be_visible()
    else:
        notebook.clear()
    until(lambda: notebook.evaluate("gone() is None", after="gc.collect()"), notebook.page)
    until(lambda: held_by_the_browser(notebook.page) < opened - size, notebook.page)


def test_a_large_trace_is_sketched_first(notebook, tmp_path):
    hold_back = (
        "import os, gpuprof_ext.view.prepared as prepared\n"
        "from unittest.mock import patch\n"
        "def late(events, lay_out=prepared.lay_out):\n"
        f"    while not os.path.exists({str(tmp_path / 'go')!r}): time.sleep(0.01)\n"
        "    return lay_out(events)\n"
        "with patch.multiple(prepared, lay_out=late, _SKETCHED_FROM=1000, _MOST_EVENTS=3000):\n"
        "    Trace(crowd(4000)).show()"
    )
    cell = notebook.run(hold_back)
    try:
        expect(cell.get_by_role("status")).to_contain_text("This is an overview")
        expect(cell.get_by_role("progressbar")).to_be_visible()
        expect(cell.locator(".gp-label", has_text="Stream 13")).to_be_visible()
    finally:
        (tmp_path / "go").touch()
    view = Timeline(cell)
    expect(view.root.locator(".gp-notice")).to_contain_text("the first 3,000 of 4,000 events")
    expect(view.root.locator(".gp-verdict")).to_contain_text("2,000 kernels")
    expect(cell.locator(".gpuprof-report")).to_contain_text("the first 3,000 of 4,000 events")


def test_it_follows_the_theme(notebook):
    view = notebook.show("Trace(training()).show()")
    for dark, text in ((True, "rgb(228, 232, 238)"), (False, "rgb(28, 33, 40)")):
        notebook.set_theme(dark)
        expect(view.root.locator(".gp-verdict")).to_have_css("color", text)


def test_it_comes_back_after_a_reload(notebook):
    view = notebook.show("viewer = Trace(training()).show()")
    view.button("+").click()
    until(lambda: notebook.evaluate("viewer.visible_range[0]"), notebook.page)
    assert len(json.dumps(notebook.save())) < 100_000
    notebook.reload()
    view = Timeline(view.container)
    assert view.range == (10.25 * MS, 30.75 * MS)
    assert view.pixel("Stream 7", 13 * MS)[3] == 255


def test_the_static_report_stays_if_the_viewer_cannot_load(notebook):
    with notebook.page.expect_event("pageerror", lambda error: error.message == "refused"):
        cell = notebook.run(
            "from unittest.mock import patch\n"
            "from gpuprof_ext.view import widget, wire\n"
            "broken = wire.Message('bundle', b'throw Error(`refused`)')\n"
            "with patch.object(wire, 'bundle_message', lambda: broken):\n"
            "    with patch.object(widget.Viewer, '_bundle_pushed', False):\n"
            "        viewer = Trace(training()).show()"
        )
    expect(cell.locator(".gpuprof-report img")).to_be_visible()
    assert cell.locator(".gp-viewer").count() == 0
    notebook.page.errors.clear()


@pytest.mark.parametrize("trusted", [True, False])
def test_a_saved_notebook_shows_its_report_without_the_kernel(notebook, browser, jupyter, trusted):
    notebook.show("Trace(training()).show()")
    copy = jupyter.open(browser, notebook.app, notebook.save(), trusted)
    try:
        report = copy.page.locator(".gpuprof-report")
        expect(report).to_contain_text("GPU busy 56%")
        expect(report.locator("td", has_text="cutlass_80_gemm_tn")).to_be_visible()
        until(lambda: report.locator("img").evaluate("image => image.naturalWidth") > 500, copy.page)
        is_trusted = copy.page.evaluate("jupyterapp.shell.currentWidget.content.model.cells.get(1).trusted")
        assert is_trusted == trusted
    finally:
        copy.close()
