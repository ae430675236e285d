"""Time and memory of `gpuprof ranks` over generated ranks, with a planted straggler and clock offsets.

python -m benchmarks.without_gpu.jobs_ranks
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import numpy as np
import psutil

from tests.support.jobs_generated import US, generate, save_all

STEPS, KERNELS, RANKS_A_HOST = 200, 24, 8


def cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(folder):
    """The result, wall and CPU seconds, and the peak memory of the command and its workers together."""
    began, cpu_before, peak = time.perf_counter(), cpu_seconds(), 0
    with tempfile.TemporaryFile() as output:
        command = psutil.Popen(
            [sys.executable, "-m", "gpuprof_ext", "ranks", folder, "--json"], stdout=output
        )
        while command.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(one.memory_info().rss for one in (command, *command.children())))
            time.sleep(0.02)
        if command.returncode:
            raise subprocess.CalledProcessError(command.returncode, "gpuprof ranks")
        output.seek(0)
        return json.load(output), time.perf_counter() - began, cpu_seconds() - cpu_before, peak


def main():
    print(f"{STEPS * (KERNELS + 1):,} kernels a rank, of which {STEPS} are collectives")
    for ranks in (256, 512, 1024):
        late = ranks * 2 // 3
        offsets = np.random.default_rng(0).integers(-50_000 * US, 50_000 * US, ranks // RANKS_A_HOST).tolist()
        with tempfile.TemporaryDirectory() as folder:
            save_all(generate(ranks, {late: 150 * US}, offsets, STEPS, KERNELS), folder)
            found, wall, cpu, peak = measure(folder)
        error = np.abs(np.array([row["offset_ns"] for row in found["clocks"]]) - offsets + offsets[0]).max()
        print(
            f"{ranks:5,} ranks: planted {late}, found {found['stragglers']}; offsets within {error} ns; "
            f"{wall:.1f} s, CPU {cpu:.1f} s ({1000 * cpu / ranks:.1f} ms a rank); {peak / 1e6:.0f} MB",
            flush=True,
        )


if __name__ == "__main__":
    main()
