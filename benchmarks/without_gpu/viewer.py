"""The viewer in JupyterLab in Chromium, beside a plain Plotly bar chart of the same events.

Run from the project's root: python -m benchmarks.without_gpu.viewer
"""

import argparse
import statistics
import tempfile

from plotly.offline import get_plotlyjs

from tests.support.viewer.browser import Jupyter, chromium, new_page
from tests.support.viewer.traces import crowd

BAR_CHART_EVENTS = 50_000

SET_UP = """
import time
from dataclasses import replace
import numpy as np
from gpuprof_ext import Trace
from gpuprof_ext.model import chip
from gpuprof_ext.model.events import Counter
from tests.support.viewer.traces import crowd, training

def with_counters(events, samples=60_000):
    times, random = np.linspace(0, events.end.max(), samples).astype(int), np.random.default_rng(0)
    measures = chip.TENSOR, chip.DRAM, chip.ACTIVE, chip.ISSUED, chip.PCIE_IN, chip.PCIE_OUT, chip.CLOCK
    counters = (Counter(name, 0, 0, times, random.random(samples), *rest) for name, *rest in measures)
    return replace(events, counters=tuple(counters))
"""

# Notes, on the clock that the kernel shares, when the first frame with each thing in it is on screen.
WATCH = """() => {
    const frame = () => new Promise(requestAnimationFrame);
    const seen = async selector => {
        while (!document.querySelector(selector)) await frame();
        await frame();
        return Date.now() / 1000;
    };
    window.painted = Promise.all([".gp-viewer .xtick", ".gp-pane", ".gp-when-idle"].map(seen));
}"""

# One move in every frame; the time from each frame to the next. Events come from within the page,
# so that the driver's own delay stays out.
MOVE = """async () => {
    const surface = document.querySelector(".gp-frame .nsewdrag"), box = surface.getBoundingClientRect();
    const middle = box.left + box.width / 2;
    const at = dx => ({clientX: middle + dx, clientY: box.top + 30, buttons: 1, bubbles: true});
    const frames = async move => {
        const times = [];
        for (let turn = 0; turn <= 60; turn++) {
            move(turn);
            await new Promise(requestAnimationFrame);
            times.push(performance.now());
        }
        return times.slice(1).map((time, turn) => time - times[turn]);
    };
    const wheel = deltaY => surface.dispatchEvent(new WheelEvent("wheel", {...at(0), deltaY}));
    document.querySelector(".gp-timeline").focus();
    const zoom = await frames(turn => wheel(turn < 33 ? -60 : 60));
    await new Promise(done => setTimeout(done, 500));
    surface.dispatchEvent(new MouseEvent("mousedown", at(0)));
    const pan = await frames(turn => document.dispatchEvent(new MouseEvent("mousemove", at(10 + 5 * turn))));
    document.dispatchEvent(new MouseEvent("mouseup", at(310)));
    return {zoom, pan};
}"""

BAR_CHART = """async bars => {
    const frame = () => new Promise(done => requestAnimationFrame(() => setTimeout(done)));
    const end = bars.base.reduce((a, b) => Math.max(a, b)), times = [];
    await Plotly.newPlot("plot", [{type: "bar", orientation: "h", ...bars}], {width: 1000, height: 300});
    await frame();
    for (const share of [0.9, 0.8]) {
        const began = performance.now();
        await Plotly.relayout("plot", {"xaxis.range": [0, end * share]});
        await frame();
        times.push(performance.now() - began);
    }
    return times;
}"""

COUNT_BYTES = """() => {
    window.received = 0;
    const socket = jupyterapp.shell.currentWidget.sessionContext.session.kernel._ws;
    socket.addEventListener("message", ({data}) => window.received += data.byteLength ?? data.length);
}"""


def measure_viewer(notebook, count: int, label: str = "") -> float:
    """Returns the median time of a frame while zooming, in ms."""
    notebook.clear()
    notebook.evaluate("None", after=f"trace = Trace(with_counters(crowd({count})))")
    notebook.page.evaluate(WATCH)
    notebook.run("began = time.time(); trace.show()")
    first, tables, detail = (time - notebook.evaluate("began") for time in notebook.page.evaluate("painted"))
    notebook.page.wait_for_timeout(1000)
    frames = notebook.page.evaluate(MOVE)
    moves = ", ".join(
        f"{move} {statistics.median(times):.1f} ms a frame (90%: {statistics.quantiles(times, n=10)[-1]:.1f})"
        for move, times in frames.items()
    )
    print(f"{count:,} events{label}: first paint {first:.2f} s, tables {tables:.2f} s, detail {detail:.2f} s")
    print(f"    {moves}", flush=True)
    return statistics.median(frames["zoom"])


def measure_bar_chart(browser) -> float:
    events, page = crowd(BAR_CHART_EVENTS), new_page(browser)
    page.set_content('<div id="plot"></div>')
    page.add_script_tag(content=get_plotlyjs())
    bars = {"base": events.start.tolist(), "x": events.duration.tolist(), "y": events.lane.tolist()}
    redraw = min(page.evaluate(BAR_CHART, bars))
    page.close()
    return redraw


def measure_bytes(notebook) -> int:
    notebook.clear()
    notebook.page.evaluate(COUNT_BYTES)
    notebook.show("Trace(crowd(2000)).show()")
    return notebook.page.evaluate("received")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, nargs="*", default=[400_000, 1_000_000, 10_000_000])
    parser.add_argument("--no-bar-chart", action="store_true", help="It takes about a minute.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, chromium() as browser, Jupyter(folder) as jupyter:
        notebook = jupyter.open(browser)
        notebook.evaluate("None", after=SET_UP)
        measure_viewer(notebook, 1_000_000, ", the kernel's first trace")
        frame = measure_viewer(notebook, BAR_CHART_EVENTS)
        print(f"A later trace of 2,000 events: {measure_bytes(notebook) / 1000:.0f} kB sent")
        for count in arguments.events:
            measure_viewer(notebook, count)
        notebook.close()
        if not arguments.no_bar_chart:
            redraw = measure_bar_chart(browser)
            print(
                f"Bars of {BAR_CHART_EVENTS:,}: {redraw:,.0f} ms a zoom, {redraw / frame:.0f} times as long"
            )


if __name__ == "__main__":
    main()
