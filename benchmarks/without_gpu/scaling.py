"""Times every output on traces of awkward shapes, at two sizes.

python -m benchmarks.without_gpu.scaling [SHAPE...]

Ten times the input should take about ten times as long. A ratio above 25 is marked.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import gpuprof_ext as gp
from gpuprof_ext.model.causes.projection import with_gpu_ranges
from gpuprof_ext.model.combine import by_process, merge
from gpuprof_ext.model.provenance import Process
from gpuprof_ext.view.reports.trace.prepared import text_report
from gpuprof_ext.view.timeline.layout import lay_out
from gpuprof_ext.view.timeline.picture import timeline_svg

Event = dict[str, Any]
_TABLES = ("summary", "kernels", "copies", "lines", "ranges", "operators", "steps", "idle", "findings")
_NESTED = {"ranges": "user_annotation", "operators": "cpu_op", "python": "python_function"}
SHAPES = (
    *_NESTED,
    "overlap",
    "crossing",
    "streams",
    "threads",
    "names",
    "steps",
    "ties",
    "devices",
    "processes",
)


def _event(category: str, name: str, start: int, length: int, pid: int, tid: int, **args: Any) -> Event:
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "pid": pid,
        "tid": tid,
        "ts": start,
        "dur": length,
        "args": args,
    }


def _events(shape: str, count: int) -> Iterator[Event]:
    for index in range(count):
        device = index * (shape == "devices")
        at = 10 + 100 * index * (shape != "ties")
        thread, stream = (1 + index * (shape == each) for each in ("threads", "streams"))
        name = f"f{index}" if shape in ("names", *_NESTED) else "f"
        length = 100 * count if shape == "overlap" else 20
        yield _event("cuda_runtime", "cudaLaunchKernel", at + 5, 4, 99999, thread, correlation=index)
        yield _event("kernel", name, at + 10, length, device, stream, correlation=index)
        memory = {"Device Type": 1, "Device Id": device, "Total Allocated": index, "Total Reserved": count}
        yield _event("cpu_instant_event", "[memory]", at, 0, 99999, thread, **memory)
        if shape in _NESTED:
            yield _event(_NESTED[shape], f"a.py({index}): {name}", at, 101 * (count - index), 99999, thread)
        elif shape == "steps":
            yield _event("user_annotation", f"ProfilerStep#{index}", at, 100, 99999, thread)
        else:
            yield _event(
                "user_annotation", name, at, 100 * count if shape == "crossing" else 50, 99999, thread
            )
            yield _event("python_function", f"a.py(1): {name}", at + 1, 40, 99999, thread)


def _times(shape: str, count: int, folder: Path) -> dict[str, float]:
    times = {}

    def timed(task: str, run: Callable[[], Any]) -> Any:
        began = time.process_time()
        result = run()
        times[task] = time.process_time() - began
        return result

    source = folder / "trace.json"
    source.write_text(
        json.dumps(
            {"traceEvents": list(_events(*(("steps", 3) if shape == "processes" else (shape, count))))}
        )
    )
    trace = timed("load", lambda: gp.load(source))
    if shape == "processes":
        one = trace._events
        parts = [replace(one, processes=(Process(pid=rank + 1, rank=rank),)) for rank in range(count // 4)]
        trace = gp.Trace(timed("merge", lambda: merge(parts)))
    for table in _TABLES:
        timed(table, getattr(trace, table))
    timed("GPU ranges", lambda: with_gpu_ranges(trace._events))
    timed("slice", lambda: trace.between(50_000 * count, 10**12))
    timed("compare", lambda: gp.compare(trace, trace))
    timed("picture", lambda: timeline_svg(lay_out(trace._events)))
    timed("split", lambda: list(by_process(trace._events)))
    timed("text", lambda: text_report(trace._events))
    timed("export", lambda: trace.save(folder / "export.json.gz"))
    timed("reload", lambda: gp.load(folder / "export.json.gz"))
    timed("page", lambda: trace.save(folder / "page.html"))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=SHAPES, metavar="SHAPE", help=", ".join(SHAPES))
    parser.add_argument("--size", type=int, default=2000, help="The smaller number of kernels.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        _times("steps", 10, Path(folder))  # pays for the imports
        for shape in arguments.shapes:
            small, large = (_times(shape, arguments.size * factor, Path(folder)) for factor in (1, 10))
            for task, seconds in large.items():
                if seconds > 0.1:
                    ratio = seconds / max(small[task], 1e-3)
                    mark = " !" if ratio > 25 else ""
                    print(
                        f"{shape:10} {task:10} {small[task]:6.2f} s {seconds:6.2f} s {ratio:4.0f}x{mark}",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
