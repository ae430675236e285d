"""Saved measurements of memory, and torch's memory snapshots, to and from plain values."""

import gzip
import io
import pickle
import re
from typing import Any

import msgspec

from ..model.errors import TraceFileError
from ..model.units import format_memory
from .files import limits, storage
from .files.unpack import opened
from .flight_recorder import PlainUnpickler

KEY = "gpuprof_memory"
VERSION = 1
# A tool that rewrites JSON can put either key first.
START = rb'\s*{\s*"(?:gpuprof_memory"|measurement"\s*:\s*{)'
SUFFIXES = (".json.gz", ".json", ".html", ".txt")
_LARGEST = 2 * 2**30


def read(path: str) -> Any:
    """Nothing in a pickle is imported or called."""
    try:
        with opened(path) as source:
            content = io.BytesIO()
            for block in source.blocks:
                if content.write(block) and content.tell() > _LARGEST:
                    raise limits.Unusable(
                        f"it holds more than {format_memory(_LARGEST)}. Record fewer entries."
                    )
            if source.warnings:
                raise limits.Unusable("it is cut off or damaged. Copy it again.")
        content.seek(0)
        return _values(content, source.head)
    except limits.Unusable as cause:
        raise TraceFileError(f"Cannot read {path}: {cause}") from None


def _values(content: io.BytesIO, head: bytes) -> Any:
    try:
        if head.startswith(pickle.PROTO):
            return PlainUnpickler(content).load()
        if re.match(START, head) or b'"segments"' in head:
            limits.guard_stack(text := content.getvalue())
            return msgspec.json.decode(text)
    except Exception as error:  # a damaged pickle can raise almost anything
        raise limits.Unusable(f"{str(error).rstrip('.') or type(error).__name__}.") from None
    raise limits.Unusable(
        "it is no saved measurement, nor a memory snapshot. For a trace, use %gputrace --open."
    )


def check_writable(path: storage.Location) -> str:
    """Returns the path, with {rank}, {pid} and {host} filled in."""
    name = storage.expand(path)
    if not name.lower().endswith(SUFFIXES):
        raise TraceFileError(
            f"Cannot write {name}: the name must end in .json.gz or .json, or .html or .txt for the report."
        )
    storage.check_writable(name)
    return name


def write(measurement: Any, path: str) -> None:
    content = msgspec.json.encode({KEY: VERSION, "measurement": measurement})
    with storage.writing(path) as file:
        file.write(gzip.compress(content, mtime=0) if path.lower().endswith(".gz") else content)
