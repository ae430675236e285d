"""The raw recording: streams of records as the collector keeps them (see native/collector.h)."""

import json
import os
import struct
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...model.errors import TraceFileError

NONE = 2**32 - 1
UNCOUNTED = 2**64 - 1
MAGIC = b"gpuprof raw v1\n\0"
_CHUNK_HEADER = struct.Struct("<QQ")
_CACHED_RECORDS = 4096

Records = NDArray[np.void]
Columns = dict[str, NDArray[Any]]


class Stream(IntEnum):
    NOTES = 0
    STATUS = 1
    STRINGS = 2
    THREADS = 3
    FRAMES = 4
    CALLS = 5
    RETURNS = 6
    RANGES = 7
    RANGE_ENDS = 8
    KERNEL_NAMES = 9
    KERNELS = 10
    COPIES = 11
    PEER_COPIES = 12
    MEMSETS = 13
    SEQUENCES = 14
    CONTEXTS = 15
    SAMPLES = 16
    GRAPH_NODES = 17
    TIMINGS = 18


class FrameRole(IntEnum):
    LIBRARY = 0
    USER = 1
    MODULE = 2
    OPTIMIZER = 3  # Optimizer.step
    ENGINE = 4  # the call of autograd's engine
    COMPILED = 5  # in a file that inductor wrote
    APPLY = 6  # of a custom autograd function


class RangeRole(IntEnum):
    PLAIN = 0
    TORCH = 1
    BACKWARD = 2


class CloseReason(IntEnum):
    REQUEST = 0
    DURATION = 1
    CAP = 2
    FAILURE = 3


def _own(wide: str, narrow: str = "") -> np.dtype[np.void]:
    return np.dtype([(name, "<u8") for name in wide.split()] + [(name, "<u4") for name in narrow.split()])


def _cupti(record: str) -> np.dtype[np.void]:
    layout = json.loads(Path(__file__).with_name("record_layouts.json").read_text())[record]
    formats, offsets = zip(*layout["fields"].values(), strict=True)
    return np.dtype(
        {"names": list(layout["fields"]), "formats": formats, "offsets": offsets, "itemsize": layout["size"]}
    )


DTYPES = {
    Stream.STATUS: _own("opened closed reason dropped gave_up fault"),
    Stream.THREADS: _own("", "thread name"),
    Stream.FRAMES: _own("", "parent file function line role"),
    Stream.CALLS: _own("start", "correlation name thread stack"),
    Stream.RETURNS: _own("end", "call stream result event"),
    Stream.RANGES: _own("start", "thread name extra role"),
    Stream.RANGE_ENDS: _own("end range"),
    Stream.SEQUENCES: _own("number", "range unused"),
    Stream.CONTEXTS: _own(
        "start next_number node_number", "thread stack torch_thread node_thread continued unused"
    ),
    Stream.SAMPLES: _own("time", "thread stack"),
    Stream.GRAPH_NODES: _own("node original start", "thread stack"),
    Stream.TIMINGS: _own("spent"),
    Stream.KERNELS: _cupti("kernel"),
    Stream.COPIES: _cupti("copy"),
    Stream.PEER_COPIES: _cupti("peer_copy"),
    Stream.MEMSETS: _cupti("memset"),
}
_BATCH_SIZE = np.dtype(
    {"names": ["copies"], "formats": ["<u4"], "offsets": [52], "itemsize": DTYPES[Stream.COPIES].itemsize}
)


@dataclass
class Raw:
    streams: dict[Stream, bytes | bytearray] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return sum(map(len, self.streams.values()))

    def records(self, stream: Stream) -> Records:
        data, dtype = self.streams.get(stream, b""), DTYPES[stream]
        return np.frombuffer(data, dtype, len(data) // dtype.itemsize)

    def columns(self, stream: Stream) -> Columns:
        """A few records at a time, so that their many fields are not each fetched from memory anew."""
        records = self.records(stream)
        columns = {name: np.empty(len(records), records.dtype[name]) for name in records.dtype.names or ()}
        for first in range(0, len(records), _CACHED_RECORDS):
            some = slice(first, first + _CACHED_RECORDS)
            for name, column in columns.items():
                column[some] = records[name][some]
        return columns

    def batch_sizes(self) -> NDArray[np.uint32]:
        """For each record of COPIES, how many copies it stands for, or 0 (see keep_copy in buffers.c)."""
        sizes: NDArray[np.uint32] = self.records(Stream.COPIES).view(_BATCH_SIZE)["copies"]
        return sizes

    def texts(self, stream: Stream) -> list[str]:
        return self.streams.get(stream, b"").decode(errors="replace").split("\0")[:-1]

    def add_note(self, note: bytes) -> None:
        """In place of an unfinished one, as a killed process leaves."""
        notes = self.streams.get(Stream.NOTES, b"")
        self.streams[Stream.NOTES] = notes[: notes.rfind(0) + 1] + note + b"\0"


def read_file(path: str | os.PathLike[str]) -> Raw:
    """A process that is killed leaves a last chunk unfinished; its whole records are kept."""
    data = memoryview(Path(path).read_bytes())
    if data[: len(MAGIC)] != MAGIC:
        raise TraceFileError(f"{os.fspath(path)} is not a raw recording of this version.")
    chunks: dict[int, list[memoryview]] = {}
    position = len(MAGIC)
    while position + _CHUNK_HEADER.size <= len(data):
        stream, size = _CHUNK_HEADER.unpack_from(data, position)
        position += _CHUNK_HEADER.size + size
        chunks.setdefault(stream, []).append(data[position - size : position])
    return Raw({stream: b"".join(chunks.get(stream, ())) for stream in Stream})
