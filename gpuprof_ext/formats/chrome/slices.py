"""Reduces a foreign trace to columns, whoever wrote it.

Events that differ only in their times and ids share a *form*. A large trace has few forms,
so the code that knows a profiler's habits runs once for each form, not once for each event.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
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
from .records import NO_ARGS, NO_TIME, NULL, Args, Record, Sample, floats, integer, nanoseconds, whole_numbers
from .scanner import Scanner

Id = int | str
_encode = msgspec.json.Encoder().encode
# Other flows say nothing that correlation ids do not.
BACKWARD_FLOW = "fwdbwd"
_BACKWARD_FLOW = msgspec.Raw(_encode(BACKWARD_FLOW))
_decode = msgspec.json.Decoder(
    float_hook=lambda text: value if math.isfinite(value := float(text)) else None
).decode
_decode_samples = msgspec.json.Decoder(list[Sample]).decode
_FLOWS = frozenset("stf")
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
    correlation: NDArray[np.int64]  # of the end of a BACKWARD_FLOW, which is named "s" or "f": the flow's id
    sequence: NDArray[np.int64]
    form: NDArray[np.int32]
    forms: list[Form]
    # Rows of time, device type, device, allocated and reserved bytes, from torch's [memory] events.
    memory: NDArray[np.int64]
    counters: dict[str, tuple[Times, NDArray[np.float64]]] = field(default_factory=dict)
    process_names: dict[Id, str] = field(default_factory=dict)
    thread_names: dict[tuple[Id, Id], str] = field(default_factory=dict)


def collect(scanner: Scanner) -> Slices:
    collector = _Collector(scanner.warnings)
    for batch in scanner.batches(Record):
        collector.add(batch, scanner.batch_text)
    if not collector.saw_event and (scanner.bare or scanner.damaged):
        raise limits.Unusable("it is not a trace: its list holds no event that can be read.")
    return collector.finish()


class _Collector:
    def __init__(self, warnings: list[str]) -> None:
        self.saw_event = False
        self._warnings = warnings
        self._forms: defaultdict[bytes, int] = defaultdict(count().__next__)
        self._columns: list[list[NDArray[Any]]] = [[], [], [], [], []]
        self._samples: defaultdict[bytes, list[tuple[msgspec.Raw, msgspec.Raw]]] = defaultdict(list)
        self._memory = [np.empty((0, 5), np.int64)]
        self._metadata: dict[bytes, None] = {}
        # For each begin or end: its row among the slices, and whether it is a begin.
        self._halves: list[tuple[int, bool]] = []
        self._rows = 0
        self._unread = 0
        self._replaced_bytes = False
        self._restored_paths = 0

    def add(self, batch: list[Record], text: bytes) -> None:
        slices = [event for event in batch if event.ph == "X"]
        others = [e for e in batch if e.ph != "X" and (e.ph not in _FLOWS or e.cat == _BACKWARD_FLOW)]
        self.saw_event = self.saw_event or any(event.ph for event in batch)
        # torch's Python exporter writes instants as slices without a duration.
        memory = [e for e in slices if e.name == _MEMORY and _tells_memory(e)] if b"[memory]" in text else []
        if memory:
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
            elif event.ph in ("s", "f"):
                event.name, event.args = msgspec.Raw(_encode(event.ph)), Args(correlation=event.id)
                slices.append(event)
            elif event.ph != "C" and event.ts is not NULL:  # JAX ends its list with {}
                self._unread += 1
        if any(event.ph == "C" for event in others):
            self._add_samples(batch, text)
        self._add_slices(slices)
        if memory:
            self._add_memory(memory)

    def _add_slices(self, events: list[Record]) -> None:
        correlations, sequences, texts = [UNKNOWN] * len(events), [UNKNOWN] * len(events), []
        for at, event in enumerate(events):
            if (args := event.args) is not None:
                if args.correlation is not None:
                    correlations[at], args.correlation = args.correlation, None
                if args.correlation_id is not None:
                    correlations[at], args.correlation_id = args.correlation_id, None
                if args.Sequence_number is not None:
                    sequences[at], args.Sequence_number = args.Sequence_number, None
            texts.append(_encode((event.cat, event.name, event.pid, event.tid, args)))
        columns: tuple[NDArray[Any], ...] = (
            nanoseconds([event.ts for event in events]),
            nanoseconds([event.dur for event in events]),
            whole_numbers(correlations),
            whole_numbers(sequences),
            np.fromiter(map(self._forms.__getitem__, texts), np.int32, len(texts)),
        )
        for parts, column in zip(self._columns, columns, strict=True):
            parts.append(column)
        self._rows += len(events)

    def _add_memory(self, events: list[Record]) -> None:
        args = [event.args or NO_ARGS for event in events]
        fields = ("Device_Type", "Device_Id", "Total_Allocated", "Total_Reserved")
        columns = [whole_numbers([getattr(each, name) for each in args]) for name in fields]
        self._memory.append(np.stack([nanoseconds([event.ts for event in events]), *columns], axis=1))

    def _add_samples(self, batch: list[Record], text: bytes) -> None:
        try:
            samples = _decode_samples(text)
        except (msgspec.DecodeError, UnicodeDecodeError):  # the name of an argument is no text
            self._unread += sum(event.ph == "C" for event in batch)
            return
        for event, sample in zip(batch, samples, strict=True):
            for series, value in (sample.args or {}).items() if event.ph == "C" else ():
                key = _encode((series, event.name, event.pid, event.id, None))
                self._samples[key].append((event.ts.copy(), value.copy()))

    def _counters(self) -> Iterator[tuple[str, tuple[Times, NDArray[np.float64]]]]:
        """Named as in Perfetto, and by their process if several have counters."""
        forms = list(map(self._decode_form, self._samples))
        several = len({form.pid for form in forms}) > 1
        for (series, name, pid, id, _), samples in zip(forms, self._samples.values(), strict=True):
            time, value = nanoseconds([ts for ts, _ in samples]), floats([value for _, value in samples])
            sound = np.flatnonzero((time != NO_TIME) & np.isfinite(value))
            sound = sound[np.argsort(time[sound], kind="stable")]
            self._unread += len(samples) - len(sound)
            if len(sound):
                words = (name, str(id), series, f"(process {pid})" if several else "")
                yield " ".join(filter(None, words)), (time[sound], value[sound])

    def finish(self) -> Slices:
        start, duration, correlation, sequence, form = (
            np.concatenate(self._columns.pop(0)) for _ in range(5)
        )
        forms = [self._decode_form(text) for text in self._forms]
        memory = np.concatenate(self._memory)
        slices = Slices(start, duration, correlation, sequence, form, forms, memory, dict(self._counters()))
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
                f"Left out {counted(self._unread, 'event')} of types that are not read, such as async events."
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
            category, name, pid, tid, args = _decode(text)
        except msgspec.ValidationError:
            raise limits.Unusable(
                "it has a number of thousands of digits, which no profiler writes."
            ) from None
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
        for column in ("start", "duration", "correlation", "sequence", "form"):
            setattr(slices, column, getattr(slices, column)[kept])
        if stray:
            self._warnings.append(f"Left out {counted(stray, 'stray end')} of a range that never began.")
        if unclosed := sum(map(len, begun.values())):
            self._warnings.append(f"Left out {counted(unclosed, 'range')} that began but never ended.")


def _tells_memory(event: Record) -> bool:
    return event.args is not None and event.args.Device_Type is not None


def _text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else _encode(value).decode()


def _id(value: Any) -> Id:
    number: int | None = integer(value, bits=64)
    return _text(value) if number is None else number
