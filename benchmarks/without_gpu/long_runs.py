"""Whether memory stays level in a very long run. It uses the tests' stand-in, and so needs no GPU.

python -m benchmarks.without_gpu.long_runs [WINDOWS]
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import gpuprof_ext as gp
from gpuprof_ext.capture.cupti.state import state
from gpuprof_ext.view.document.output import both_forms
from gpuprof_ext.view.reports.trace.prepared import Prepared
from tests import standin


def resident_mb():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6


def watched(gpu, windows):
    sizes, steps, was_open = [], 0, False
    with gp.record(watch=True, budget="100%") as recording:
        while len(sizes) < windows or steps < 100 * windows:
            gpu.launch()
            gp.step()
            steps += 1
            if was_open and not state.session:
                sizes.append((steps, resident_mb()))
            was_open = bool(state.session)
    tenth, last = sizes[len(sizes) // 10], sizes[-1]
    print(f"--watch: {last[0]:,} steps, {len(sizes):,} windows")
    print(f"  from a tenth of the way: {tenth[1]:.0f} MB to {last[1]:.0f} MB")
    return recording.trace


def folded(gpu, launches):
    sizes = []
    with gp.record() as recording:
        for _ in range(launches // 1000):
            for _ in range(1000):
                gpu.launch()
            gp.step()
            time.sleep(0.003)
            sizes.append(resident_mb())
    half = len(sizes) // 2
    print(f"folded: {recording.trace!r} {recording.trace.summary().warnings or ''}")
    print(f"  at most {max(sizes[:half]):.0f} MB at first, and {max(sizes[half:]):.0f} MB in the second half")
    return recording.trace


def main(windows):
    gpu = standin.Gpu()
    state.path = str(standin.folder() / "libcupti.so.13")
    for trace in watched(gpu, windows), folded(gpu, 500 * windows):
        with tempfile.TemporaryDirectory() as folder:
            saved = Path(trace.save(f"{folder}/run.json.gz")).stat().st_size
        shown = len(json.dumps(both_forms(Prepared(trace._events).with_timeline())))
        print(f"  {shown / 1e3:.0f} kB in the notebook, {saved / 1e6:.1f} MB as an export")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10_000)
