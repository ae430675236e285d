"""Keeps a trace from being saved over a file that it was read from, under whatever name."""

import os
import posixpath
from collections.abc import Hashable, Iterable
from dataclasses import replace

from ...model.errors import TraceFileError
from ...model.events import Events
from . import storage


def protecting(events: Events, files: Iterable[str]) -> Events:
    return replace(events, read_from=events.read_from.union(map(_identity, files)))


def check_keeps(events: Events, targets: Iterable[str]) -> None:
    for target in targets if events.read_from else ():
        if _identity(target) in events.read_from:
            raise TraceFileError(f"Cannot write {target}: that would replace the input. Choose another name.")


def _identity(path: str) -> Hashable:
    """Equal for all names of a file. A chain of URLs, such as a cache or an archive, is its last link."""
    path = storage.locate(path.rpartition("::")[2] if storage.is_url(path) else path)
    if storage.is_url(path):
        filesystem, inner = storage.filesystem_of(path)
        if not getattr(filesystem, "local_file", False):
            return str(filesystem.unstrip_protocol(posixpath.normpath(inner)))
        path = inner
    try:
        # As the writer does, which takes missing/../trace.json for trace.json.
        status = os.stat(os.path.realpath(path))
    except (OSError, ValueError):
        return object()
    # The number of a deleted file is soon given to another.
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
