"""What `gpuprof run` and `gpuprof attach` do with the recordings that they get."""

import sys
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import TextIO

from ..api.trace import Trace
from ..formats.files import storage
from ..formats.files.folders import is_pattern
from ..model.combine import merge
from ..model.errors import TraceFileError
from ..model.events import Events
from ..view.document.cells import printable
from ..view.reports.trace import text_report, verdict
from .handover import label


def default_name(suffix: str = ".json.gz") -> str:
    return time.strftime("gpuprof-%Y%m%d-%H%M%S") + suffix


def joined(parts: Iterable[Events]) -> Events:
    """On one clock. A part without events adds only its warnings."""
    parts = list(parts)
    filled = [part for part in parts if len(part)]
    # No news from a process that only starts the ones that do the work.
    telling = (part for part in parts if len(part) or not filled or not part.provenance.waited_in_vain)
    warnings = dict.fromkeys(warning for part in telling for warning in part.warnings)
    whole = merge(filled) if len(filled) > 1 else next(iter(filled or parts), Events.of())
    return replace(whole, warnings=tuple(warnings))


def deliver(parts: Iterable[Events], path: str, out: TextIO, quiet: bool) -> tuple[int, int]:
    """Report and save. Returns how many traces there were, and how many of those could not be saved.

    With {rank} or {pid} in the name, each process gets a file, and only one is in memory at a time.
    """
    apart = is_pattern(path) and ("{rank}" in path or "{pid}" in path)
    used: set[str] = set()
    failures = 0
    for events in parts if apart else [joined(parts)]:
        if quiet or apart or not len(events):
            for warning in events.warnings:
                print(printable(f"Warning: {warning}"), file=sys.stderr)
        if not len(events):
            continue
        if not quiet:
            brief = f"{label(events.processes[0])}: {verdict(events)}"
            print(printable(brief) if apart else text_report(events), file=out)
        name = storage.expand(path, events.processes)
        if name in used:
            # Several processes without a rank, or one that was restarted.
            name = storage.expand(path.replace("{rank}", "{rank}.{pid}"), events.processes)
        used.add(name)
        try:
            saved = Trace(events).save(name)
        except TraceFileError as error:
            failures += 1
            print(printable(f"gpuprof: {error}"), file=sys.stderr)
        else:
            print(printable(f"Saved {saved}"), file=out)
    return len(used), failures
