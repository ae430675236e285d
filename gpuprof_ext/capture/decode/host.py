"""Host calls, ranges and steps, from raw records."""

import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...model.builder import Builder
from ...model.calls import names_operator, plain_call_name
from ...model.events import UNKNOWN, Indices, Kind, Mask, numbered
from ...model.intervals import Times
from .facts import Facts
from .raw import NONE, RangeRole, Raw, Records, Stream


class Window(NamedTuple):
    opened: int
    closed: int


@dataclass
class Calls:
    """Host calls as columns. `name` indexes `names`, and `node` is the innermost frame's number."""

    names: list[str]
    name: NDArray[np.intp]
    start: Times
    end: Times
    correlation: NDArray[np.int64]
    thread: NDArray[np.uint32]
    node: NDArray[np.intp]
    stream: NDArray[np.int64]
    succeeded: Mask
    event: NDArray[np.uint32]  # numbers the CUDA event that it names, from 1
    local_bytes: NDArray[np.int64]  # for each thread of the kernel that it launched

    def named(self, pattern: str) -> Mask:
        return np.array([bool(re.search(pattern, name)) for name in self.names], bool)[self.name]


def _answers(records: Records, key: str, count: int) -> tuple[Records, NDArray[Any]]:
    """In a recording that was cut off, an end can be there without its beginning."""
    records = records[records[key] < count]
    return records, records[key]


def read_calls(raw: Raw, strings: list[str], window: Window) -> Calls:
    records = raw.records(Stream.CALLS)
    returns, index = _answers(raw.records(Stream.RETURNS), "call", len(records))
    start = records["start"].astype(np.int64)
    # A call that has not returned is shown up to the end of the window.
    end = np.maximum(start, window.closed)
    stream, succeeded = np.full(len(records), UNKNOWN, np.int64), np.zeros(len(records), bool)
    end[index], succeeded[index] = returns["end"], returns["result"] == 0
    event = np.zeros(len(records), np.uint32)
    event[index] = returns["event"]
    stream[index] = np.where(returns["stream"] == NONE, UNKNOWN, returns["stream"].astype(np.int64))
    used, name = numbered(records["name"])
    names = [plain_call_name(strings[at]) if at < len(strings) else "unknown" for at in used.tolist()]
    inside = (start >= window.opened) & (start < window.closed)
    correlation, node = records["correlation"].astype(np.int64), records["stack"].astype(np.intp)
    # A launch has one more than its kernel's local memory in the place of an event.
    launches = np.array(["Launch" in each for each in names], bool)[name]
    columns: list[Any] = [name, start, end, correlation, records["thread"], node, stream, succeeded]
    columns += [event * ~launches, (event * launches).astype(np.int64) - 1]
    return Calls(names, *(columns if inside.all() else (column[inside] for column in columns)))


def add_calls(builder: Builder, calls: Calls, stack: NDArray[np.int32]) -> Indices:
    detail = np.zeros(len(calls.start), np.intp)
    waits = calls.stream != UNKNOWN
    detail[waits] = builder.details(stream=calls.stream[waits])
    return builder.add(
        start=calls.start,
        end=calls.end,
        kind=np.where(calls.named("^cuda"), Kind.RUNTIME, Kind.DRIVER),
        name=builder.names(calls.names, calls.name),
        lane=builder.thread_lanes(calls.thread),
        correlation=calls.correlation,
        detail=detail,
        stack=stack,
    )


class Ranges(NamedTuple):
    records: Records
    start: Times
    end: Times
    sequence: NDArray[np.int64]

    def where(self, chosen: Mask) -> "Ranges":
        return Ranges(self.records[chosen], self.start[chosen], self.end[chosen], self.sequence[chosen])


def read_ranges(raw: Raw, window: Window, calls: Calls) -> Ranges:
    """Those that reach into the window, cut to it and to the return of its last call."""
    horizon = int(calls.end.max(initial=window.closed))
    records = raw.records(Stream.RANGES)
    ends, index = _answers(raw.records(Stream.RANGE_ENDS), "range", len(records))
    start, end = records["start"].astype(np.int64), np.full(len(records), horizon, np.int64)
    end[index] = ends["end"]
    numbers, index = _answers(raw.records(Stream.SEQUENCES), "range", len(records))
    sequence = np.full(len(records), UNKNOWN, np.int64)
    sequence[index] = numbers["number"]
    ranges = Ranges(records, np.maximum(start, window.opened), np.minimum(end, horizon), sequence)
    # The tail of a range from the warm-up would count as one more, so it stays only if it holds a call.
    is_tail = (start < window.opened) & (end <= calls.start.min(initial=window.closed))
    return ranges.where((start < window.closed) & ~is_tail)


def add_ranges(builder: Builder, ranges: Ranges, strings: list[str]) -> Indices:
    records, start, end, _ = ranges
    names, name = numbered(records["name"])
    texts = [strings[at] if at < len(strings) else "unknown" for at in names.tolist()]
    is_operator = np.array([names_operator(text) for text in texts], bool)[name]
    is_operator &= records["role"] == RangeRole.TORCH
    shaped = is_operator & (records["extra"] < len(strings))
    shapes, shape = np.unique(records["extra"][shaped], return_inverse=True)
    args = np.zeros(len(records), np.intp)
    args[shaped] = builder.args([{"Input Dims": _dims(strings[at])} for at in shapes.tolist()])[shape]
    return builder.add(
        start=start,
        end=end,
        kind=np.where(is_operator, Kind.OPERATOR, Kind.RANGE),
        name=builder.names(texts, name),
        lane=builder.thread_lanes(records["thread"]),
        args=args,
    )


def _dims(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def add_steps(builder: Builder, facts: Facts, window: Window) -> None:
    """Only whole steps are kept, so that their times can be compared."""
    bounds = np.array(facts.step_bounds, np.int64)
    start, end = bounds[:-1].copy(), bounds[1:]
    if facts.first_step_begins_window:
        start[:1] = np.maximum(start[:1], window.opened)
    whole = np.flatnonzero((start >= window.opened) & (end <= window.closed) & (start < end))
    labels = [f"ProfilerStep#{facts.first_step + step}" for step in whole.tolist()]
    builder.add(
        start=start[whole],
        end=end[whole],
        kind=Kind.STEP,
        name=builder.names(labels, np.arange(len(whole))),
        lane=builder.thread_lanes(np.full(len(whole), facts.step_thread)),
    )
