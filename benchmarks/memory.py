"""What %%gpumem costs on the resnet workload and over a long run, and how soon %gpumem answers.

python -m benchmarks.memory [SHARE_OF_THE_PAIRS]

Targets: 1.10 times the plain cell, level memory over 10,000 steps, and an answer within 0.3 s.
"""

import contextlib
import io
import statistics
import sys
import time

import numpy as np
import psutil
import torch
from IPython.core.interactiveshell import InteractiveShell

from benchmarks.loops import workloads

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
    print(f"resnet, {rounds} round(s), {np.median(plain, axis=0)[1] * 1e3:.0f} ms plain (target 1.10):")
    for at, part in enumerate(("the whole cell with its report", "the code itself")):
        print(f"  {part}: {middle[at]:.3f} times, quartiles {low[at]:.3f} to {high[at]:.3f}")
    timed("%%gpumem -o memory\n")
    gpu = shell.user_ns["memory"].gpus[0]
    print(f"  peak at {gpu.peak_line and gpu.peak_line.source!r}, exact: {gpu.peak_line_is_exact}")
    print(f"  {gpu.peak_parts}")
    return float(middle[0])


def long_run(shell):
    """The process's resident memory after each tenth of 10,000 steps, with and without the magic."""
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4))).cuda()
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.001), torch.randn(8, 64, device="cuda")

    def train(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
        return psutil.Process().memory_info().rss / 2**20

    shell.user_ns["train"] = train
    for header in ("", "%%gpumem\n"):
        seconds(shell, f"{header}resident = [train(0), *(train(1000) for _ in range(10))]")
        start, *sizes = shell.user_ns["resident"]
        grown = " ".join(f"{size - start:.1f}" for size in sizes)
        print(f"{header.strip() or 'plain'}: MiB more after each 1,000 steps: {grown}")


def answer(shell):
    shell.user_ns["model"] = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(500))).cuda()
    shell.user_ns["numbers"] = [float(number) for number in range(10**6)]
    times = [seconds(shell, "%gpumem") for _ in range(5)]
    print(f"%gpumem: {times[0]:.3f} s at first, then {statistics.median(times[1:]):.3f} s (target 0.3)")
    return max(times)


def main(shell, share=1.0):
    shell.display_formatter.active_types = ["text/plain", "text/html"]
    shell.user_ns.update(torch=torch, clock=time.perf_counter)
    answer(shell)
    shell.run_cell("del model, numbers")
    shell.user_ns["workload"] = workloads.resnet()
    seconds(shell, "%%gpumem\nworkload()\nworkload()")
    empty = statistics.median(seconds(shell, "%%gpumem\npass") - seconds(shell, "pass") for _ in range(9))
    print(f"%%gpumem on an empty cell: {empty * 1e3:.1f} ms")
    for rounds, pairs in SIZES:
        overhead(shell, rounds, round(pairs * share))
    long_run(shell)


if __name__ == "__main__":
    ipython = InteractiveShell.instance()
    ipython.run_line_magic("load_ext", "gpuprof_ext")
    main(ipython, *map(float, sys.argv[1:]))
