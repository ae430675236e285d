"""Whether a forked process can be traced.

CUDA does not survive a fork, and neither does CUPTI. But a process that has not started CUDA may fork workers
that do, as notebook launchers do. So the native collector leaves CUPTI for the length of such a fork.
"""

import os
from functools import cache

from .cupti import library
from .cupti.state import state
from .driver import has_started_cuda


def inherited_cuda() -> bool:
    """Whether this process was forked from one that had started CUDA, and so can never use it."""
    return state.inherited_cuda


@cache
def watch() -> None:
    """Python cannot take such hooks back. Between recordings they only note whether CUDA has started."""
    os.register_at_fork(before=_before, after_in_child=_in_child)
    if library.is_built():
        # Not through Python, where an interrupt could skip it.
        os.register_at_fork(after_in_parent=library.load().gp_come_back)


def _before() -> None:
    state.has_cuda_at_fork = state.inherited_cuda or has_started_cuda()
    if not state.has_cuda_at_fork and library.is_built():
        library.load().gp_step_aside()


def _in_child() -> None:
    state.inherited_cuda = state.has_cuda_at_fork
