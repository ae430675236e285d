"""Reduces a foreign trace to columns, whoever wrote it.

Events that differ only in time and correlation id share a *form*. A large trace has few forms,
so the code that knows a profiler's habits runs once for each form, not once for each event.
"""

import json
import math
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...model.events import UNKNOWN
from ...model.intervals import Times
from ...model.units import counted
from ..files import limits
from . import repair
from .records import NO_ARGS, NO_TIME, NULL, Record, integer, nanoseconds, whole_numbers
from .scanner import Scanner

Id = int | str
_encode = msgspec.json.Encoder().encode
# Flows say nothing that correlation ids do not.
_SLICES_AND_FLOWS = frozenset("Xstf")
_NO_DURATION = msgspec.Raw(b"0")
_MEMORY = msgspec.Raw(b'"[memory]"')


class Form(NamedTuple):
    category: str
    name: str
    pid: Id
    tid: Id
    args: dict[str, Any]


@dataclass
class Slices:
    """Times are nanoseconds as the file counts them, or NO_TIME."""

    start: Times
    duration: Times
    correlation: NDArray[np.int64]
    form: NDArray[np.int32]
    forms: list[Form]
    # Rows of time, device type, device, allocated and reserved bytes, from torch's [memory] events.
    memory: NDArray[np.int64]
    process_names: dict[Id, str] = field(default_factory=dict)
    thread_names: dict[tuple[Id, Id], str] = field(default_factory=dict)


def collect(scanner: Scanner, warnings: list[str]) -> Slices:
    collector = _Collector(warnings)
    for batch in scanner.batches(Record):
        collector.add(batch)
    if not collector.saw_event and (scanner.bare or scanner.damaged):
        raise limits.Unusable("it is not a trace: its list holds no event that can be read.")
    return collector.finish()


class _Collector:
    def __init__(self, warnings: list[str]) -> None:
        self.saw_event = False
        self._warnings = warnings
        self._forms: defaultdict[bytes, int] = defaultdict(count().__next__)
        self._columns: list[list[NDArray[Any]]] = [[], [], [], []]
        self._memory = [np.empty((0, 5), np.int64)]
        self._metadata: dict[bytes, None] = {}
        # For each begin or end: its row among the slices, and whether it is a begin.
        self._halves: list[tuple[int, bool]] = []
        self._rows = 0
        self._unread = 0
        self._replaced_bytes = False
        self._restored_paths = 0

    def add(self, batch: list[Record]) -> None:
        slices = [event for event in batch if event.ph == "X"]
        others = [event for event in batch if event.ph not in _SLICES_AND_FLOWS]
        self.saw_event = self.saw_event or any(event.ph for event in batch)
        # torch's Python exporter writes instants as slices without a duration.
        if memory := [event for event in slices if event.name == _MEMORY and _tells_memory(event)]:
            slices = [event for event in slices if event.name != _MEMORY or not _tells_memory(event)]
        for event in others:
            if event.ph in ("i", "I") and event.name == _MEMORY:
                memory.append(event)
            elif event.ph in ("i", "I", "B", "E"):
                if event.ph in "BE":
                    self._halves.append((self._rows + len(slices), event.ph == "B"))
                event.dur = _NO_DURATION
                slices.append(event)
            elif event.ph == "M":
                self._metadata[_encode((event.cat, event.name, event.pid, event.tid, event.args))] = None
            elif event.ts is not NULL:  # JAX ends its list with {}
                self._unread += 1
        self._add_slices(slices)
        if memory:
            self._add_memory(memory)

    def _add_slices(self, events: list[Record]) -> None:
        correlations, forms = [], []
        known_forms = self._forms
        for event in events:
            args = event.args or NO_ARGS
            correlations.append(args.correlation if args.correlation_id is NULL else args.correlation_id)
            args.correlation = args.correlation_id = NULL
            forms.append(known_forms[_encode((event.cat, event.name, event.pid, event.tid, args))])
        columns: tuple[NDArray[Any], ...] = (
            nanoseconds([event.ts for event in events]),
            nanoseconds([event.dur for event in events]),
            whole_numbers(correlations, UNKNOWN),
            np.array(forms, np.int32),
        )
        for parts, column in zip(self._columns, columns, strict=True):
            parts.append(column)
        self._rows += len(events)

    def _add_memory(self, events: list[Record]) -> None:
        args = [event.args or NO_ARGS for event in events]
        columns = (
            nanoseconds([event.ts for event in events]),
            whole_numbers([each.Device_Type for each in args], UNKNOWN),
            whole_numbers([each.Device_Id for each in args], UNKNOWN),
            whole_numbers([each.Total_Allocated for each in args], UNKNOWN),
            whole_numbers([each.Total_Reserved for each in args], UNKNOWN),
        )
        self._memory.append(np.stack(columns, axis=1))

    def finish(self) -> Slices:
        start, duration, correlation, form = (np.concatenate(self._columns.pop(0)) for _ in range(4))
        forms = [self._decode_form(text) for text in self._forms]
        slices = Slices(start, duration, correlation, form, forms, np.concatenate(self._memory))
        for _, what, pid, tid, args in map(self._decode_form, self._metadata):
            if what == "process_name":
                slices.process_names[pid] = _text(args.get("name"))
            elif what == "thread_name":
                slices.thread_names[pid, tid] = _text(args.get("name")).strip()
        if self._halves:
            self._pair_halves(slices)
        if self._replaced_bytes:
            self._warnings.append("Some names were not valid UTF-8: their odd bytes were replaced.")
        if self._restored_paths:
            self._warnings.append(
                f"Restored the unescaped backslashes of {counted(self._restored_paths, 'Windows path')}."
            )
        if self._unread:
            self._warnings.append(
                f"Left out {counted(self._unread, 'event')} of types that are not read, "
                "such as counters and async events."
            )
        return slices

    def _decode_form(self, encoded: bytes) -> Form:
        limits.check_nesting(encoded, levels_around=2)
        try:
            text = encoded.decode()
        except UnicodeDecodeError:
            self._replaced_bytes = True
            text = encoded.decode(errors="replace")
        try:
            category, name, pid, tid, args = msgspec.json.decode(text)
        except msgspec.ValidationError:
            category, name, pid, tid, args = json.loads(text, parse_float=_finite, parse_int=_bounded)
        name = _text(name)
        if not name.isprintable() and (restored := repair.restore_path(name)) != name:
            self._restored_paths += 1
            name = restored
        return Form(_text(category), name, _id(pid), _id(tid), args or {})

    def _pair_halves(self, slices: Slices) -> None:
        """Give each begin the duration up to its end, and remove the ends."""
        rows = np.array([row for row, _ in self._halves])
        begun: defaultdict[tuple[Id, Id], list[int]] = defaultdict(list)
        kept = np.ones(len(slices.start), bool)
        kept[rows] = False
        stray = 0
        for index in np.argsort(slices.start[rows], kind="stable").tolist():
            row, begins = self._halves[index]
            form = slices.forms[slices.form[row]]
            stack = begun[form.pid, form.tid]
            if slices.start[row] == NO_TIME or not (begins or stack):
                stray += 1
            elif begins:
                stack.append(row)
            else:
                begin = stack.pop()
                slices.duration[begin] = slices.start[row] - slices.start[begin]
                kept[begin] = True
        for column in ("start", "duration", "correlation", "form"):
            setattr(slices, column, getattr(slices, column)[kept])
        if stray:
            self._warnings.append(f"Left out {counted(stray, 'stray end')} of a range that never began.")
        if unclosed := sum(map(len, begun.values())):
            self._warnings.append(f"Left out {counted(unclosed, 'range')} that began but never ended.")


def _tells_memory(event: Record) -> bool:
    return event.args is not None and event.args.Device_Type is not NULL


def _finite(number: str) -> float | None:
    return value if math.isfinite(value := float(number)) else None


def _bounded(number: str) -> int | None:
    return int(number) if len(number) <= 20 else None


def _text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else _encode(value).decode()


def _id(value: Any) -> Id:
    number: int | None = integer(value, bits=64)
    return _text(value) if number is None else number
