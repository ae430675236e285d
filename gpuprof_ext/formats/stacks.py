"""Gives host calls and their GPU work the Python stack that a foreign trace shows around them."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..model.causes.passes import forward_of, innermost_of
from ..model.causes.projection import autograd_lanes, positions_by
from ..model.combine import intern
from ..model.events import CALL_KINDS, GPU_KINDS, UNKNOWN, Events, Frame, Indices, Kind, distinct
from ..model.intervals import Times
from ..model.source.nesting import MODULE_PREFIX, named_by_nesting
from ..model.source.stacks import BACKWARD, EARLY_BACKWARD, UNMATCHED_BACKWARD, Stack
from ..model.source.user_code import is_users, without_generated

_FUNCTION = re.compile(r"(.*)\((\d{1,9})\): (.*)")
_DEEPEST = 256
# Functions that take this long get their own stack, for idle time. Shorter ones count as their caller.
_LEAST_TELLING_NS = 100_000
_MARKS: tuple[Stack, ...] = ((), (BACKWARD,), (EARLY_BACKWARD,), (UNMATCHED_BACKWARD,))


def with_stacks(events: Events) -> Events:
    functions = np.flatnonzero(events.kind == Kind.PYTHON)
    calls = np.flatnonzero(events.is_kind(*CALL_KINDS))
    if not len(calls) or not (len(functions) or len(events.links) > 1):
        return events
    launches = distinct(events.launch[events.is_kind(*GPU_KINDS) & (events.launch != UNKNOWN)])
    is_module = np.array([name.startswith(MODULE_PREFIX) for name in events.names])[events.name[functions]]
    in_engine = np.array([name.startswith("autograd::engine") for name in events.names])
    nodes = np.flatnonzero(in_engine[events.name] & (events.kind == Kind.OPERATOR))
    modules = functions[is_module]
    is_recomputed = innermost_of(events, nodes, modules) != UNKNOWN
    forward = _telling_forward(events, launches, modules[is_recomputed])
    launches, forward = launches[forward != UNKNOWN], forward[forward != UNKNOWN]
    # For a function its caller, and for a call or an operator the innermost function around it.
    parent, asking = np.full(len(events), UNKNOWN, np.intp), distinct(np.append(calls, forward))
    asking_on = positions_by(events.lane[asking])
    for lane, part in positions_by(events.lane[functions]).items():
        _link(events, functions[part], asking[asking_on[lane]], parent)
    # Checkpointing calls a module again without those around it, so it gets the callers of its first call.
    first = np.full(len(events.names), UNKNOWN, np.intp)
    first[events.name[modules[~is_recomputed][::-1]]] = modules[~is_recomputed][::-1]
    again = modules[is_recomputed & (first[events.name[modules]] != UNKNOWN)]
    parent[again] = parent[first[events.name[again]]]
    _adopt_backward_calls(events, functions, calls[parent[calls] == UNKNOWN], parent)
    mark = np.zeros(len(events), np.intp)
    mark[calls] = _marks(events, nodes, modules, calls)
    mark[launches], parent[launches] = _MARKS.index((BACKWARD,)), parent[forward]

    # A recomputation is no call of the model's.
    telling = np.append(
        modules[~is_recomputed], functions[~is_module & (events.duration[functions] >= _LEAST_TELLING_NS)]
    )
    placed = calls[parent[calls] != UNKNOWN]
    innermost, which = np.unique(np.append(parent[placed], telling), return_inverse=True)
    stack = np.zeros(len(events), np.int32)
    stacks: tuple[Stack, ...] = ((),)
    if len(innermost):
        stacks, found = _stacks_of(events, innermost, parent)
        stack[np.append(placed, telling)] = found[which]
    table = {each: at for at, each in enumerate(stacks)}
    marked = np.flatnonzero(mark)
    pairs, which = np.unique(stack[marked] * np.int64(len(_MARKS)) + mark[marked], return_inverse=True)
    parts = (divmod(pair, len(_MARKS)) for pair in pairs.tolist())
    stack[marked] = intern(table, (_MARKS[first] + stacks[rest] for rest, first in parts))[which]
    work = events.launch != UNKNOWN
    stack[work] = stack[events.launch[work]]
    return replace(events, stack=stack, stacks=tuple(table))


def _telling_forward(events: Events, launches: Indices, recomputed: Indices) -> Indices:
    """The event whose stack each backward launch takes. A recomputed module says more than its checkpoint."""
    found = forward_of(events, launches)
    for nearer in (forward_of(events, launches, hops=1), launches) if len(recomputed) else ():
        is_within = (nearer != UNKNOWN) & (innermost_of(events, recomputed, nearer) != UNKNOWN)
        found = np.where(is_within, nearer, found)
    return found


def _marks(events: Events, nodes: Indices, modules: Indices, calls: Indices) -> Indices:
    """For each call, its place in _MARKS, were its forward operation not found."""
    node = innermost_of(events, nodes, calls)
    sequence, is_autograd = events.sequence, autograd_lanes(events)
    # With autograd's threads switched off, one thread runs both passes.
    either = np.append(modules, np.flatnonzero(sequence != UNKNOWN))
    if len(nodes):
        is_autograd[events.lane[either[innermost_of(events, nodes, either) == UNKNOWN]]] = False
    is_backward = (node != UNKNOWN) | is_autograd[events.lane[calls]]
    if not (sequence != UNKNOWN).any():
        return np.where(is_backward, _MARKS.index((UNMATCHED_BACKWARD,)), 0)
    is_early = (node != UNKNOWN) & (sequence[node] != UNKNOWN) & (events.linked[node] == UNKNOWN)
    return np.select([is_early, is_backward], [_MARKS.index((EARLY_BACKWARD,)), _MARKS.index((BACKWARD,))])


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
    found = intern(
        stacks, (named_by_nesting(without_generated(tuple(frames_along(step)))) for step in used.tolist())
    )
    return tuple(stacks), found[which].astype(np.intp)


def _frames(name: str) -> tuple[Frame, ...]:
    """One frame, or none for a built-in function."""
    if name.startswith(MODULE_PREFIX):
        return (Frame("", 0, name, "module"),)
    if not (match := _FUNCTION.fullmatch(name)):
        return ()
    file, line, function = match.groups()
    return (Frame(file, int(line), function, "user" if is_users(file, function, True) else "library"),)
