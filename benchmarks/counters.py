"""What --counters adds to a trace. Needs a GPU to itself, and permission to read its counters.

    python -m benchmarks.counters [ROUNDS]

Targets: a traced workload takes at most 1.03 times as long. A window of 500 ms costs at most 1 s and 200 MB
more. Fifty traces in a row, some interrupted, leave the process sound and as fast as before.
"""

import gc
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import torch

import gpuprof_ext as gp
from benchmarks.loops import workloads
from benchmarks.overhead import seconds
from gpuprof_ext.capture.cupti.state import state


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def window(run, **options):
    """The seconds from the start to the kernels' table, beyond the code's own, and the most memory added."""
    sizes, done = [resident_bytes()], threading.Event()

    def look():
        while not done.wait(0.01):
            sizes.append(resident_bytes())

    (looker := threading.Thread(target=look)).start()
    began = time.perf_counter()
    with gp.record(**options) as recording:
        opened = time.perf_counter()
        while time.perf_counter() < opened + 0.5:
            seconds(run)
        own = time.perf_counter() - opened
    top = recording.trace.kernels()[0]
    spent = time.perf_counter() - began - own
    done.set()
    looker.join()
    if bool(top.bound) != options["counters"] or recording.trace.summary().warnings:
        print(f"Not sound: bound {top.bound}", *recording.trace.summary().warnings)
    return spent, max(sizes) - sizes[0]


def slowdown(run, rounds):
    """Each run with counters, over the mean of the traced runs on either side of it."""
    seconds(run)
    gc.collect()
    gc.freeze()
    plain, ratios = [seconds(run, gp.record)], []
    for _ in range(rounds):
        counted = seconds(run, lambda: gp.record(counters=True))
        plain.append(seconds(run, gp.record))
        ratios.append(2 * counted / sum(plain[-2:]))
    return median(ratios), min(ratios), max(ratios)


def in_a_row(run, count=50):
    """Every third is interrupted: in its start, its code or its end. Returns how many others had figures."""
    good = 0
    for number in range(count):
        interrupted = number % 3 == 1
        with suppress(KeyboardInterrupt):
            if interrupted:
                threading.Timer(0.005 * number, os.kill, (os.getpid(), signal.SIGINT)).start()
            with gp.record(counters=True) as recording:
                run()
            good += not interrupted and recording.trace.kernels()[0].bound == "compute"
            time.sleep(2 * interrupted)  # the interrupt ends this
    return f"{good} of {sum(number % 3 != 1 for number in range(count))}"


def print_windows(gemm):
    window(gemm, counters=False)
    for options in ({}, {}, {"duration": "500ms"}):
        plain, counted = (window(gemm, counters=counters, **options) for counters in (False, True))
        print(
            f"500 ms {options}: {counted[0] - plain[0]:.2f} s and {(counted[1] - plain[1]) / 1e6:.0f} MB more"
        )


def print_endurance(gemm, launch):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    before, size = [min(seconds(each) for _ in range(5)) for each in (launch, gemm)], resident_bytes()
    good = in_a_row(gemm)
    after = [min(seconds(each) for _ in range(5)) for each in (launch, gemm)]
    print(f"50 in a row: {good} whole ones had figures. CUPTI is attached afterwards: {state.attached}.")
    print(
        f"launch and gemm then take {after[0] / before[0]:.3f} and {after[1] / before[1]:.3f} times as long,"
    )
    print(f"and the process has {(resident_bytes() - size) / 1e6:.0f} MB more.")


def main(rounds):
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {rounds} rounds")
    print_windows(workloads.gemm(20))
    for name in ("launch", "resnet", "gpt", "gemm"):
        print(name, "{:.3f} ({:.3f} to {:.3f})".format(*slowdown(getattr(workloads, name)(), rounds)))
    print_endurance(workloads.gemm(20), workloads.launch())


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 9)
