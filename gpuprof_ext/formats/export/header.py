"""The "gpuprof" field of an export: all of Events but the times and ids that the events carry.

Users keep these files. A field may be added with a default, also at the end of a frame, and so may a role or
a unit. Any other change needs a new version, and a function that upgrades the one before.
"""

from dataclasses import replace
from typing import Any, get_args

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...model import events as model
from ...model.beyond.folded import STEP_COLUMNS, Folded
from ...model.beyond.run import Run
from ...model.combine import intern
from ...model.events import (
    CALL_KINDS,
    DETAIL,
    GPU_KINDS,
    LINK,
    UNKNOWN,
    Events,
    Frame,
    Kind,
    Lane,
    blank_details,
    examples_of,
)
from ...model.provenance import Losses, Process, Provenance
from ...model.source.masking import without_secrets
from ...model.source.nesting import named_by_nesting
from ...model.source.user_code import without_generated
from ...model.version import VERSION
from ..files.limits import Unusable
from . import version_1

_FORMAT_VERSION = 2
FORM_COLUMNS = ("kind", "name", "lane", "detail", "args", "stack")
_ROLES = get_args(Frame.__annotations__["role"])


class _Counter(msgspec.Struct):
    name: str
    process: int
    device: int | None
    unit: str
    track: str


class Tables(msgspec.Struct):
    version: int
    writer: str
    origin_ns: int | float  # a tool that saved the file again may have made it a double
    shift_ns: int  # added to every time, as Perfetto takes no negative ones
    events: int
    provenance: Provenance
    losses: Losses
    warnings: tuple[str, ...]
    processes: tuple[Process, ...]
    lanes: tuple[Lane, ...]
    names: tuple[str, ...]
    details: dict[str, list[Any]]
    arg_sets: tuple[dict[str, Any], ...]
    frames: tuple[Frame, ...]
    stacks: list[list[int]]  # into frames
    counters: list[_Counter]  # a sample's "gp" is its place here
    links: list[tuple[int, int]]  # rows of LINK; an event's "link" is its row here
    forms: dict[str, list[int]]  # by FORM_COLUMNS; an event's "gp" is its row here
    correlation_shift: int = 0  # added to every correlation id
    unfinished_step: int | None = None  # the form of a step that is in the file, but not in the trace
    runs: tuple[Run, ...] = ()
    folded: tuple[Folded, ...] = ()


def distinct_rows(*columns: NDArray[Any]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """One index for each distinct row of these non-negative columns, and which of them each row is."""
    key = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        size = int(column.max(initial=0)) + 1
        if (int(key.max(initial=0)) + 1) * size >= 2**63:
            key = np.unique(key, return_inverse=True)[1].astype(np.int64)
        key *= size
        key += column
    return examples_of(key)


def publishable(events: Events) -> Events:
    """Without table entries that no event uses, source text that the GPU had no part in, or secrets."""
    events = without_secrets(events)

    def used(column: NDArray[np.int32], size: int, keep_first: bool = True) -> tuple[list[int], Any]:
        wanted = np.zeros(size, bool)
        wanted[column] = True
        wanted[:1] |= keep_first
        return np.flatnonzero(wanted).tolist(), (np.cumsum(wanted, dtype=np.int32) - 1)[column]

    names, name = used(events.name, len(events.names), keep_first=False)
    arg_sets, args = used(events.args, len(events.arg_sets))
    of_totals = np.array([work.stack for each in events.folded for work in each.work], np.int32)
    stacks, stack = used(np.append(events.stack, of_totals), len(events.stacks))
    moved_to = np.searchsorted(stacks, range(len(events.stacks))).tolist()
    details, detail = used(events.detail, len(events.details))
    link_rows, link = used(events.link, len(events.links))
    links = events.links[link_rows]
    links["target"][link] = np.where(events.linked == UNKNOWN, 0, link[events.linked])
    rows: dict[bytes, int] = {}
    as_bytes = events.details[details].view(f"V{DETAIL.itemsize}").tolist()
    detail = intern(rows, as_bytes)[detail]

    charged = np.union1d(events.stack[events.is_kind(*GPU_KINDS, *CALL_KINDS, Kind.SAMPLE)], of_totals)
    quoted = {(frame.file, frame.line) for index in charged.tolist() for frame in events.stacks[index]}

    def public(frame: Frame) -> Frame:
        is_private = frame.source and (frame.file, frame.line) not in quoted
        return frame._replace(source="") if is_private else frame

    return replace(
        events,
        name=name,
        args=args,
        stack=stack[: len(events)],
        folded=tuple(each.with_stacks(moved_to) for each in events.folded),
        detail=detail,
        link=link,
        links=links,
        names=tuple(events.names[index] for index in names),
        arg_sets=tuple(events.arg_sets[index] for index in arg_sets),
        stacks=tuple(tuple(map(public, events.stacks[index])) for index in stacks),
        details=np.frombuffer(b"".join(rows), DETAIL),
        provenance=replace(events.provenance, file=""),
        listing=None,
    )


def to_tables(events: Events, examples: NDArray[np.intp], shift_ns: int) -> Tables:
    """`examples` has one event of each form."""
    frames: dict[Frame, int] = {}
    stacks = [[frames.setdefault(frame, len(frames)) for frame in stack] for stack in events.stacks]
    return Tables(
        version=_FORMAT_VERSION,
        writer=f"gpuprof_ext {VERSION}",
        origin_ns=int(events.origin_ns),
        shift_ns=shift_ns,
        events=len(events),
        provenance=events.provenance,
        losses=events.losses,
        warnings=events.warnings,
        processes=events.processes,
        lanes=events.lanes,
        names=events.names,
        details={name: events.details[name].tolist() for name in DETAIL.names or ()},
        arg_sets=tuple(map(dict, events.arg_sets)),
        frames=tuple(frames),
        stacks=stacks,
        counters=[_Counter(c.name, c.process, c.device, c.unit.name, c.track) for c in events.counters],
        links=events.links.tolist(),
        forms={column: getattr(events, column)[examples].tolist() for column in FORM_COLUMNS},
        runs=events.runs,
        folded=events.folded,
    )


def parse_tables(field: Any) -> tuple[Tables, Events] | None:
    """The tables, and Events with one timeless event for each form. None if they are damaged."""
    version = field.get("version") if isinstance(field, dict) else None
    if isinstance(version, int) and version > _FORMAT_VERSION:
        raise Unusable(
            f"it has format version {version}, and this gpuprof_ext reads up to {_FORMAT_VERSION}. "
            "Upgrade it."
        )
    try:
        if version == 1:
            version_1.upgrade(field)
        field["frames"] = list(map(_known_part, field["frames"]))
        tables = msgspec.convert(
            field, Tables, strict=False, dec_hook=lambda _, times: np.array(times, np.int64)
        )
        forms = _forms(tables)
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, msgspec.ValidationError):
        return None
    return (tables, without_secrets(forms)) if _consistent(tables, forms) else None


def _known_part(frame: list[Any]) -> list[Any]:
    return [*frame[:3], frame[3] if frame[3] in _ROLES else "library", *frame[4 : len(Frame._fields)]]


def _forms(tables: Tables) -> Events:
    details = blank_details(len(tables.details["bytes"]))
    for name in tables.details.keys() & set(DETAIL.names or ()):
        details[name] = tables.details[name]
    return Events.of(
        start=np.zeros(len(tables.forms["kind"])),
        **{column: tables.forms[column] for column in FORM_COLUMNS},
        names=tables.names,
        lanes=tables.lanes,
        details=details,
        arg_sets=tables.arg_sets,
        stacks=tuple(
            named_by_nesting(without_generated(tuple(tables.frames[at] for at in stack)))
            for stack in tables.stacks
        ),
        links=np.array(tables.links, LINK),
        processes=tables.processes,
        origin_ns=int(tables.origin_ns),
        provenance=tables.provenance,
        losses=tables.losses,
        warnings=tables.warnings,
        runs=tables.runs,
        folded=tables.folded,
    )


def _consistent(tables: Tables, forms: Events) -> bool:
    indices: list[tuple[Any, Any]] = [
        (forms.kind, Kind),
        (forms.name, forms.names),
        (forms.lane, forms.lanes),
        ([0, *forms.detail], forms.details),
        ([0, *forms.args], forms.arg_sets),
        ([0, *forms.stack], forms.stacks),
        ([0, *(lane.process for lane in forms.lanes)], forms.processes),
        ([counter.process for counter in tables.counters], forms.processes),
        ([each.process for each in forms.runs] + [each.process for each in forms.folded], forms.processes),
        ([work.stack for each in forms.folded for work in each.work], forms.stacks),
        ([0, *forms.links["target"].tolist()], forms.links),
        ([lane.device or 0 for lane in forms.lanes], range(2**15)),
        (forms.details["direction"], model.DIRECTIONS),
        (forms.details["source"], model.MEMORY_KINDS),
        (forms.details["destination"], model.MEMORY_KINDS),
        ([tables.shift_ns, tables.correlation_shift, abs(forms.origin_ns)], range(2**63 - 1)),
    ]
    columns: list[tuple[NDArray[Any], ...]] = [(run.step_ns, run.pause_ns) for run in forms.runs]
    columns += [tuple(each.steps.get(name, np.zeros(())) for name in STEP_COLUMNS) for each in forms.folded]
    if any(each.shape != (own[0].size,) for own in columns for each in own):
        return False
    if any(min(each.steps, each.usual_ns) < 1 for run in forms.runs for each in run.stretches):
        return False
    return all(len(getattr(forms, column)) == len(forms) for column in FORM_COLUMNS) and all(
        not len(column) or 0 <= min(column) <= max(column) < len(table) for column, table in indices
    )
