"""JAX's named scopes, as further rows of the ranges. One launch runs many of them, so stacks tell them."""

from dataclasses import replace

import numpy as np

from ...model.causes.projection import positions_by, scope_around
from ...model.events import UNKNOWN, Events, Kind
from ...model.source.stacks import NAMED_SCOPES, named_scopes, origins
from ..attribution import Charges, Shares
from .groups import classify, of_kind


def with_named_scopes(events: Events, ranges: Charges) -> Charges:
    """A scope lies within the ranges around its jitted call. A fusion is shared among its origins."""
    scoped = np.array([NAMED_SCOPES in stack for stack in events.stacks])
    if not scoped.any() or not len(ranges.charged):
        return ranges
    stack = (events.stack * scoped[events.stack])[ranges.charged]
    classes, examples = classify(ranges.classes, stack)
    # The new classes are in the order of the old, so a run stays a run.
    old = ranges.classes[examples]
    own, inclusive = (
        each._replace(first=np.searchsorted(old, each.first), stop=np.searchsorted(old, each.stop))
        for each in (ranges.shares["own"], ranges.shares["inclusive"])
    )
    owner = np.full(len(old), UNKNOWN)
    for first, stop, row in zip(own.first, own.stop, own.rows, strict=True):
        owner[first:stop] = row
    rows: dict[str, int] = {}
    own_entries, entries = [], []
    for number, example in enumerate(stack[examples].tolist()):
        paths = dict.fromkeys(map(named_scopes, reversed(origins(events.stacks[example]))))
        for part, path in enumerate(paths):
            around = [rows.setdefault(name, len(ranges.keys) + len(rows)) for name in path]
            entries += [(number, number + 1, row, part, len(paths)) for row in set(around)]
            own_entries.append((number, number + 1, [owner[number], *around][-1], part, len(paths)))
    own = Shares(*np.array(own_entries, np.intp).T)
    inclusive = Shares(*map(np.append, inclusive, np.array(entries, np.intp).reshape(-1, 5).T))
    return replace(
        ranges,
        keys=[*ranges.keys, *(f"{name} (named_scope)" if name in ranges.row_of else name for name in rows)],
        classes=classes,
        activities=ranges.activities[old],
        shares={"own": own.where(own.rows != UNKNOWN), "inclusive": inclusive},
    )


def scope_counts(events: Events, charges: Charges, first_row: int) -> list[int]:
    """For each of the scopes' rows, the number of jitted calls that ran work of its."""
    if first_row == len(charges.keys):
        return []
    shares = charges.shares["inclusive"]
    calls = scope_around(events, of_kind(events, Kind.RANGE), events.launch[charges.charged])
    examples = classify(charges.classes, np.unique(calls, return_inverse=True)[1])[1]
    of_class, entries = positions_by(charges.classes[examples]), positions_by(shares.rows)
    return [
        len(
            np.unique(
                calls[examples[np.concatenate([of_class[each] for each in shares.first[entries[row]]])]]
            )
        )
        for row in range(first_row, len(charges.keys))
    ]
