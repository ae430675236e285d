"""From the answer to the evidence: clicks that lead somewhere, on screens of any size and on paper."""

import pytest
from playwright.sync_api import expect

import gpuprof_ext as gp
from gpuprof_ext.model.events import Frame, Listing
from tests.support.synthetic import MS, US, Builder, line
from tests.support.viewer.live import Timeline
from tests.support.viewer.traces import training

pytestmark = pytest.mark.browser


def test_a_finding_shows_its_events_and_marks_its_line(open_page):
    trace = Builder()
    for stream in range(50):
        trace.kernel("other", stream * US, US, stream=10 + stream, launch=0, stack=line(1, "other()"))
    trace.copy("HtoD", MS, 9 * MS, bytes=9 * 10**6, launch=MS, stream=99, stack=line(2, "x.cuda()"))
    trace.kernel("beside", 2 * MS, MS, stream=98, launch=0, stack=line(1, "other()"))
    events = trace.events(listing=Listing("Cell In[1]", ("other()", "x.cuda()")))
    view = Timeline(open_page(events, height=400))
    view.pane("Kernels").locator("tr", has_text="beside").click()
    view.root.locator(".gp-finding", has_text="pageable-copy").click()
    expect(view.label("Stream 99 HtoD")).to_be_in_viewport()
    assert view.pixel("Stream 99 HtoD", 5 * MS)[3] == 255 > 2 * view.pixel("Stream 98", 2.5 * MS)[3]
    expect(view.root.locator("tr.gp-chosen")).to_contain_text("x.cuda()")


def test_a_row_brings_the_timeline_back(open_page):
    view = Timeline(open_page(training(), height=200))
    row = view.pane("Kernels").locator("tr", has_text="side_kernel")
    row.evaluate("row => row.scrollIntoView()")
    expect(view.label("Stream 13")).not_to_be_in_viewport()
    row.click()
    expect(view.canvas).to_be_in_viewport(ratio=0.3)


def test_a_step_is_selected_exactly_and_searched(open_page):
    view = Timeline(open_page(training()))
    view.root.get_by_label("Find by name").fill("relu_kernel")
    expect(view.root.locator(".gp-count")).to_have_text("4 matches")
    view.pane("Steps").get_by_label("Select this step").nth(1).click()
    expect(view.status).to_contain_text("of the selected 10 ms: 3 kernels, 2 copies")
    expect(view.root.locator(".gp-count")).to_have_text("1 match")
    view.click("Stream 7", 13 * MS)
    view.button("Select its time").click()
    expect(view.status).to_contain_text("GPU busy 100% of the selected 3.1 ms")


def test_steps_are_drawn_as_timed_where_the_gpu_lags(open_page):
    trace = Builder()
    for step, (start, length) in enumerate([(0, 30), (30, 10), (40, 10)]):
        trace.step(step, step * MS, MS)
        trace.kernel("k", start * MS + 10 * US, length * MS - 10 * US, launch=step * MS)
    view = Timeline(open_page(trace.events()))
    expect(view.label("Steps launched")).to_be_visible()
    view.pane("Steps").locator("tbody tr").nth(1).click()
    view.hover("Steps", sum(view.range) / 2)
    expect(view.tooltip).to_have_text("Step 110 ms")


def test_flame_graphs_follow_the_selection_and_lead_to_events(open_page):
    trace, net = Builder(), Frame("Net", 0, "Net", "module")
    for at, (name, time) in enumerate([("attention", 3), ("mlp", 1)]):
        stack = (
            *line(1, "train()"),
            net,
            Frame(name, 0, name.title(), "module"),
            *line(7 + at, f"{name}(x)"),
        )
        trace.kernel(name, 4 * at * MS, time * MS, launch=at, stack=stack)
    view = Timeline(open_page(trace.events()))

    def shares(table):
        frames = view.pane(table).locator(".gp-flame-frame")
        widths = dict(frames.evaluate_all("all => all.map(each => [each.textContent, each.offsetWidth])"))
        return {name: round(width / max(widths.values()), 2) for name, width in widths.items()}

    assert shares("Modules") == {"Net": 1, "attention": 0.75, "mlp": 0.25}
    assert shares("Stacks") == {"train()": 1, "attention(x)": 0.75, "mlp(x)": 0.25}
    view.button("mlp(x)").click()
    assert view.pixel("Stream 7", 4.5 * MS)[3] == 255 > 2 * view.pixel("Stream 7", MS)[3]
    view.select("Stream 7", 0.5 * MS, 3.5 * MS)
    assert shares("Stacks") == {"train()": 1, "attention(x)": 1}


@pytest.mark.parametrize("width", [360, 1600])
def test_no_name_is_cut_on_a_phone_or_with_room(open_page, width):
    trace = Builder()
    place = line(1234, "y = f(x)", "modeling_a_model_with_a_rather_long_name.py", "forward")
    trace.kernel("batch_norm_collect_statistics_channels_last_kernel", 0, MS, launch=0, stack=place)
    view = Timeline(open_page(trace.events(), width=width))
    overflowing = "all => all.filter(each => each.scrollWidth > each.clientWidth + 1).length"
    for table in ("Lines", "Kernels"):
        assert view.pane(table).locator("td span, .gp-scrolls").evaluate_all(overflowing) == 0
    assert view.page.locator("html").evaluate_all(overflowing) == 0


def test_the_dark_theme_prints_light(open_page):
    view = Timeline(open_page(training(), color_scheme="dark"))
    view.page.evaluate(
        "addEventListener('beforeprint', () => "
        "window.ink = getComputedStyle(document.querySelector('.gp-verdict')).color)"
    )
    view.page.pdf()
    assert view.page.evaluate("ink") == "rgb(28, 33, 40)"
    expect(view.root.locator(".gp-verdict")).to_have_css("color", "rgb(228, 232, 238)")


def test_downloads_are_named_after_their_file(open_page, tmp_path):
    opened = gp.load(gp.Trace(training()).save(tmp_path / "warm run.pt.trace.json.gz"))
    view = Timeline(open_page(opened._events))
    for button, name in (".json.gz", "warm run.json.gz"), ("PNG", "warm run.png"):
        with view.page.expect_download() as download:
            view.button(button).click()
        assert download.value.suggested_filename == name
        expect(view.button(button)).to_be_focused()
