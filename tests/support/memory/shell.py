"""Driving %gpumem in a shell."""

import sys
import traceback

from gpuprof_ext.memory.sampling.sampler import Sampler
from tests.support.jobs import wait_for

MIB, GIB = 2**20, 2**30


def run(shell, cell):
    """Run a cell as a user would, and return what it put in `result`."""
    shell.run_cell(cell, store_history=True).raise_error()
    return shell.user_ns.pop("result", None)


def fail(shell, cell):
    """Run a cell that raises, and return the error's class only, so that the test holds no frame."""
    error = shell.run_cell(cell, store_history=True).error_in_exec
    assert error
    return type(error)


def holders(shell):
    """The holders, each under its first name."""
    state = run(shell, "%gpumem -q -o result")
    return {holder.name.split(" = ")[0]: holder for holder in state.holders}


def await_sampler_end():
    """Its thread is unknown to `threading`, and nothing waits for it."""

    def codes():
        tops = list(sys._current_frames().values())
        return [frame.f_code for top in tops for frame, _ in traceback.walk_stack(top)]

    wait_for(lambda: Sampler._run.__code__ not in codes(), seconds=30)
