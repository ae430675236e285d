"""XLA's own NVTX ranges, and the slices that take their place."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from ....model.causes.projection import with_gpu_ranges
from ....model.combine import intern
from ....model.events import COLUMNS, Events, Indices, Kind
from ....model.intervals import reduce_slices
from ....model.source.stacks import named_scopes, origins
from .places import call_name

PROGRAM = re.compile(r"XlaModule:#.*?\bhlo_module=([^,#]+)")
INSTRUCTION = re.compile(r"Thunk:#.*?\bhlo_op=([^,#]+)")
# One for each instruction, and for each of the compiler's passes.
_FLOOD = re.compile(r"Thunk:#|XlaPass")


def told(events: Events, pattern: re.Pattern[str]) -> list[str]:
    """What each of the events' names tells, and last an empty text for no name."""
    return [found[1] if (found := pattern.match(name)) else "" for name in (*events.names, "")]


def without_raw_ranges(events: Events) -> Events:
    """A program's range gets the name of its jitted function."""
    is_raw = np.array([bool(_FLOOD.match(name)) for name in events.names], bool)
    events = events.take(~(is_raw[events.name] & events.is_kind(Kind.RANGE, Kind.GPU_RANGE)))
    programs, names = told(events, PROGRAM), dict[str, int]()
    renamed = (call_name(program) or name for name, program in zip(events.names, programs, strict=False))
    return replace(events, name=intern(names, renamed)[events.name], names=tuple(names))


def added(events: Events, labels: list[str], **columns: Any) -> Events:
    """`name` is an index into `labels`."""
    names = {name: at for at, name in enumerate(events.names)}
    new = Events.of(**columns | {"name": intern(names, labels)[columns["name"]]})
    return events.plus(new, names=tuple(names))


def with_call_ranges(events: Events, first: Indices, last: Indices, programs: list[str]) -> Events:
    """For jitted calls whose own ranges were not seen: one from the first launch of each to its last."""
    others = events.is_kind(Kind.RANGE, Kind.STEP)
    projected = with_gpu_ranges(
        added(
            events.take(~others),
            [call_name(program) for program in programs],
            start=events.start[first],
            end=events.end[last],
            kind=np.full(len(first), Kind.RANGE),
            name=np.arange(len(first)),
            lane=events.lane[first],
        )
    )
    new = projected.take(np.arange((~others).sum(), len(projected)))
    return added(events, list(new.names), **{each: getattr(new, each) for each in COLUMNS})


def with_scope_slices(events: Events, work: Indices, call: Indices) -> Events:
    """On each stream, a slice for each stretch of one jitted call's work that lies in one scope."""
    order = np.lexsort((events.start[work], events.lane[work]))
    work, call = work[order], call[order]
    used, which = np.unique(events.stack[work], return_inverse=True)
    paths = [named_scopes(origins(events.stacks[stack])[-1]) for stack in used.tolist()]
    apart = (np.diff(call) != 0) | (np.diff(events.lane[work]) != 0)
    for depth in range(max(map(len, paths), default=0)):
        table: dict[tuple[str, ...], int] = {(): 0}
        scope = intern(table, (path[: depth + 1] if depth < len(path) else () for path in paths))[which]
        first = np.flatnonzero(np.append(True, apart | (np.diff(scope) != 0)))
        stop = np.append(first[1:], len(work))
        first, stop = first[scope[first] > 0], stop[scope[first] > 0]
        events = added(
            events,
            [(path or list(table)[-1])[-1] for path in table],
            start=events.start[work[first]],
            end=reduce_slices(np.maximum, events.end[work], first, stop),
            kind=np.full(len(first), Kind.GPU_RANGE),
            name=scope[first],
            lane=events.lane[work[first]],
        )
    return events
