"""Graph breaks and recompiles in the window, from dynamo's own records."""

import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ....model.combine import intern
from ....model.compiler_events import GRAPH_BREAK, REASON, RECOMPILE
from ....model.events import CALL_KINDS, UNKNOWN, Events, Indices, Kind, Mask, distinct, user_frames
from ....model.intervals import Times
from ....model.source.secrets import mask
from ....model.source.stacks import REPLAY, Stack, is_backward
from .charging import Launches
from .places import RESUMED, Places, original
from .programs import Break
from .traced import Line

_CALLER = re.compile(r"Line: (\d+), Name: (.*), Filename: (.*)")
# A failed guard is told with the number of its graph before it, and source text after it.
_GUARD = re.compile(r"(?:[\d/]+: )?(.*?)(?: +#.*)?$", re.MULTILINE)
_LONGEST_REASON = 200


class _Incident(NamedTuple):
    name: str
    reason: str
    stack: Stack
    start: Times
    end: Times
    lane: int


def with_incidents(charged: Events, recorded: Events, launches: Launches, places: Places) -> Events:
    """`recorded` has the same events as `charged`, with their stacks as they were read."""
    incidents = [*_breaks(recorded, launches, places), *_recompiles(recorded, places)]
    if not incidents:
        return charged
    names = {name: at for at, name in enumerate(charged.names)}
    stacks = (*charged.stacks, *(each.stack for each in incidents))
    which = np.repeat(np.arange(len(incidents)), [len(each.start) for each in incidents])
    added = Events.of(
        start=np.concatenate([each.start for each in incidents]),
        end=np.concatenate([each.end for each in incidents]),
        kind=np.full(len(which), Kind.OTHER),
        name=intern(names, (each.name for each in incidents))[which],
        lane=np.array([each.lane for each in incidents])[which],
        args=len(charged.arg_sets) + which,
        stack=len(charged.stacks) + which,
    )
    reasons = ({REASON: mask(each.reason)[:_LONGEST_REASON]} for each in incidents)
    return charged.plus(added, names=tuple(names), arg_sets=(*charged.arg_sets, *reasons), stacks=stacks)


def _breaks(events: Events, launches: Launches, places: Places) -> Iterator[_Incident]:
    """A break shows by the graph that ends in it or, if that launches nothing, by the code that follows."""
    told: set[Line] = set()
    ending: dict[Line, tuple[Break, Mask]] = {}
    for program, launched in launches.items():
        if found := program.ends_in:
            _, others = ending.get(found.lines[-1], (found, launched))
            ending[found.lines[-1]] = found, launched | others
    for found, launched in ending.values():
        if len(last := _ends_of_runs(events, launched)[1]):
            told.update(found.lines)
            yield _passed(events, found, last, events.end[last], places)

    resumed: dict[tuple[str, int], list[int]] = {}
    for number, stack in enumerate(events.stacks):
        for frame in () if is_backward(stack) else stack:
            if frame.function.startswith("torch_dynamo") and (match := RESUMED.fullmatch(frame.function)):
                resumed.setdefault((frame.file, int(match[2])), []).append(number)
    records = sys.modules["torch._dynamo.utils"].graph_break_reasons if resumed else []
    for found in map(Break.of, reversed(records)):
        under = [at for line in found.lines for at in resumed.get((places.label(line.file), line.line), ())]
        if under and told.isdisjoint(found.lines):
            told.update(found.lines)
            if len(first := _ends_of_runs(events, np.isin(events.stack, under))[0]):
                yield _passed(events, found, first, events.start[first], places)


def _ends_of_runs(events: Events, chosen: Mask) -> tuple[Indices, Indices]:
    """The first and the last launch of each unbroken run of those of the chosen events."""
    launches = distinct(events.launch[events.launch != UNKNOWN])
    launches = launches[np.lexsort((events.start[launches], events.lane[launches]))]
    edges = np.diff(np.isin(launches, events.launch[chosen]).astype(np.int8), prepend=0, append=0)
    return launches[edges[:-1] == 1], launches[edges[1:] == -1]


def _passed(events: Events, found: Break, calls: Indices, times: Times, places: Places) -> _Incident:
    stack, frames = events.stacks[events.stack[calls[0]]], places.frames(found.lines)
    own = {(frame.file, frame.function) for frame in frames}
    running = user_frames(stack[: stack.index(REPLAY)] if REPLAY in stack else stack)
    callers = (frame for frame in running if (frame.file, original(frame.function)) not in own)
    return _Incident(GRAPH_BREAK, found.reason, (*callers, *frames), times, times, events.lane[calls[0]])


def _recompiles(events: Events, places: Places) -> Iterator[_Incident]:
    for record in sys.modules["torch._dynamo.utils"].get_compilation_metrics():
        start = (record.start_time_us or 0) * 1000 - events.origin_ns
        # The records of a backward pass and of tuning at run time name no function.
        if start < 0 or not record.co_name or str(record.compile_id).endswith("/0"):
            continue
        calls = np.flatnonzero(events.is_kind(*CALL_KINDS))
        if not len(calls) or (events.provenance.ends_early and start > events.end.max()):
            continue
        callers = filter(None, map(_CALLER.match, getattr(record, "stack_trace", None) or ()))
        lines = [Line(match[3], int(match[1]), match[2]) for match in callers]
        if not lines or lines[-1].function != record.co_name:
            lines.append(Line(record.co_filename, record.co_firstlineno, record.co_name))
        guard = _GUARD.match(record.recompile_reason or "")
        end = record.end_time_us * 1000 - events.origin_ns
        yield _Incident(
            RECOMPILE,
            guard[1] if guard and places.with_text else "",  # a guard is an expression of the user's
            places.frames(lines),
            np.array([start]),
            np.array([end]),
            events.lane[calls[np.argmin(np.abs(events.start[calls] - end))]],
        )
