"""Trace files, in and out."""

import io
import os
from collections import defaultdict
from dataclasses import replace
from typing import Any

from ..model.combine import by_process, merge
from ..model.errors import TraceFileError
from ..model.events import Events
from ..model.units import in_ranks
from .export import writer
from .files import storage
from .files.originals import check_keeps, protecting
from .files.storage import Location
from .finding import log_files
from .registry import read_file

__all__ = ["check_writable", "export_bytes", "read", "save"]


def read(source: Any) -> Events:
    """Read a path or URL, or a finished ``torch.profiler.profile``.

    A name with {rank}, {pid} or {host} in it gives all the files that match, on one clock. So does the
    log folder of JAX or TensorFlow.
    """
    if not isinstance(source, str | os.PathLike):
        from .torch_profile import read_profile

        return read_profile(source)
    paths, warnings = log_files(storage.locate(source))
    parts = [protecting(read_file(path), [path]) for path in paths or storage.matching(source)]
    events = (parts[0] if len(parts) == 1 else merge(list(map(_naming_its_rank, parts)))).warn(*warnings)
    return replace(events, provenance=replace(events.provenance, file=os.fspath(source)))


def _naming_its_rank(part: Events) -> Events:
    ranks = {process.rank for process in part.processes if process.rank is not None}
    return replace(part, warnings=tuple(in_ranks(text, ranks) for text in part.warnings)) if ranks else part


def save(events: Events, path: Location) -> str:
    """Write .json.gz or .json. Returns the path, with {rank}, {pid} and {host} filled in.

    Where these give several processes different names, each name gets a file, and the pattern is returned.
    """
    pattern = storage.locate(path)
    _check_suffix(pattern, (".gz", ".json"))
    names = {storage.expand(pattern, [process]) for process in events.processes}
    check_keeps(events, names)
    if len(names) == 1:
        return _write(events, names.pop())
    files: defaultdict[str, list[Events]] = defaultdict(list)
    for part in by_process(events):
        files[storage.expand(pattern, part.processes)].append(part)
    for name, parts in files.items():
        _write(replace(merge(parts), losses=events.losses), name)
    return pattern


def _write(events: Events, path: str) -> str:
    with storage.writing(path) as file:
        writer.write(events, file, packed=path.lower().endswith(".gz"))
    return path


def check_writable(path: Location) -> None:
    """Refuse, before anything is recorded, a path that a trace or its page could not be saved to."""
    path = storage.expand(path)
    _check_suffix(path, (".gz", ".json", ".html"))
    storage.check_writable(path)


def _check_suffix(path: str, suffixes: tuple[str, ...]) -> None:
    if not path.lower().endswith(suffixes):
        raise TraceFileError(
            f"Cannot write {path}: the name must end in .json.gz or .json, or .html for a page."
        )


def export_bytes(events: Events) -> bytes:
    """The content of a .json.gz export."""
    file = io.BytesIO()
    writer.write(events, file, packed=True)
    return file.getvalue()
