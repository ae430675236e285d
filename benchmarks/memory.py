"""What %%gpumem costs on the resnet workload, and how soon %gpumem answers.

python -m benchmarks.memory

Targets: 1.03 times the plain cell, which the short cell only just meets, and an answer within 0.3 s.
"""

import contextlib
import io
import statistics
import time

import numpy as np
import torch
from IPython.core.interactiveshell import InteractiveShell

from benchmarks import workloads

# (rounds in the cell, pairs of cells with and without the magic)
SIZES = ((1, 151), (8, 25))


def seconds(shell, cell):
    """The whole cell, with its report in both forms."""
    with contextlib.redirect_stdout(io.StringIO()):
        start = time.perf_counter()
        shell.run_cell(cell, store_history=True).raise_error()
        return time.perf_counter() - start


def overhead(shell, rounds, pairs):
    """Each measured cell is divided by the mean of the plain ones on either side, as in overhead.py."""
    work = f"for _round in range({rounds}): workload()"
    cell = f"began = clock()\n{work}\ntorch.cuda.synchronize(); took = clock() - began"

    def timed(header):
        return seconds(shell, header + cell), shell.user_ns["took"]

    plain, measured = [timed("")], []
    for _ in range(pairs):
        measured.append(timed("%%gpumem\n"))
        plain.append(timed(""))
    ratios = 2 * np.array(measured) / (np.array(plain[:-1]) + np.array(plain[1:]))
    low, middle, high = np.percentile(ratios, [25, 50, 75], axis=0)
    print(f"resnet, {rounds} round(s), {np.median(plain, axis=0)[1] * 1e3:.0f} ms plain (target 1.03):")
    for at, part in enumerate(("the whole cell with its report", "the code itself")):
        print(f"  {part}: {middle[at]:.3f} times, quartiles {low[at]:.3f} to {high[at]:.3f}")
    timed("%%gpumem -o memory\n")
    gpu = shell.user_ns["memory"].gpus[0]
    print(f"  peak at {gpu.peak_line and gpu.peak_line.source!r}, exact: {gpu.peak_line_is_exact}")
    return float(middle[0])


def answer(shell):
    shell.user_ns["model"] = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(500))).cuda()
    shell.user_ns["numbers"] = [float(number) for number in range(10**6)]
    times = [seconds(shell, "%gpumem") for _ in range(5)]
    print(f"%gpumem: {times[0]:.3f} s at first, then {statistics.median(times[1:]):.3f} s (target 0.3)")
    return max(times)


def main(shell):
    shell.display_formatter.active_types = ["text/plain", "text/html"]
    shell.user_ns.update(torch=torch, clock=time.perf_counter)
    answer(shell)
    shell.run_cell("del model, numbers")
    shell.user_ns["workload"] = workloads.resnet()
    seconds(shell, "%%gpumem\nworkload()\nworkload()")
    empty = statistics.median(seconds(shell, "%%gpumem\npass") - seconds(shell, "pass") for _ in range(9))
    print(f"%%gpumem on an empty cell: {empty * 1e3:.1f} ms")
    for size in SIZES:
        overhead(shell, *size)


if __name__ == "__main__":
    ipython = InteractiveShell.instance()
    ipython.run_line_magic("load_ext", "gpuprof_ext")
    main(ipython)
