"""Chrome traces: those of other profilers, and our own export."""

import json

from ..model.events import Events
from .chrome.reader import read_foreign
from .chrome.scanner import OWN_KEY, Scanner
from .export.header import Tables, parse_tables
from .export.reader import read_export
from .files.unpack import Source, opened


def recognises(head: bytes) -> bool:
    return head.decode(json.detect_encoding(head), "replace").lstrip()[:1] in "{["


def read(source: Source) -> Events:
    scanner = Scanner(source)
    if tables := _take_tables(scanner):
        return read_export(scanner, *tables)
    events = read_foreign(scanner)
    # A tool that saved the export again may have put the tables after the events.
    if tables := _take_tables(scanner):
        with opened(source.path) as again:
            events = read_export(Scanner(again), *tables)
        source.warnings[:] = again.warnings
    return events


def _take_tables(scanner: Scanner) -> tuple[Tables, Events] | None:
    if OWN_KEY not in scanner.header:
        return None
    if not (tables := parse_tables(scanner.header.pop(OWN_KEY))):
        scanner.warnings.append(
            "The export's tables are damaged: its processes, lines and units were not read."
        )
    return tables
