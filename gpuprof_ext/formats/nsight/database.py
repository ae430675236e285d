"""An export's tables as columns. Each release of Nsight Systems has other tables, with other columns."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...model.events import UNKNOWN
from ..files.limits import Unusable

Columns = dict[str, NDArray[np.int64]]
# For a time that is NULL. Real ones can be negative.
NEVER = -(2**62)
_DAMAGED = "the database is cut off or damaged ({}). Copy or export it again."


class Database:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        # A view or a virtual table could compute for ever.
        stored = connection.execute("SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage > 0")
        self.tables = {name for (name,) in stored}

    def rows(self, table: str, columns: str, where: str = "1") -> Iterator[tuple[Any, ...]]:
        """Text for the columns that are marked with $, and whole numbers for the others.

        What is NULL or missing is empty or UNKNOWN. A table that is missing has no rows.
        """
        if table not in self.tables:
            return iter(())
        present = {row[1] for row in self._connection.execute(f"PRAGMA table_info({table})")}

        def value(column: str) -> str:
            name = column.lstrip("$")
            kind = "TEXT" if name != column else "INTEGER"
            blank = "''" if name != column else NEVER if name in ("start", "end") else UNKNOWN
            stored = f'ifnull(CAST("{name}" AS {kind}), {blank})' if name in present else blank
            return f'{stored} AS "{name}"'

        values = ", ".join(map(value, columns.split()))
        return self._connection.execute(f"SELECT * FROM (SELECT {values} FROM {table}) WHERE {where}")

    def numbers(self, table: str, columns: str) -> Columns:
        names, values = columns.split(), chain.from_iterable(self.rows(table, columns))
        return dict(zip(names, np.fromiter(values, np.int64).reshape(-1, len(names)).T, strict=True))

    def strings(self, ids: NDArray[np.int64]) -> tuple[list[str], NDArray[np.intp]]:
        """The distinct texts, and which each id is. The table's other texts may be command lines."""
        used, which = np.unique(ids, return_inverse=True)
        known = dict(self.rows("StringIds", "id $value", f"id IN ({','.join(map(str, used.tolist()))})"))
        return [known.get(id, "unknown") for id in used.tolist()], which


@contextmanager
def connected(path: str) -> Iterator[Database]:
    # As immutable, it takes no locks and leaves no journal, which read-only and network folders refuse.
    address = f"{Path(path).absolute().as_uri()}?mode=ro&immutable=1"
    try:
        with closing(sqlite3.connect(address, uri=True)) as connection:
            connection.text_factory = lambda text: text.decode(errors="replace")
            database = Database(connection)
            if os.path.getsize(path) % connection.execute("PRAGMA page_size").fetchone()[0]:
                raise Unusable(_DAMAGED.format("its last page is not whole"))
            yield database
    except (sqlite3.Error, UnicodeDecodeError) as error:
        raise Unusable(_DAMAGED.format(str(error)[:80])) from None
