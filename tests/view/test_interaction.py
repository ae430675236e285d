"""The live viewer under a user's hands, in JupyterLab and in Notebook 7."""

import base64

import pytest
from playwright.sync_api import expect

import gpuprof_ext as gp
from tests.support.browser import until
from tests.support.synthetic import MS, US
from tests.support.viewer_traces import GEMM, MARKUP, training

pytestmark = pytest.mark.browser

WHOLE = (0, 41 * MS)
SOLID = 255


@pytest.fixture
def view(notebook):
    return notebook.show("viewer = Trace(training()).show()")


def width(view):
    start, end = view.range
    return end - start


def test_the_viewer_stands_in_for_the_static_report(view):
    expect(view.root.locator(".gp-verdict")).to_have_text(
        "GPU busy 56% of 36.9 ms: 12 kernels, 8 copies (48 MB)"
    )
    expect(view.container.locator(".gpuprof-report")).to_be_hidden()
    assert view.root.locator(".gp-label").all_text_contents() == [
        *("GPU 0", "Stream 7", "Stream 7 HtoD", "Stream 7 DtoH", "Stream 13"),
        *("MainThread", "Steps", "Ranges", "Operators", "CUDA calls"),
    ]
    assert view.range == WHOLE
    assert view.pixel("Stream 7", 3 * MS)[3] == SOLID
    assert view.pixel("Stream 7", 8 * MS)[3] == 0
    assert view.pixel("GPU 0", 3 * MS)[3] > view.pixel("GPU 0", 8 * MS)[3]
    assert view.pixel("Stream 7", 3 * MS) == view.pixel("Stream 7", 13 * MS)


def test_hover_and_click_tell_of_an_event(view):
    view.hover("Stream 7", 13 * MS)
    expect(view.tooltip).to_have_text("cutlass_80_gemm_tn3.1 ms")
    x, y = view.point("CUDA calls", 9.5 * MS)
    view.page.mouse.move(x, y + 50)
    expect(view.tooltip).to_contain_text("allocated: 2.5 GiB")

    view.click("Stream 7", 13 * MS)
    assert view.facts() == {
        "Duration": "3.1 ms",
        "Start": "12.000000 ms",
        "Launch delay": "800 µs",
        "Launched by": "cudaLaunchKernel",
        "Grid": "32 × 16 × 1",
        "Block": "256 × 1 × 1",
        "Registers": "168",
        "Shared memory": "48 KiB",
    }
    expect(view.details).to_contain_text(GEMM)
    expect(view.details.locator(".gp-line")).to_have_text("/project/model.py, line 12 y = x @ self.w")
    view.click("Stream 7 HtoD", 10.5 * MS)
    assert view.facts().items() >= {"Bytes": "12,000,000", "Bandwidth": "12 GB/s"}.items()
    view.click("Stream 7", 8.5 * MS)
    expect(view.details).to_be_hidden()


def test_the_arrow_is_drawn_from_either_end(view):
    def arrow_crosses():
        return any(view.pixel("Stream 7 DtoH", time * US)[3] for time in range(10_900, 12_000, 60))

    assert not arrow_crosses()
    view.click("Stream 7", 13 * MS)
    assert arrow_crosses()
    view.page.keyboard.press("Escape")
    view.click("CUDA calls", 11.3 * MS)
    assert arrow_crosses()
    view.button("Go to GPU work").click()
    assert view.facts()["Start"] == "12.000000 ms"
    view.button("Go to launch").click()
    assert view.facts()["Start"] == "11.200000 ms"


def test_the_wheel_zooms_only_after_a_click(view):
    page = view.page
    page.evaluate("addEventListener('wheel', event => window.taken = event.defaultPrevented)")

    def turn_wheel():
        page.evaluate("delete window.taken")
        view.hover("Stream 7", 13 * MS)
        page.mouse.wheel(0, -300)
        return page.wait_for_function("'taken' in window && [taken]").json_value()[0]

    assert not turn_wheel()
    assert view.range == WHOLE
    view.click("Stream 7", 13 * MS)
    x, _ = view.point("Stream 7", 13 * MS)
    assert turn_wheel()
    assert width(view) < 20 * MS
    assert view.point("Stream 7", 13 * MS)[0] == pytest.approx(x, abs=2)


def test_keys_move_the_view_and_do_not_reach_jupyter(notebook, view):
    keyboard, cells = view.page.keyboard, view.page.locator(".jp-Cell")
    view.click("Stream 7", 18 * MS)
    keyboard.type("wwww")
    start, end = view.range
    assert end - start == pytest.approx(41 * MS * 0.8**4)
    keyboard.type("dd")  # Jupyter would delete the cell
    assert view.range[0] > start
    keyboard.type("aa")  # and insert two
    assert view.range == pytest.approx((start, end))
    keyboard.type("xbs")
    assert width(view) > end - start
    assert cells.count() == 2
    view.pane("Steps")
    keyboard.type("ddr")
    assert (view.range, cells.count()) == (WHOLE, 2)
    keyboard.press("Control+s")
    until(lambda: "GPU busy" in notebook.path.read_text(), view.page)


def test_dragging_pans_and_the_events_follow(view):
    view.button("+").click()
    start, end = view.range
    view.drag("Stream 13", 25 * MS, 20 * MS, release=False)
    where_it_was_idle = view.pixel("Stream 7", 18.5 * MS)
    view.page.mouse.up()
    assert where_it_was_idle[3] == SOLID
    until(lambda: view.range == pytest.approx((start + 5 * MS, end + 5 * MS), abs=0.1 * MS), view.page)
    expect(view.details).to_be_hidden()
    view.button("Reset").click()
    assert view.range == WHOLE


def test_the_overview_strip_chooses_and_slides_the_view(view):
    box, mouse = view.root.locator(".gp-overview").bounding_box(), view.page.mouse
    for first, last, expected in ((0.25, 0.5, (0.25, 0.5)), (0.4, 0.6, (0.45, 0.7))):
        mouse.move(box["x"] + first * box["width"], box["y"] + 10)
        mouse.down()
        mouse.move(box["x"] + last * box["width"], box["y"] + 10, steps=3)
        mouse.up()
        assert view.range == pytest.approx([share * 41 * MS for share in expected], abs=0.1 * MS)


def test_search_highlights_and_steps_in_order_of_time(view):
    search, count = view.root.get_by_role("searchbox"), view.root.locator(".gp-count")
    search.press_sequentially("RELU")
    expect(count).to_have_text("8 matches")
    assert view.pixel("Stream 7", 6.5 * MS)[3] == SOLID > 4 * view.pixel("Stream 7", 3 * MS)[3]
    starts = []
    for key in ("Enter", "Enter", "Enter", "Shift+Enter", "Shift+Enter", "Shift+Enter"):
        search.press(key)
        starts.append(float(view.facts()["Start"].split()[0]))
    assert starts == [1.6, 6, 11.6, 6, 1.6, 36]
    expect(count).to_have_text("8 of 8")
    assert view.range[0] <= 36 * MS < 37 * MS <= view.range[1]
    search.fill("")
    expect(count).to_have_text("")


def test_a_selection_redoes_the_tables_and_reaches_python(notebook, view):
    view.select("Stream 13", 9 * MS, 19 * MS)
    expect(view.status).to_contain_text("3 kernels, 2 copies (12 MB)")
    assert [(row["Kernel"], row["Total"], row["Count"]) for row in view.table("Kernels")] == [
        ("cutlass_80_gemm_tn", "3.1 ms", "1"),
        ("relu_kernel", "1 ms", "1"),
        ("side_kernel", "500 µs", "1"),
    ]
    lines = {row["Line"]: row for row in view.table("Lines")}
    assert (lines["2"]["Copied"], lines["3"]["With calls"]) == ("12 MB", "4.1 ms")
    assert (lines["4"]["Host blocked"], lines["(no line)"]["GPU time"]) == ("4.01 ms", "500 µs")
    assert view.table("Ranges") == [{"Range": "forward", "GPU time": "4.1 ms", "Kernels": "2"}]
    selection = until(lambda: notebook.evaluate("viewer.selection"), view.page)
    assert selection == pytest.approx([9 * MS, 19 * MS], abs=0.1 * MS)
    assert view.range == WHOLE

    view.button("Clear").click()
    assert view.table("Kernels")[0]["Count"] == "4"
    until(lambda: notebook.evaluate("viewer.selection is None"), view.page)
    view.button("Select").click()
    view.drag("Stream 13", 1.5 * MS, 8 * MS)
    expect(view.status).to_contain_text("3 kernels, 1 copy (4 B)")


def test_python_moves_the_view_and_sees_it_move(notebook, view):
    notebook.evaluate("None", after="viewer.visible_range = '10ms', '20ms'; viewer.selection = 0, 5_500_000")
    until(lambda: view.range == (10 * MS, 20 * MS), view.page)
    expect(view.status).to_contain_text("GPU busy 73% of the selected 5.5 ms")
    view.button("+").click()
    until(lambda: notebook.evaluate("viewer.visible_range") == [12.5 * MS, 17.5 * MS], view.page)
    with pytest.raises(AssertionError, match="visible_range must end after it starts"):
        notebook.evaluate("None", after="viewer.visible_range = 5, 1")


def test_tables_sort_and_rows_highlight_their_events(view):
    kernels = view.pane("Kernels")
    orders = []
    for _ in range(3):
        kernels.get_by_role("button", name="Mean").click()
        orders.append("".join(row["Kernel"][0] for row in view.table("Kernels")))
    assert orders == ["crs", "src", "crs"]

    def lit():
        spots = {"gemm": ("Stream 7", 3), "relu": ("Stream 7", 6.5), "side": ("Stream 13", 4.25)}
        spots["copy"] = "Stream 7 HtoD", 0.6
        return {name for name, (row, time) in spots.items() if view.pixel(row, time * MS)[3] == SOLID}

    for table, text, expected in (
        ("Kernels", "relu_kernel", {"relu"}),
        ("Copies", "HtoD", {"copy"}),
        ("Lines", "loss = model(x)", {"gemm", "relu"}),
        ("Lines", "(no line)", {"side"}),
        ("Operators", "aten::mm", {"gemm"}),
        ("Ranges", "forward", {"gemm", "relu"}),
        ("Ranges", "forward", {"gemm", "relu", "side", "copy"}),
    ):
        view.pane(table).locator("tr", has_text=text).click()
        assert lit() == expected, (table, text)


def test_findings_and_steps_zoom(view):
    finding = gp.Trace(training()).findings()[0]
    view.root.locator(".gp-finding", has_text=finding.rule).click()
    start, end = view.range
    assert start <= finding.start_ns < finding.end_ns <= end
    assert end - start < 1.3 * (finding.end_ns - finding.start_ns)
    expect(view.root).to_contain_text("The slowest, step 3, took 11 ms.")
    view.pane("Steps").locator("tbody tr").nth(2).click()
    assert view.range == pytest.approx((20 * MS, 30 * MS), abs=0.3 * MS)
    assert view.pane("Steps").locator(".point").count() == 4


def test_many_streams_scroll_and_groups_fold(notebook):
    view = notebook.show("Trace(kernels(*[(1000 * n, 1000) for n in range(64)], streams=64)).show()")
    assert view.canvas.bounding_box()["height"] < 500
    view.click("GPU 0", 0)
    view.page.keyboard.down("Shift")
    view.page.mouse.wheel(0, 2000)
    view.page.keyboard.up("Shift")
    expect(view.label("Stream 70")).to_be_in_viewport()
    view.click("Stream 70", 63_500)
    expect(view.details).to_contain_text("Stream 70")
    view.label("GPU 0").click()
    assert view.root.locator(".gp-label").all_text_contents() == ["GPU 0"]
    view.label("GPU 0").click()
    view.button("Show more of 65 rows").click()
    assert view.canvas.bounding_box()["height"] > 64 * 14


def test_microseconds_stay_apart_a_minute_in(notebook):
    spans = "(0, 1000), (60 * 10**9, 1000), (60 * 10**9 + 3000, 1000), (61 * 10**9, 1000)"
    view = notebook.show(f"viewer = Trace(kernels({spans}, names='abcd')).show()")
    assert "10 s" in view.root.locator(".xtick").all_text_contents()
    minute = 60_000 * MS
    notebook.evaluate("None", after=f"viewer.visible_range = {minute}, {minute + 5 * US}")
    until(lambda: width(view) == 5 * US, view.page)
    assert [view.pixel("Stream 7", minute + ns)[3] for ns in (990, 1010, 2990, 3010)] == [SOLID, 0, 0, SOLID]
    for name, ns in (("b", 500), ("c", 3500)):
        view.hover("Stream 7", minute + ns)
        expect(view.tooltip).to_have_text(f"{name}1 µs")
    view.hover("Stream 7", minute + 2000)
    expect(view.tooltip).to_be_hidden()
    expect(view.root.locator(".gp-base")).to_have_text("60 s +")
    assert "3.0 µs" in view.root.locator(".xtick").all_text_contents()


def test_markup_in_names_stays_text(notebook):
    view = notebook.show("Trace(markup()).show()")
    view.hover("Stream 7", 6 * US)
    expect(view.tooltip).to_contain_text(MARKUP[0])
    view.click("Stream 7", 16 * US)
    expect(view.details).to_contain_text(MARKUP[1])
    assert {row["Range"] for row in view.table("Ranges")} == set(MARKUP)
    assert view.container.locator("img[src=x], float, mjx-container").count() == 0


def test_one_event_and_none(notebook):
    view = notebook.show("Trace(kernels((5000, 0))).show()")
    view.hover("Stream 7", 5001)
    expect(view.tooltip).to_have_text("k0 ns")
    assert view.pixel("Stream 7", 5000.5)[3] > 0
    expect(notebook.run("Trace(Events.of()).show()")).to_contain_text("No GPU work")


def test_downloads(view, tmp_path):
    with view.page.expect_download() as download:
        view.button(".json.gz").click()
    download.value.save_as(tmp_path / download.value.suggested_filename)
    assert gp.load(tmp_path / "trace.json.gz").summary() == gp.Trace(training()).summary()

    with view.page.expect_download() as download:
        view.button("PNG").click()
    pixels_like_the_product = view.page.evaluate(
        """async ([png, color]) => {
            const file = new Blob([Uint8Array.from(atob(png), letter => letter.charCodeAt())]);
            const image = await createImageBitmap(file);
            const context = new OffscreenCanvas(image.width, image.height).getContext("2d");
            context.drawImage(image, 0, 0);
            const pixels = new Uint32Array(context.getImageData(0, 0, image.width, image.height).data.buffer);
            return pixels.filter(pixel => pixel === new Uint32Array(Uint8Array.from(color).buffer)[0]).length;
        }""",
        [base64.b64encode(download.value.path().read_bytes()).decode(), view.pixel("Stream 7", 6.5 * MS)],
    )
    assert pixels_like_the_product > 1000


PERFETTO_STAND_IN = """<script>
setTimeout(() => addEventListener("message", ({data, source}) => {
    if (data === "PING") source.postMessage("PONG", "*");
    else window.handed = {...data.perfetto, buffer: [...new Uint8Array(data.perfetto.buffer)]};
}), 300);
</script>"""


def test_open_in_perfetto_waits_for_its_answer(view, tmp_path):
    """The browser is given a stand-in for that page, and no request leaves it."""
    context = view.page.context
    context.route(
        "https://ui.perfetto.dev/",
        lambda route: route.fulfill(body=PERFETTO_STAND_IN, content_type="text/html"),
    )
    with view.page.expect_popup() as popup:
        view.button("Open in Perfetto").click()
    handed = popup.value.wait_for_function("window.handed").json_value()
    popup.value.close()
    context.unroute_all()
    (tmp_path / handed["fileName"]).write_bytes(bytes(handed["buffer"]))
    assert gp.load(tmp_path / handed["fileName"]).summary().kernels == 12
    assert handed["title"].startswith("GPU busy 56%")
