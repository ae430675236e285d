"""Opening, analysing and exporting traces. No GPU is needed.

    python -m benchmarks.without_gpu.formats TASK

    open TRACE --hta PYTHON   against Holistic Trace Analysis 0.5
    scale TRACE               the trace, ten times over, and 2 GB of it
    analyse TRACE             summary and findings on 10 million events
    export                    200,000 kernels with launches and flows

TRACE is a .json.gz from torch.profiler with whole microseconds. Every measurement runs in a fresh
process. Times leave out imports; peak memory is that of the whole process. The work is all on one
thread, so ratios are of CPU time, which other load disturbs less.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from isal import igzip

MEASURE = """
import json, sys, time
def status(field):
    return next(int(line.split()[1]) / 1024 for line in open("/proc/self/status") if line.startswith(field))
path = sys.argv[1]
{setup}
before = status("VmRSS")
open("/proc/self/clear_refs", "w").write("5")  # the peak starts again from here
wall, cpu = time.perf_counter(), time.process_time()
{work}
wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
print(json.dumps(dict(wall=wall, cpu=cpu, peak=status("VmHWM"), added=status("VmHWM") - before)))
"""
IMPORTS = """
import gpuprof_ext as gp, gpuprof_ext.formats, gpuprof_ext.api.trace, gpuprof_ext.view.document.rows
import gpuprof_ext.analysis.findings, gpuprof_ext.analysis.tables.summary
"""
ANALYSE = "trace.summary(); trace.findings()"
OPEN = f"trace = gp.load(path); {ANALYSE}"
HTA_IMPORTS = "from hta.trace_analysis import TraceAnalysis"
HTA_OPEN = """
analysis = TraceAnalysis(trace_files={0: path}, trace_dir="/", include_last_profiler_step=True)
analysis.get_temporal_breakdown(visualize=False)
analysis.get_gpu_kernel_breakdown(visualize=False)
analysis.get_comm_comp_overlap(visualize=False)
analysis.get_idle_time_breakdown(ranks=[0], visualize=False)
"""
TEN_MILLION = """
import dataclasses, numpy as np
events = gp.load(path)._events
copy, row = np.divmod(np.arange(10_000_000), len(events))
many = events.take(row)
shift = copy * events.end.max()
ids = np.where(many.correlation < 0, -1, many.correlation + copy * (events.correlation.max() + 1))
trace = gp.Trace(dataclasses.replace(many, start=many.start + shift, end=many.end + shift, correlation=ids))
del copy, row, shift, ids, many
"""
LAUNCHES = """
import numpy as np
from gpuprof_ext.model.events import Events, Kind, Lane, blank_details
count = 200_000
random = np.random.default_rng(0)
calls = np.cumsum(random.integers(4000, 6000, count))
start = np.concatenate((calls, calls + 7000))
details = blank_details(21)
details["grid"][1:] = np.arange(1, 21)[:, None]
details["block"][1:], details["registers"][1:], details["shared_bytes"][1:] = (128, 1, 1), 32, 0
kernel = "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctorOnSelf_add{}<float>, " \\
    "std::array<char*, 2ul> >(int, at::native::CUDAFunctorOnSelf_add<float>, std::array<char*, 2ul>)"
which = np.concatenate((np.zeros(count, int), random.integers(1, 21, count)))
trace = gp.Trace(Events.of(
    start=start, end=start + random.integers(1000, 3500, 2 * count), name=which, detail=which,
    kind=np.repeat([Kind.RUNTIME, Kind.KERNEL], count), lane=np.repeat([0, 1], count),
    correlation=np.tile(np.arange(count), 2), details=details,
    names=("cudaLaunchKernel", *map(kernel.format, range(20))), lanes=(Lane(0, None, 100), Lane(0, 0, 7)),
))
trace._events.launch
"""


def measure(setup: str, work: str, path: Path, python: str = sys.executable) -> dict[str, float]:
    program = MEASURE.format(setup=setup, work=work)
    environment = os.environ | {"HTA_DISABLE_NS_ROUNDING": "1"}
    output = subprocess.check_output([python, "-c", program, path], env=environment, text=True)
    return json.loads(output.splitlines()[-1])


def report(label: str, runs: list[dict[str, float]]) -> dict[str, float]:
    median = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
    print(
        f"{label:28} {median['wall']:7.2f} s  {median['cpu']:7.2f} s CPU  "
        f"peak {median['peak']:6.0f} MiB  added {median['added']:6.0f} MiB  (median of {len(runs)})"
    )
    return median


def repeat_trace(source: Path, times: int, target: Path) -> int:
    """Write the trace's events so many times over, each copy later and with new ids. Returns its size."""
    text = igzip.decompress(source.read_bytes())
    first, last = text.index(b"[", text.index(b'"traceEvents"')) + 1, text.rindex(b"]")
    parts = re.split(rb'("(?:ts|correlation|id|External id)": )(\d+)', text[first:last].replace(b"%", b"%%"))
    numbers = np.array(parts[2::3], np.int64)
    is_time = np.array(parts[1::3]) == b'"ts": '
    step = np.where(is_time, np.ptp(numbers[is_time]) + 1000, numbers[~is_time].max() + 1)
    parts[2::3] = [b"%d"] * len(numbers)
    template = b"".join(parts)
    with igzip.open(target, "wb") as file:
        file.write(text[:first])
        for copy in range(times):
            file.write(b"," * bool(copy) + template % tuple((numbers + copy * step).tolist()))
        file.write(text[last:])
        return file.tell()


def against_hta(trace: Path, python: str, rounds: int) -> None:
    pairs = [
        (measure(IMPORTS, OPEN, trace), measure(HTA_IMPORTS, HTA_OPEN, trace, python)) for _ in range(rounds)
    ]
    ours = report("gpuprof_ext", [pair[0] for pair in pairs])
    theirs = report("HTA", [pair[1] for pair in pairs])
    print(
        f"{theirs['cpu'] / ours['cpu']:.1f} times faster, {ours['peak'] / theirs['peak']:.2f} of the memory"
    )


def scale(trace: Path, folder: Path, rounds: int) -> None:
    larger = folder / "larger.json.gz"
    size = repeat_trace(trace, 10, larger)
    pairs = [(measure(IMPORTS, OPEN, trace), measure(IMPORTS, OPEN, larger)) for _ in range(rounds)]
    once = report("the trace", [pair[0] for pair in pairs])
    tenfold = report(f"ten times, {size / 1e6:.0f} MB", [pair[1] for pair in pairs])
    print(f"{tenfold['cpu'] / once['cpu']:.1f} times the time")
    size = repeat_trace(trace, -(-10 * 2**31 // size), larger)
    report(f"{size / 1e9:.2f} GB", [measure(IMPORTS, OPEN, larger)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("open", "scale", "analyse", "export"))
    parser.add_argument("trace", nargs="?", type=lambda text: Path(text).resolve())
    parser.add_argument("--hta", default=sys.executable, help="A Python that has HolisticTraceAnalysis.")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.what != "export" and not arguments.trace:
        parser.error(f"{arguments.what} needs a trace")
    rounds = range(arguments.rounds)
    with tempfile.TemporaryDirectory() as folder:
        if arguments.what == "open":
            against_hta(arguments.trace, arguments.hta, arguments.rounds)
        elif arguments.what == "scale":
            scale(arguments.trace, Path(folder), arguments.rounds)
        elif arguments.what == "analyse":
            report(
                "10 million events",
                [measure(IMPORTS + TEN_MILLION, ANALYSE, arguments.trace) for _ in rounds],
            )
        else:
            target = Path(folder, "export.json.gz")
            report("export", [measure(IMPORTS + LAUNCHES, "trace.save(path)", target) for _ in rounds])
            report(f"load, {target.stat().st_size / 1e6:.1f} MB", [measure(IMPORTS, "gp.load(path)", target)])


if __name__ == "__main__":
    main()
