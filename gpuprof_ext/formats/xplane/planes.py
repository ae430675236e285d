"""Reduces an XSpace to the slices that XLA's own Chrome trace of it has, so that one reader serves both."""

import math
from array import array
from collections.abc import Iterable
from typing import Any

import numpy as np

from ...model.events import UNKNOWN
from ..chrome.records import NO_TIME, integer
from ..chrome.slices import Form, Slices
from .schema import messages

HOST = "/host:CPU"
_READ = (
    "kernel_details",
    "memcpy_details",
    "memset_details",
    "cuda_graph_id",
    "step_num",
    "hlo_module",
    "hlo_op",
)
_LATEST_NS = 2**62


def text(value: bytes) -> str:
    return value.decode(errors="replace")


class Plane:
    """A device, the host, or facts about the recording."""

    def __init__(self, data: bytes) -> None:
        self._plane = messages()["Plane"].FromString(data)
        self.name = text(self._plane.name)
        self._stat_names = {entry.key: text(entry.value.name) for entry in self._plane.stat_types}
        self.stats = self._values(self._plane.stats)

    def _values(self, stats: Iterable[Any]) -> dict[str, Any]:
        return {self._stat_names.get(stat.type, ""): self._value(stat) for stat in stats}

    def _value(self, stat: Any) -> Any:
        if stat.HasField("ref"):
            return self._stat_names.get(stat.ref, "")
        if stat.HasField("text"):
            return text(stat.text)
        return stat.unsigned or stat.signed or (stat.real if stat.real and math.isfinite(stat.real) else 0)

    def add_to(self, slices: Slices, columns: list[Any]) -> None:
        """`columns` gains an array for each line, with rows of start, duration, correlation and form."""
        pid = HOST if self.name.startswith("/host:") else self.name
        types = {entry.key: entry.value for entry in self._plane.event_types}
        for data in self._plane.lines:
            line = messages()["Line"].FromString(data)
            tid = (line.display_id or line.id) % 2**32
            slices.process_names[pid] = pid
            slices.thread_names[pid, tid] = text(line.display_name or line.name)
            rows, keys = self._rows(line)
            rows[:, :2] = (rows[:, :2] + 500) // 1000
            rows[:, 0] = rows[:, 0] + line.timestamp_ns if abs(line.timestamp_ns) < _LATEST_NS else NO_TIME
            rows[:, 3] += len(slices.forms)
            columns.append(rows)
            for type, *own in keys:
                about = types.get(type) or messages()["EventType"](name=b"unknown")
                values = self._values([*about.stats, *map(messages()["Stat"].FromString, own)])
                args = {key: str(values[key]) for key in _READ if key in values}
                slices.forms.append(Form("", text(about.display_name or about.name), pid, tid, args))

    def _rows(self, line: Any) -> tuple[Any, list[tuple[Any, ...]]]:
        """Times in picoseconds, and each form's type and stats. protobuf gives no columns, only objects."""
        read = {key for key, name in self._stat_names.items() if name in _READ}
        ids = {key for key, name in self._stat_names.items() if name == "correlation_id"}
        forms: dict[tuple[Any, ...], int] = {}
        rows = array("q")
        for event in line.events:
            if event.occurrences:  # a total, which has no time
                continue
            key, correlation = [event.type], UNKNOWN
            for stat in event.stats:
                if (type := stat.type) in read:
                    key.append(stat.SerializeToString())
                elif type in ids:
                    correlation = stat.unsigned % 2**63 or integer(self._value(stat), UNKNOWN)
            rows.extend(
                (event.offset_ps, event.duration_ps, correlation, forms.setdefault(tuple(key), len(forms)))
            )
        return np.array(rows, np.int64).reshape(-1, 4), list(forms)


def slices_of(planes: Iterable[Plane]) -> Slices:
    nothing = np.empty(0, np.int64)
    slices = Slices(
        nothing, nothing, nothing, nothing, nothing.astype(np.int32), [], np.empty((0, 5), np.int64)
    )
    columns = [np.empty((0, 4), np.int64)]
    for plane in planes:
        plane.add_to(slices, columns)
    slices.start, slices.duration, slices.correlation, form = np.concatenate(columns).T
    slices.form, slices.sequence = form.astype(np.int32), np.full(len(form), UNKNOWN)
    return slices
