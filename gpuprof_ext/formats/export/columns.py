"""Events on their way from one process to another: an export's tables, beside numpy's arrays.

Nothing is left out, and it is many times faster than an export. It is not a format for users to keep.
"""

import json
import zipfile
from dataclasses import replace

import numpy as np

from ...model.errors import TraceFileError
from ...model.events import Counter, Events
from ...model.units import unit_named
from ..files import storage
from ..files.limits import Unusable
from .header import FORM_COLUMNS, distinct_rows, parse_tables, to_tables
from .writer import encode_tables, with_plain_args

_OWN_COLUMNS = ("start", "end", "correlation", "link")


def write_columns(events: Events, path: storage.Location) -> None:
    examples, form = distinct_rows(*(getattr(events, column) for column in FORM_COLUMNS))
    tables = encode_tables(to_tables(with_plain_args(events), examples, 0))
    arrays = {column: getattr(events, column) for column in _OWN_COLUMNS}
    for at, counter in enumerate(events.counters):
        arrays |= {f"time{at}": counter.time, f"value{at}": counter.value}
    with storage.writing(path) as file:
        np.savez(file, tables=np.frombuffer(tables, np.uint8), form=form, **arrays)


def read_columns(path: storage.Location) -> Events:
    try:
        with np.load(path) as arrays:
            if not (parsed := parse_tables(json.loads(arrays["tables"].tobytes()))):
                raise Unusable("its tables are damaged.")
            tables, forms = parsed
            counters = tuple(
                Counter(c.name, c.process, c.device, *samples, unit_named(c.unit), c.track)
                for at, c in enumerate(tables.counters)
                for samples in [(arrays[f"time{at}"], arrays[f"value{at}"])]
            )
            own = {column: arrays[column] for column in _OWN_COLUMNS}
            return replace(forms.take(arrays["form"]), counters=counters, **own)
    except (Unusable, OSError, ValueError, LookupError, EOFError, zipfile.BadZipFile) as error:
        raise TraceFileError(f"Cannot read {path}: {error}") from None
