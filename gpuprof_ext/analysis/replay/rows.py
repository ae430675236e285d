"""What it means for a row of a table to be faster."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...model.errors import OptionError
from ...model.events import GPU_KINDS, Events, Indices, Kind, user_frames
from ..attribution import Charges
from ..tables.breakdown import KindRow, kind_charges
from ..tables.groups import covered, named, of_kind, split_by
from ..tables.kernels import CopyRow, KernelRow, copy_charges, kernel_charges
from ..tables.lines import LineRow, line_charges
from ..tables.modules import ModuleRow, Modules
from ..tables.scopes import OperatorRow, RangeRow, operator_charges, range_charges
from .path import PathRow
from .plan import Change, Plan
from .simulator import Simulator


class _Found(NamedTuple):
    label: str
    charges: Charges
    keys: list[Any]
    host: Indices = np.empty(0, np.intp)  # ranges or samples, in which the host did the row's work


def faster(simulator: Simulator, row: object, speedup: float) -> tuple[str, list[tuple[int, Change]]]:
    """The row in words, and its changes. It includes its callees and its backward pass."""
    events = simulator.events
    label, charges, keys, host = _find(events, row)
    rows = [charges.row_of[key] for key in keys if key in charges.row_of]
    if not rows and not len(host):
        raise OptionError(f"This trace has no {label}. Give a row of its own tables.")
    shares, on_host = np.zeros(len(events)), np.zeros(len(events), bool)
    shares[charges.charged], on_host[host] = charges.share_in(rows), True
    shares[~events.is_kind(*GPU_KINDS)] = 0
    return label, [
        (number, partial(_change, shares[part.within], np.flatnonzero(on_host[part.within]), speedup))
        for number, part in enumerate(simulator.parts)
    ]


def _change(shares: NDArray[np.float64], host: Indices, speedup: float, plan: Plan) -> None:
    events, work = plan.items.events, np.flatnonzero(shares)
    plan.speed_up(work, 1 / np.maximum(1 - shares[work] + shares[work] / speedup, 1e-12))
    for thread, own in split_by(events.lane[host], host):
        plan.speed_up_host(covered(events, own), thread, speedup)


def _find(events: Events, row: object) -> _Found:
    match row:
        case KernelRow():
            return _Found(f"kernel {row.short_name}", kernel_charges(events), [row.name])
        case KindRow():
            return _Found(f"{row.kind} work", kind_charges(events), [row.kind])
        case CopyRow():
            route = row.direction, row.source, row.destination
            return _Found(
                f"copies {row.direction} ({row.source} to {row.destination})", copy_charges(events), [route]
            )
        case LineRow() | PathRow():
            charges, place = line_charges(events), (row.file, row.line)
            under = np.array([any(at[:2] == place for at in user_frames(stack)) for stack in events.stacks])
            seen = of_kind(events, Kind.SAMPLE if events.provenance.is_ours else Kind.PYTHON)
            label = f"line {row.line} of {row.file}" if row.line else "work without a line"
            keys = [key for key in charges.keys if key[:2] == place]
            return _Found(label, charges, keys, seen[under[events.stack[seen]]])
        case ModuleRow():
            modules = Modules(events)
            places = [
                at for at in modules.places if at.name == row.name and modules.row(at).model == row.model
            ]
            return _Found(f"module {row.name}", modules.charges, places)
        case RangeRow():
            ranges = of_kind(events, Kind.RANGE)
            own = ranges[named(events, ranges, row.name.__eq__)]
            return _Found(f"range {row.name}", range_charges(events), [row.name], own)
        case OperatorRow():
            return _Found(f"operator {row.name}", operator_charges(events), [(row.name, row.shapes)])
    raise OptionError(
        "what_if takes findings, and rows of kernels(), lines(), modules(), ranges(), operators(), "
        f"copies() or breakdown(), not a {type(row).__name__}."
        + (" Unpack a list with *." if isinstance(row, list | tuple) else "")
    )
