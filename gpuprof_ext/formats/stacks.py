"""Gives host calls and their GPU work the Python stack that a foreign trace shows around them."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..model.combine import intern
from ..model.events import CALL_KINDS, UNKNOWN, Events, Frame, Indices, Kind
from ..model.intervals import Times
from ..model.projection import autograd_lanes, positions_by
from ..model.source.user_code import is_users, without_generated

_FUNCTION = re.compile(r"(.*)\((\d{1,9})\): (.*)")
_DEEPEST = 256


def with_stacks(events: Events) -> Events:
    functions = np.flatnonzero(events.kind == Kind.PYTHON)
    calls = np.flatnonzero(events.is_kind(*CALL_KINDS))
    if not len(functions) or not len(calls):
        return events
    # For a function its caller, and for a call the innermost function around it.
    parent = np.full(len(events), UNKNOWN, np.intp)
    calls_on = positions_by(events.lane[calls])
    for lane, part in positions_by(events.lane[functions]).items():
        _link(events, functions[part], calls[calls_on[lane]], parent)
    _adopt_backward_calls(events, functions, calls[parent[calls] == UNKNOWN], parent)

    calls = calls[parent[calls] != UNKNOWN]
    innermost, which = np.unique(parent[calls], return_inverse=True)
    stacks, found = _stacks_of(events, innermost, parent)
    stack = np.zeros(len(events), np.int32)
    stack[calls] = found[which]
    work = events.launch != UNKNOWN
    stack[work] = stack[events.launch[work]]
    return replace(events, stack=stack, stacks=stacks)


def _link(events: Events, functions: Indices, calls: Indices, parent: Indices) -> None:
    """Among nested functions, the one at a given depth is the latest that began at that depth."""
    functions = functions[events.end[functions] > events.start[functions]]
    functions = functions[np.lexsort((-events.end[functions], events.start[functions]))]
    starts, ends = events.start[functions], np.sort(events.end[functions])
    count = len(functions)
    if not count:
        return
    place = np.arange(count)
    depth = place + 1 - np.searchsorted(ends, starts, side="right")
    by_depth = np.argsort(depth, kind="stable")
    keys = depth[by_depth] * count + by_depth

    def latest(wanted_depth: Times, up_to: Times) -> Indices:
        found = by_depth[np.searchsorted(keys, wanted_depth * count + up_to, side="right") - 1]
        return np.where((wanted_depth > 0) & (depth[found] == wanted_depth), functions[found], UNKNOWN)

    parent[functions] = latest(depth - 1, place)
    middles = events.start[calls] + (events.end[calls] - events.start[calls]) // 2
    begun = np.searchsorted(starts, middles, side="right")
    parent[calls] = latest(begun - np.searchsorted(ends, middles, side="right"), begun - 1)


def _adopt_backward_calls(events: Events, functions: Indices, orphans: Indices, parent: Indices) -> None:
    """Autograd's threads run no Python: their calls belong to the line that called backward()."""
    is_backward = np.array([name.startswith("<built-in method run_backward") for name in events.names])
    passes = functions[is_backward[events.name[functions]]]
    if not len(passes):
        return
    if (is_autograd := autograd_lanes(events)).any():
        orphans = orphans[is_autograd[events.lane[orphans]]]
    passes = passes[np.argsort(events.start[passes])]
    latest = passes[np.maximum(np.searchsorted(events.start[passes], events.start[orphans], "right") - 1, 0)]
    during = (events.start[latest] <= events.start[orphans]) & (events.start[orphans] < events.end[latest])
    parent[orphans[during]] = latest[during]


def _stacks_of(
    events: Events, innermost: Indices, parent: Indices
) -> tuple[tuple[tuple[Frame, ...], ...], Indices]:
    """The distinct stacks, and which of them each of the given functions ends."""
    # Climb from all of them at once; those that have met the same names so far share a path.
    # A path is only its outermost frame and the path within: whole tuples would cost the depth squared.
    outermost, within = [np.zeros(1, np.intp)], [np.zeros(1, np.intp)]
    path, count = np.zeros(len(innermost), np.intp), 1
    climbing, at = np.arange(len(innermost)), innermost
    # Many names give no frame, and a built-in method's differs with its object's address.
    distinct: dict[tuple[Frame, ...], int] = {}
    frame_of = intern(distinct, map(_frames, events.names))
    frames = list(distinct)
    for _ in range(_DEEPEST):
        if not len(at):
            break
        steps, which = np.unique(
            path[climbing] * len(frames) + frame_of[events.name[at]], return_inverse=True
        )
        path[climbing] = count + which
        count += len(steps)
        within.append(steps // len(frames))
        outermost.append(steps % len(frames))
        more = parent[at] != UNKNOWN
        climbing, at = climbing[more], parent[at[more]]
    used, which = np.unique(path, return_inverse=True)
    frame_at, inner = np.concatenate(outermost).data, np.concatenate(within).data

    def frames_along(step: int) -> Iterator[Frame]:
        while step:
            yield from frames[frame_at[step]]
            step = inner[step]

    stacks: dict[tuple[Frame, ...], int] = {(): 0}
    found = intern(stacks, (without_generated(tuple(frames_along(step))) for step in used.tolist()))
    return tuple(stacks), found[which].astype(np.intp)


def _frames(name: str) -> tuple[Frame, ...]:
    """One frame, or none for a built-in function."""
    if name.startswith("nn.Module: "):
        return (Frame("", 0, name, "module"),)
    if not (match := _FUNCTION.fullmatch(name)):
        return ()
    file, line, function = match.groups()
    return (Frame(file, int(line), function, "user" if is_users(file, function, True) else "library"),)
