"""Telling compilation, loading and set-up from the host's ordinary work."""

import re

import numpy as np

from ...model.compiler_events import RECOMPILE
from ...model.events import UNKNOWN, Events, Indices, Kind, Mask
from ...model.intervals import Spans, union
from ..tables.groups import covered, durations, launches_of, named, of_kind
from ..tables.idle import Gaps

# Triton, CuPy, Numba and XLA hand fresh code to the driver through these.
COMPILED = re.compile(r"ModuleLoad|LinkComplete")
# CUDA loads a library's kernels when the first of them is needed.
FIRST_USE = re.compile(r"LibraryLoad")
_LOADING = re.compile(r"LibraryLoad|Init$|CtxCreate|PrimaryCtxRetain|GraphInstantiate")
_COMPILING = re.compile(rf"dynamo_timed|compile_inner|backend_compile|^Xla(Compil|Autotun)|^{RECOMPILE}$")
# These are slow whenever a queue is full or another thread holds the driver's lock.
_ROUTINE = re.compile(
    r"Launch|Memcpy|Memset|Event(Record|Query)|Stream(Wait|Query|Write|Batch|AddCallback)|Captur"
)
# A call that does not wait takes some µs. One that takes a hundred times that is loading something.
_SLOW_CALL_NS = 500_000
# Libraries do much of their set-up outside CUDA calls. A gap with this share inside them is all set-up.
_TELLING_SHARE = 0.25


def startup_spans(
    events: Events, calls: Indices, kernels: Indices, gaps: Gaps, busy: Spans, growth: Indices, usual: Indices
) -> Spans:
    """The GPU's idle time that went to first calls, from the first host call on.

    `growth` are allocations that stay, and `usual` the calls that are slow at any time.
    """
    if not len(calls):
        return union(busy.start[:0], busy.end[:0])
    slow = calls[durations(events, calls) >= _SLOW_CALL_NS]
    slow = slow[~np.isin(slow, usual)]
    if len(slow):
        slow = slow[~named(events, slow, _ROUTINE.search) | np.isin(slow, _first_launches(events, kernels))]
    loads = calls[named(events, calls, lambda name: COMPILED.search(name) or _LOADING.search(name))]
    setup = covered(events, np.concatenate([slow, loads, growth, compilations(events, calls)]))
    if not len(setup.start):
        return setup

    start = np.append(min(events.start[calls[0]], setup.start[0], busy.start[0]), busy.end[:-1])
    end = busy.start

    def hold(pattern: re.Pattern[str]) -> Mask:
        times = events.start[loads[named(events, loads, pattern.search)]]
        return np.searchsorted(times, end) > np.searchsorted(times, start)

    # cuDNN's first convolution reads its own files for 100 ms or more, and then loads kernels in 1 ms.
    before, after = events.stack[gaps.previous], events.stack[gaps.next]
    within_one_line = np.append(False, (before == after) & (after != 0))
    whole = hold(COMPILED) | (hold(FIRST_USE) & within_one_line)
    whole |= setup.within(start, end) >= _TELLING_SHARE * (end - start)
    return Spans(start[whole & (start < end)], end[whole & (start < end)])


def compilations(events: Events, calls: Indices) -> Indices:
    """The calls that hand over fresh code, and the scopes in which it is made."""
    scopes = of_kind(events, Kind.RANGE, Kind.OPERATOR, Kind.PYTHON, Kind.OTHER)
    return np.append(
        calls[named(events, calls, COMPILED.search)], scopes[named(events, scopes, _COMPILING.search)]
    )


def _first_launches(events: Events, kernels: Indices) -> Indices:
    """The call that first launched each kernel, which is when CUDA loads it."""
    first = np.full(len(events.names), UNKNOWN, np.intp)
    np.put(first, events.name[kernels[::-1]], kernels[::-1])
    return launches_of(events, first[first != UNKNOWN])
