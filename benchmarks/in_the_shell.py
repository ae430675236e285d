"""What %load_ext costs, and what a traced cell costs a loop that launches nothing.

python -m benchmarks.in_the_shell

Targets: 100 ms for %load_ext, and 1.3 times the untraced loop.
"""

import sys
import time
from statistics import median

from IPython.core.interactiveshell import InteractiveShell

LOOP = """
began = time.perf_counter()
total = 0
for turn in range(10_000_000):
    total += turn
took = time.perf_counter() - began"""


def loop_seconds(shell, header):
    shell.run_cell(header + LOOP).raise_error()
    return shell.user_ns["took"]


def main():
    shell = InteractiveShell.instance(user_ns={"time": time})
    began = time.perf_counter()
    shell.run_cell("%load_ext gpuprof_ext").raise_error()
    heavy = sorted({"torch", "plotly", "numpy", "anywidget"} & set(sys.modules))
    print(f"%load_ext: {1000 * (time.perf_counter() - began):.0f} ms; heavy imports: {heavy or 'none'}")
    ratios = [loop_seconds(shell, "%%gputrace --quiet") / loop_seconds(shell, "") for _ in range(5)]
    # This raises if the cells ran untraced.
    sys.modules["gpuprof_ext"].last()
    print(f"10 million turns of Python {sys.version.split()[0]}, traced over untraced: {median(ratios):.2f}")


if __name__ == "__main__":
    main()
