"""What the tables of a trace's report share."""

from typing import Any

from ...model.events import Events
from ...model.units import BYTES, COUNT, TIME
from ..document.table import TEXT, Column, Row, Table

GPU_TIME = Column("GPU time", TIME, "gpu_ns", bar=True)
KERNELS = Column("Kernels", COUNT, "kernels")
COPIED = Column("Copied", BYTES, "memcpy_bytes", optional=True)
HOST_TIME = Column("Host time", TIME, "host_ns")
WITH_CALLS = Column("With calls", TIME, "inclusive_gpu_ns")
BACKWARD = Column("In backward", TIME, "backward_ns", optional=True)


def trace_table(
    id: str, title: str, columns: list[Column], rows: list[Row], *, shown: int = 10, **more: Any
) -> Table:
    return Table(columns, rows, title, id=id, shown=shown, widest=56, longest=100, **more)


def process_column(events: Events) -> list[Column]:
    return [Column("Process", TEXT, "pid")] if len(events.processes) > 1 else []
