"""What the code pays while nothing is being recorded. Needs a GPU to itself.

    python -m benchmarks.outside_the_window [ROUNDS]

As in overhead.py, each timed run is divided by the untraced runs on either side of it.
"""

import ctypes
import sys
import time
from contextlib import contextmanager

import torch

import gpuprof_ext as gp
from benchmarks import overhead
from benchmarks.loops import workloads
from gpuprof_ext.capture.cupti import libcupti

_KERNEL_RECORDS = 10


@contextmanager
def after_a_window(**options):
    x = torch.zeros(256, device="cuda")
    with gp.record(**options):
        # The window closes, and its report is made, while the code goes on launching.
        began = time.monotonic()
        while time.monotonic() - began < 0.15:
            x.add_(1)
        yield
    with gp.record():
        pass


@contextmanager
def left_attached():
    with gp.record(detach="never"):
        torch.zeros(1, device="cuda")
    yield
    with gp.record():
        pass


@contextmanager
def any_cupti_that_has_recorded():
    """The floor for staying attached: no callback, and kernel records switched on and off again."""
    found = libcupti.load(libcupti.find())
    library = ctypes.CDLL(found.path)
    library.cuptiActivityEnable(_KERNEL_RECORDS)
    library.cuptiActivityDisable(_KERNEL_RECORDS)
    yield
    found.finalize()


WAYS = {
    "after --duration": lambda: after_a_window(duration="10ms"),
    "the same with --ops": lambda: after_a_window(duration="10ms", ops=True),
    "after a window, attached": lambda: after_a_window(duration="10ms", detach="never"),
    "left attached": left_attached,
    "CUPTI's floor, attached": any_cupti_that_has_recorded,
}


def main(rounds):
    results = {
        name: overhead.measure(getattr(workloads, name)(), WAYS, rounds) for name in overhead.HOST_BOUND
    }
    overhead.print_ratios(results, rounds)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 9)
