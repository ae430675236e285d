"""From scopes on host threads to the GPU work that was launched inside them."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from ..events import COLUMNS, GPU_KINDS, UNKNOWN, Events, Indices, Kind, Mask
from ..intervals import innermost, reduce_slices, union

# An argument of a launch, so that a slice and its export know what only the whole trace could tell.
_CALLER = "For thread"
# Between backward()'s fill and its first kernel, other threads get this far. More is a forward pass.
_MOST_KERNELS_BETWEEN = 4
# A thread that runs forward passes launches at least this share of the busiest thread's kernels.
_TRAINING_SHARE = 0.25
# A report asks a dozen times.
_autograd_lanes: WeakKeyDictionary[Events, Mask] = WeakKeyDictionary()


def positions_by(keys: NDArray[Any]) -> Mapping[int, Indices]:
    """Where each key occurs, in order. Any other key gives no positions."""
    order = np.argsort(keys, kind="stable")
    parts = np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(keys) else []
    return defaultdict(lambda: order[:0], {int(keys[part[0]]): part for part in parts})


def positions_by_thread(lanes: NDArray[np.int32], callers: NDArray[np.int32]) -> Mapping[int, Indices]:
    """For each lane, the positions of the calls that were made on it or for it, in order."""
    twice = np.repeat(np.arange(len(lanes)), 1 + (lanes != callers))
    keys = np.where(np.diff(twice, prepend=UNKNOWN) == 0, callers[twice], lanes[twice])
    return defaultdict(lambda: twice[:0], {lane: twice[part] for lane, part in positions_by(keys).items()})


def work_by_launch(events: Events) -> Indices:
    """The GPU events whose host call is in the trace, in the order of those calls."""
    work = np.flatnonzero(events.is_kind(*GPU_KINDS) & (events.launch != UNKNOWN))
    return work[np.argsort(events.start[events.launch[work]], kind="stable")]


def scope_around(events: Events, ranges: Indices, calls: Indices) -> Indices:
    """The innermost of those ranges around each call, or UNKNOWN."""
    found = np.full(len(calls), UNKNOWN, np.intp)
    calls_on = positions_by(np.where(calls == UNKNOWN, UNKNOWN, events.lane[calls]))
    for lane, part in positions_by(events.lane[ranges]).items():
        own, inside = ranges[part], calls_on[lane]
        which = innermost(events.start[own], events.end[own], events.start[calls[inside]])
        found[inside] = np.append(own, UNKNOWN)[which]
    return found


def autograd_lanes(events: Events) -> Mask:
    """For each lane, whether it is one of autograd's own threads."""
    if events not in _autograd_lanes:
        _autograd_lanes[events] = _find_autograd_lanes(events)
    return _autograd_lanes[events]


def _find_autograd_lanes(events: Events) -> Mask:
    is_autograd = np.array(["autograd" in lane.name for lane in events.lanes], bool)
    # Some traces name no threads, but their operators give autograd's away.
    in_engine = np.array([name.startswith("autograd::engine") for name in events.names], bool)
    nodes = np.flatnonzero(in_engine[events.name]) if in_engine.any() else np.empty(0, np.intp)
    nodes = nodes[~is_autograd[events.lane[nodes]]]
    if not len(nodes):
        return is_autograd
    launches = events.launch[events.is_kind(*GPU_KINDS) & (events.launch != UNKNOWN)]
    launches_on = positions_by(events.lane[launches])
    for lane, part in positions_by(events.lane[nodes]).items():
        # The thread that calls backward() runs the nodes of CPU tensors, but launches mostly outside them.
        times = events.start[launches[launches_on[lane]]]
        inside = union(events.start[nodes[part]], events.end[nodes[part]]).within(times, times + 1)
        is_autograd[lane] = 2 * inside.sum() >= len(times)
    return is_autograd


def calling_lanes(events: Events, calls: Indices) -> NDArray[np.int32]:
    """The thread for which each host call was made: autograd's work for the one that waits in backward()."""
    lanes, is_autograd = events.lane[calls], autograd_lanes(events)
    backward = np.flatnonzero(is_autograd[lanes])
    if len(backward):
        work = work_by_launch(events)
        work_of = positions_by(events.process_of(work))
        fills = np.array(["FillFunctor" in name for name in events.names], bool)
        for process, part in positions_by(events.process_of(calls[backward])).items():
            own = backward[part]
            waiting = _waiting_lanes(events, work[work_of[process]], calls[own], is_autograd, fills)
            lanes[own] = np.where(waiting == UNKNOWN, lanes[own], waiting)
    threads = {(lane.process, lane.id): at for at, lane in enumerate(events.lanes) if lane.device is None}
    noted = np.flatnonzero(np.array([_CALLER in args for args in events.arg_sets])[events.args[calls]])
    for key, part in positions_by(
        events.args[calls[noted]] * np.int64(len(events.lanes)) + lanes[noted]
    ).items():
        args, lane = divmod(key, len(events.lanes))
        if isinstance(thread := events.arg_sets[args][_CALLER], int | str):
            lanes[noted[part]] = threads.get((events.lanes[lane].process, thread), lane)
    return lanes


def _waiting_lanes(
    events: Events, work: Indices, calls: Indices, is_autograd: Mask, fills: Mask
) -> NDArray[np.int32]:
    """The thread that waits in backward() during each of autograd's calls, or UNKNOWN.

    It is the one that filled in the first gradient and has launched nothing since. Where backward() was given
    that gradient, it is the last to have launched anything among those that run forward passes. Both
    use the streams that autograd uses, and neither describes a thread that uploads or prepares batches.
    """
    by_autograd = is_autograd[events.lane[events.launch[work]]]
    backward, work = work[by_autograd], work[~by_autograd]
    lanes, launched = events.lane[events.launch[work]], events.start[events.launch[work]]
    kernels = events.kind[work] == Kind.KERNEL
    if not kernels.any():
        return np.full(len(calls), UNKNOWN, np.int32)
    if (beside := kernels & np.isin(events.lane[work], events.lane[backward])).any():
        kernels = beside
    place = np.arange(len(work))
    last = np.searchsorted(launched, events.start[calls], side="right") - 1

    def latest(chosen: Mask) -> Indices:
        return np.append(np.maximum.accumulate(np.where(chosen, place, UNKNOWN)), UNKNOWN)[last]

    thread = np.unique(lanes, return_inverse=True)[1]
    counts = np.bincount(thread, kernels)
    trainer = latest((counts >= _TRAINING_SHARE * counts.max())[thread])

    answered = np.append(events.start[events.launch[backward]], np.iinfo(np.int64).max)
    until = np.searchsorted(launched, answered[np.searchsorted(answered, launched)], side="right")
    so_far = np.cumsum(kernels)
    prompt = so_far[until - 1] - so_far <= _MOST_KERNELS_BETWEEN
    seed = latest(kernels & fills[events.name[work]] & prompt)
    following, order = np.full(len(work), len(work)), np.argsort(lanes, kind="stable")
    following[order[:-1]] = np.where(np.diff(lanes[order]) == 0, order[1:], len(work))
    found = np.where((seed != UNKNOWN) & (following[seed] > last), seed, trainer)
    return np.where(found == UNKNOWN, UNKNOWN, lanes[found]).astype(np.int32)


def with_callers_noted(events: Events, calls: Indices, callers: NDArray[np.int32]) -> Events:
    """Write down the `calling_lanes` of autograd's calls, before the evidence for them is cut away."""
    backward = autograd_lanes(events)[events.lane[calls]] | (callers != events.lane[calls])
    calls, count = calls[backward], len(events.lanes)
    pairs, which = np.unique(events.args[calls] * np.int64(count) + callers[backward], return_inverse=True)
    args = events.args.copy()
    args[calls] = len(events.arg_sets) + which
    noted = ({**events.arg_sets[pair // count], _CALLER: events.lanes[pair % count].id} for pair in pairs)
    return replace(events, args=args, arg_sets=(*events.arg_sets, *noted))


def with_gpu_ranges(events: Events) -> Events:
    """Add a GPU_RANGE for each range and step, on each stream where it launched work, spanning that work."""
    scopes = np.flatnonzero(events.is_kind(Kind.RANGE, Kind.STEP))
    if not len(scopes):
        return events
    scopes = scopes[np.argsort(events.start[scopes], kind="stable")]
    work = work_by_launch(events)
    calls = events.launch[work]
    of_thread = positions_by_thread(events.lane[calls], calling_lanes(events, calls))
    of_process = positions_by(events.process_of(calls))
    parts = [events]
    for lane, part in positions_by(events.lane[scopes]).items():
        own = scopes[part]
        is_step = events.kind[own] == Kind.STEP
        parts += _projected(events, own[~is_step], work[of_thread[lane]])
        if is_step.any():
            parts += _projected(events, own[is_step], work[of_process[events.lanes[lane].process]])
    columns: dict[str, Any] = {
        name: np.concatenate([getattr(part, name) for part in parts]) for name in COLUMNS
    }
    return replace(events, **columns)


def _projected(events: Events, scopes: Indices, work: Indices) -> list[Events]:
    """The columns of the GPU ranges of scopes that are sorted by start, stream by stream."""
    parts = []
    edges = np.stack([events.start[scopes], events.end[scopes]])
    reached = np.maximum.accumulate(edges[1])
    for stream, part in positions_by(events.lane[work]).items() if len(scopes) else ():
        own = work[part]
        launched = events.start[events.launch[own]]
        # A stream that lives for one request need not look at the scopes of all the others.
        near = slice(np.searchsorted(reached, launched[0]), np.searchsorted(edges[0], launched[-1], "right"))
        bounds = np.searchsorted(launched, edges[:, near])
        used = bounds[0] < bounds[1]
        first, stop = bounds[:, used]
        parts.append(
            Events.of(
                start=reduce_slices(np.minimum, events.start[own], first, stop),
                end=reduce_slices(np.maximum, events.end[own], first, stop),
                kind=np.full(used.sum(), Kind.GPU_RANGE),
                name=events.name[scopes[near][used]],
                lane=np.full(used.sum(), stream),
            )
        )
    return parts
