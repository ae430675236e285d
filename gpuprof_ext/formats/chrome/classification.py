"""What a profiler's reader says about one form of event."""

from typing import Any, NamedTuple

from ...model.events import DETAIL, Kind, Lane
from .records import integer


class Classification(NamedTuple):
    kind: Kind
    name: str
    lane: Lane
    details: dict[str, Any]  # by the fields of DETAIL, as `known_details` gives them


def known_details(**values: Any) -> dict[str, Any]:
    """Those of a file's values that fit their field of DETAIL."""
    details: dict[str, Any] = {}
    for name, value in values.items():
        if value is None:
            continue
        bits = DETAIL[name].base.itemsize * 8 - 1
        if not DETAIL[name].shape:
            if (number := integer(value, bits=bits)) is not None:
                details[name] = number
        elif isinstance(value, list) and len(value) == 3:
            sizes = tuple(integer(size, bits=bits) for size in value)
            if None not in sizes:
                details[name] = sizes
    return details


def index_of(word: Any, table: tuple[str, ...]) -> int:
    """The place of a word, or of CUPTI's number, in DIRECTIONS or MEMORY_KINDS, where 0 is unknown."""
    if isinstance(word, int):
        return int(word) if 0 <= word < len(table) else 0
    wanted = str(word).lower().replace("_", " ")
    return next((index for index, entry in enumerate(table) if entry.lower() == wanted), 0)
