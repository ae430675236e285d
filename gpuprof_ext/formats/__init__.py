"""Chrome traces, in and out."""

import io
import os
from collections import defaultdict
from contextlib import closing
from dataclasses import replace
from typing import Any

from ..model.combine import by_process, merge
from ..model.errors import TraceFileError
from ..model.events import Events
from .chrome.hip import with_grids_in_blocks
from .chrome.reader import read_foreign
from .chrome.scanner import OWN_KEY, Scanner
from .export import writer
from .export.header import Tables, parse_tables
from .export.reader import read_export
from .files import limits, storage
from .files.originals import check_keeps, protecting
from .files.progress import Progress
from .files.storage import Location
from .files.unpack import text_blocks

__all__ = ["check_writable", "export_bytes", "read", "save"]


def read(source: Any) -> Events:
    """Read a path or URL, or a finished ``torch.profiler.profile``.

    A name with {rank}, {pid} or {host} in it gives all the files that match, on one clock.
    """
    if not isinstance(source, str | os.PathLike):
        from .torch_profile import read_profile

        return read_profile(source, _read_file)
    parts = [protecting(_read_file(path), [path]) for path in storage.matching(source)]
    events = parts[0] if len(parts) == 1 else merge(parts)
    return replace(events, provenance=replace(events.provenance, file=os.fspath(source)))


def _read_file(path: str) -> Events:
    try:
        return with_grids_in_blocks(_parse(path))
    except limits.Unusable as cause:
        raise TraceFileError(f"Cannot read {path}: {cause}") from None
    except RecursionError:
        raise TraceFileError(f"Cannot read {path}: {limits.too_deep()}") from None
    except MemoryError:
        raise TraceFileError(f"Cannot read {path}: there is not enough memory for it.") from None


def _parse(path: str, tables: tuple[Tables, Events] | None = None) -> Events:
    warnings: list[str] = []
    with storage.reading(path) as (file, size), closing(Progress(os.path.basename(path))) as progress:
        scanner = Scanner(text_blocks(file, size, warnings, progress.update), warnings)
        if tables := tables or _take_tables(scanner, warnings):
            return read_export(scanner, *tables, warnings).warn(*dict.fromkeys(warnings))
        events = read_foreign(scanner, warnings)
    # A tool that saved the export again may have put the tables after the events.
    if tables := _take_tables(scanner, warnings):
        return _parse(path, tables)
    return events.warn(*dict.fromkeys(warnings))


def _take_tables(scanner: Scanner, warnings: list[str]) -> tuple[Tables, Events] | None:
    if OWN_KEY not in scanner.header:
        return None
    tables = parse_tables(scanner.header.pop(OWN_KEY))
    if not tables:
        warnings.append("The export's tables are damaged: its processes, lines and counters were not read.")
    return tables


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
