"""Pauses of a host thread that were waits, although no call shows them."""

import numpy as np

from ...model.causes.projection import autograd_lanes, calling_lanes
from ...model.events import UNKNOWN, Indices, Kind
from ...model.intervals import Times
from ..tables.groups import split_by
from .items import Edges, Items, ends_of
from .waits import HOST_FUNCTION_NS

# Shorter pauses between a thread's calls are its own work.
_PAUSE_NS = 200_000
# A thread with less than this share of the busiest one's calls serves that, as one that prefetches does.
_SERVING_SHARE = 0.25
# A thread that waited for the GPU is back within this time and share of its pause, and not just once.
_WAKING_NS, _WAKING_SHARE, _LEAST_WAKINGS = 300_000, 0.1, 3


def hand_overs(items: Items) -> Edges:
    """To each call that came after such a wait, from what ended it."""
    source = np.full(items.calls, UNKNOWN, np.intp)
    pause = items.pauses(items.calls, items.start[items.bounds[:-1]].min() - _PAUSE_NS)
    if items.threads > 1:
        turns = _between_threads(items, pause), _by_host_functions(items, pause), _with_autograd(items)
        for waiting, ended in turns:
            source[waiting] = ends_of(ended)
    waiting, ended = _for_the_gpu(items, pause)
    later = (source[waiting] < 0) | (items.end[ended] > items.time[source[waiting]])
    source[waiting[later]] = ends_of(ended[later])
    waiting = np.flatnonzero(source != UNKNOWN)
    return items.possible(Edges(source[waiting], 2 * waiting))


def _latest_elsewhere(items: Items, calls: Indices) -> tuple[Indices, Indices]:
    """Those of the calls before which another thread's was the last to return, and that one."""
    by_end = calls[np.argsort(items.end[calls], kind="stable")]
    # A call of no length must not find itself.
    at = np.searchsorted(items.end[by_end], np.minimum(items.start[calls], items.end[calls] - 1), "right") - 1
    other = (at != UNKNOWN) & (items.queue[by_end[at]] != items.queue[calls])
    return calls[other], by_end[at[other]]


def _with_autograd(items: Items) -> tuple[Indices, Indices]:
    """backward() hands over to autograd's threads, and goes on when they are done."""
    events, calls = items.events, np.arange(items.calls)
    is_autograd = autograd_lanes(events)[events.lane[items.event[calls]]]
    parts = [(calls[:0], calls[:0])]
    if is_autograd.any():
        for _, family in split_by(calling_lanes(events, items.event[calls]), calls):
            waiting, ended = _latest_elsewhere(items, family)
            across = is_autograd[waiting] != is_autograd[ended]
            parts.append((waiting[across], ended[across]))
    return np.concatenate([part[0] for part in parts]), np.concatenate([part[1] for part in parts])


def _between_threads(items: Items, pause: Times) -> tuple[Indices, Indices]:
    """A serving thread keeps pace with the others. Any other waited only if they took turns."""
    waiting, ended = _latest_elsewhere(items, np.arange(items.calls))
    pause, lag = pause[waiting], items.start[waiting] - items.end[ended]
    counts = np.diff(items.bounds[: items.threads + 1])
    serves = counts[items.queue[waiting]] < _SERVING_SHARE * counts.max()
    rests = items.is_first[ended + 1] | (items.start[ended + 1] - items.start[waiting] >= _PAUSE_NS)
    waited = (pause >= _PAUSE_NS) & (serves | items.is_first[waiting] | rests & (2 * lag < pause))
    return waiting[waited], ended[waited]


def _by_host_functions(items: Items, pause: Times) -> tuple[Indices, Indices]:
    """A host function behind one thread's work wakes another, which only copies. JAX reads results so."""
    if not len(queued := items.host_functions):
        return queued, queued
    launches = items.launch[items.work[items.events.kind[items.event[items.work]] == Kind.KERNEL]]
    calls = np.flatnonzero(pause >= _PAUSE_NS)
    calls = calls[~np.isin(items.queue[calls], items.queue[launches[launches != UNKNOWN]])]
    source = np.full(items.calls, UNKNOWN, np.intp)
    for thread, own in split_by(items.queue[calls], calls):
        others = queued[items.queue[queued] != thread]
        work = items.latest_work[others]
        # The function runs once it is queued and the work is done.
        causes = np.where(items.end[work] > items.end[others], work, others)
        if len(causes := causes[np.argsort(items.end[causes], kind="stable")]):
            at = np.searchsorted(items.end[causes], items.start[own], "right") - 1
            lag = items.start[own] - items.end[causes[at]]
            woken = (at != UNKNOWN) & (lag < pause[own]) & (lag <= HOST_FUNCTION_NS)
            source[own[woken]] = causes[at[woken]]
    waiting = np.flatnonzero(source != UNKNOWN)
    return waiting, source[waiting]


def _for_the_gpu(items: Items, pause: Times) -> tuple[Indices, Indices]:
    """JAX waits without a call, and other profilers leave some out. Ours has all of the CUDA runtime's."""
    events = items.events
    calls = np.flatnonzero((pause >= _PAUSE_NS) & ~items.is_first[: items.calls])
    if not len(calls) or (events.provenance.is_ours and (events.kind == Kind.RUNTIME).any()):
        return calls[:0], calls[:0]
    work = items.latest_work[calls - 1]
    lag = items.start[calls] - items.end[work]
    woken = (work != UNKNOWN) & (lag >= 0) & (lag <= np.minimum(_WAKING_NS, _WAKING_SHARE * pause[calls]))
    # By chance, some of many pauses end just after the GPU's work.
    woken &= woken.sum() >= max(_LEAST_WAKINGS, np.count_nonzero((lag >= 0) & (lag < pause[calls])) / 2)
    return calls[woken], work[woken]
