"""What the tables of events share: times, and ids that pack a process and a thread."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...model.builder import Builder
from ...model.events import UNKNOWN, Indices, Lane
from .database import NEVER, Columns, Database

# A global id holds a machine, a pid and a thread. The last two have this many bits each.
ID_BITS = 24
_LONGEST_NS = 365 * 86_400 * 10**9
_LARGEST_CORRELATION = 2**32


def own_part(id: int) -> int:
    """The thread of a global id, or the pid of a process's key."""
    return max(id, 0) % (1 << ID_BITS)


class Gathering(Builder):
    """Until the end, a lane's `process` is that process's key: its global id without the thread."""

    def __init__(self, database: Database) -> None:
        super().__init__()
        self.database = database
        self.without_time = 0
        self.latest = NEVER

    def timed(self, table: str, columns: str) -> Columns:
        return self.with_times(self.database.numbers(table, f"start end correlationId {columns}"))

    def with_times(self, rows: Columns) -> Columns:
        """Without those that have none, which are counted."""
        start, end = rows["start"], rows["end"]
        timed = (start > NEVER) & (start <= end) & (end < -NEVER) & (end - start < _LONGEST_NS)
        timed &= (start != 0) | (end != 0)
        self.without_time += int((~timed).sum())
        self.latest = int(end[timed].max(initial=self.latest))
        return rows if timed.all() else {name: column[timed] for name, column in rows.items()}

    def add_rows(self, rows: Columns, **columns: Any) -> Indices:
        ids = rows.get("correlationId", np.array(UNKNOWN))
        ids = np.where((ids > 0) & (ids < _LARGEST_CORRELATION), ids, UNKNOWN)
        return self.add(start=rows["start"], end=rows["end"], correlation=ids, **columns)

    def threads(self, rows: Columns) -> NDArray[np.int32]:
        ids, which = np.unique(rows["globalTid"], return_inverse=True)
        return self.lanes(Lane(id >> ID_BITS, None, own_part(id)) for id in ids.tolist())[which]

    def streams(self, rows: Columns) -> NDArray[np.int32]:
        processes, process = np.unique(rows["globalPid"] >> ID_BITS, return_inverse=True)
        device = np.clip(rows["deviceId"], 0, 2**15 - 1)
        keys, which = np.unique(process << 47 | device << 32 | rows["streamId"] % 2**32, return_inverse=True)

        def lane(key: int) -> Lane:
            stream = "all streams" if key % 2**32 == 2**32 - 1 else key % 2**32
            return Lane(int(processes[key >> 47]), (key >> 32) % 2**15, stream)

        return self.lanes(map(lane, keys.tolist()))[which]
