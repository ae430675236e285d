"""Gathers a source's pieces into one Events."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .combine import intern
from .events import COLUMNS, Events, Lane, blank_details, examples_of, numbered


class Builder:
    def __init__(self, thread_names: Mapping[int, str] | None = None) -> None:
        self._thread_names = thread_names or {}
        self._parts = [Events.of()]
        self._names: dict[str, int] = {}
        self._lanes: dict[Lane, int] = {}
        self._details = [blank_details(1)]
        self._arg_sets: list[Mapping[str, Any]] = [{}]

    def names(self, table: list[str], index: NDArray[Any]) -> NDArray[np.int32]:
        """The name column for indices into a table. An index beyond it has lost its text."""
        index = np.minimum(index, len(table))
        used = np.flatnonzero(np.bincount(index.astype(np.intp), minlength=1))
        lookup = np.zeros(len(table) + 1, np.int32)
        lookup[used] = intern(self._names, (table[at] if at < len(table) else "unknown" for at in used))
        return np.asarray(lookup[index], np.int32)

    def lanes(self, lanes: Iterable[Lane]) -> NDArray[np.int32]:
        return intern(self._lanes, lanes)

    def thread_lanes(self, threads: NDArray[Any]) -> NDArray[np.int32]:
        ids, inverse = numbered(threads)
        return self.lanes(Lane(0, None, id, self._thread_names.get(id, "")) for id in ids.tolist())[inverse]

    def stream_lanes(self, devices: NDArray[Any], streams: NDArray[Any]) -> NDArray[np.int32]:
        keys, inverse = numbered(devices.astype(np.int64) << 32 | streams)
        return self.lanes(Lane(0, *divmod(key, 2**32)) for key in keys.tolist())[inverse]

    def details(self, **fields: NDArray[Any]) -> NDArray[np.intp]:
        """The detail column. Equal rows are stored once: a loop launches the same few kernels."""
        columns = [column for values in fields.values() for column in np.atleast_2d(values.T)]
        first, inverse = _distinct_rows(columns)
        rows = blank_details(len(first))
        for name, values in fields.items():
            rows[name] = values[first]
        offset = sum(map(len, self._details))
        self._details.append(rows)
        return inverse + offset

    def args(self, arg_sets: list[Mapping[str, Any]]) -> NDArray[np.intp]:
        self._arg_sets += arg_sets
        return np.arange(len(self._arg_sets) - len(arg_sets), len(self._arg_sets))

    def add(self, **columns: Any) -> NDArray[np.intp]:
        """Returns where the events will be."""
        count, first = len(columns["start"]), sum(map(len, self._parts))
        self._parts.append(
            Events.of(**{name: np.broadcast_to(values, count) for name, values in columns.items()})
        )
        return np.arange(first, first + count)

    def finish(self, **fields: Any) -> Events:
        columns = {name: np.concatenate([getattr(part, name) for part in self._parts]) for name in COLUMNS}
        return Events.of(
            **columns,
            names=tuple(self._names),
            lanes=tuple(self._lanes),
            details=np.concatenate(self._details),
            arg_sets=tuple(self._arg_sets),
            **fields,
        )


def _distinct_rows(columns: list[NDArray[Any]]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """An example of each, and which each row is. Many times faster than np.unique(axis=0)."""
    digest = np.zeros(len(columns[0]), np.uint64)
    columns = [column for column in columns if (column != column[:1]).any()]
    for column in columns:
        digest ^= column.astype(np.uint64)
        digest *= np.uint64(0x9E3779B97F4A7C15)
        digest ^= digest >> np.uint64(29)
    first, inverse = examples_of(digest)
    if all((column == column[first][inverse]).all() for column in columns):
        return first, inverse
    everyone = np.arange(len(digest))
    return everyone, everyone
