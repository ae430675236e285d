"""What %%gpumem costs on the resnet workload, and how soon %gpumem answers.

python -m benchmarks.memory
"""

import contextlib
import io
import statistics
import time

import torch
from IPython.core.interactiveshell import InteractiveShell

from benchmarks import workloads

# (rounds in the cell, pairs of cells with and without the magic)
SIZES = ((1, 11), (8, 7))


def seconds(shell, cell):
    """The whole cell, with its report in both forms."""
    with contextlib.redirect_stdout(io.StringIO()):
        start = time.perf_counter()
        shell.run_cell(cell, store_history=True).raise_error()
        return time.perf_counter() - start


def overhead(shell, rounds, pairs):
    cell = f"for _round in range({rounds}):\n    workload()\ntorch.cuda.synchronize()"
    times = [(seconds(shell, cell), seconds(shell, f"%%gpumem -o memory\n{cell}")) for _ in range(pairs)]
    plain = statistics.median(plain for plain, _ in times)
    ratio = statistics.median(measured / plain for plain, measured in times)
    gpu = shell.user_ns["memory"].gpus[0]
    print(f"resnet, {rounds} round(s): {plain * 1e3:.0f} ms plain, {ratio:.3f} times (target 1.03)")
    print(f"  ratios {[round(measured / plain, 3) for plain, measured in times]}")
    print(f"  peak at {gpu.peak_line and gpu.peak_line.source!r}, exact: {gpu.peak_line_is_exact}")
    return ratio


def answer(shell):
    shell.user_ns["model"] = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(500))).cuda()
    shell.user_ns["numbers"] = [float(number) for number in range(10**6)]
    times = [seconds(shell, "%gpumem") for _ in range(5)]
    print(f"%gpumem: {times[0]:.3f} s at first, then {statistics.median(times[1:]):.3f} s (target 0.3)")
    return max(times)


def main(shell):
    shell.display_formatter.active_types = ["text/plain", "text/html"]
    shell.user_ns["torch"] = torch
    answer_s = answer(shell)
    shell.run_cell("del model, numbers")
    shell.user_ns["workload"] = workloads.resnet()
    seconds(shell, "%%gpumem\nworkload()\nworkload()")
    empty = statistics.median(seconds(shell, "%%gpumem\npass") - seconds(shell, "pass") for _ in range(9))
    print(f"%%gpumem on an empty cell: {empty * 1e3:.1f} ms")
    return {"resnet": [overhead(shell, *size) for size in SIZES], "answer_s": answer_s}


if __name__ == "__main__":
    ipython = InteractiveShell.instance()
    ipython.run_line_magic("load_ext", "gpuprof_ext")
    main(ipython)
