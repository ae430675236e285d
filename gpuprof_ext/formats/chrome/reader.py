"""Events from a trace that another profiler wrote."""

from collections import Counter as Tally
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...model.causes.projection import positions_by
from ...model.events import CALL_KINDS, GPU_KINDS, UNKNOWN, Counter, Events, Kind, Lane, Mask, blank_details
from ...model.provenance import Losses, Provenance
from ...model.units import PLAIN
from ..finishing import untimed_warning, with_causes, with_waited_streams
from . import kineto, xla
from .classification import Classification
from .links import with_links
from .records import KEPT_ARGS, NO_TIME, integer
from .scanner import Scanner
from .slices import Form, Slices, collect

_DAY_NS = 86_400 * 10**9
_LONGEST_NS = 365 * _DAY_NS
_LARGEST_CORRELATION = 2**48
_IGNORED = -1
_KEPT_ARGS = frozenset(KEPT_ARGS)


def read_foreign(scanner: Scanner) -> Events:
    events = assemble(collect(scanner), scanner.header, scanner.warnings)
    if not scanner.incomplete:
        return events
    provenance = replace(events.provenance, ends_early=True, cut_short=True)
    return replace(events, losses=replace(events.losses, dropped=None), provenance=provenance)


def assemble(slices: Slices, header: dict[str, Any], warnings: list[str]) -> Events:
    from_xla = xla.wrote(slices)
    classified = [(xla.classify if from_xla else kineto.classify)(form, slices) for form in slices.forms]
    hosts = _host_pids(slices, classified)
    if len(hosts) > 1:
        classified = [_named_by_pid(*pair) for pair in zip(classified, slices.forms, strict=True)]
    columns, tables = _tabulate(slices.forms, classified)

    kind = columns["kind"][slices.form]
    wanted = kind != _IGNORED
    untimed = wanted & _untimed(slices, np.isin(kind, GPU_KINDS))
    kept = wanted & ~untimed
    form, start, correlation = slices.form[kept], slices.start[kept], slices.correlation[kept]
    memory = slices.memory[(slices.memory[:, 0] != NO_TIME) & (slices.memory[:, 1] > 0)]
    clocks = (start, memory[:, 0], *(time for time, _ in slices.counters.values()))
    first = next((int(times.min()) for times in clocks if len(times)), 0)
    correlation[(correlation < 0) | (correlation > _LARGEST_CORRELATION)] = UNKNOWN
    start -= first
    origin = first + integer(header.get("baseTimeNanoseconds"), 0, bits=62)

    # XLA's pids are numbers of its own.
    pid = hosts[0] if hosts and not from_xla else 0
    events = Events.of(
        start=start,
        end=start + slices.duration[kept],
        correlation=correlation,
        **{name: column[form] for name, column in columns.items()},
        **tables,
        counters=tuple(_counters(slices, memory, first)),
        processes=(kineto.process(header, integer(pid, 0), slices.process_names.get(pid, "")),),
        origin_ns=origin,
        provenance=Provenance(collector="JAX") if from_xla else kineto.provenance(header, slices),
    )
    if from_xla:
        events.kind[(events.kind == Kind.RANGE) & (events.correlation != UNKNOWN)] = Kind.DRIVER
    if len(hosts) > 1:
        _forget_shared_correlations(events, warnings)
    warnings += untimed_warning(without_time := int(untimed.sum()))
    events = with_links(with_waited_streams(events), slices, kept)
    events = with_causes(replace(events, losses=Losses(without_time=without_time)), warnings)
    warnings += _warnings(slices)
    return events


def _host_pids(slices: Slices, classified: list[Classification | None]) -> list[int | str]:
    """The processes that have host events, the busiest first."""
    uses = np.bincount(slices.form, minlength=len(slices.forms)).tolist()
    tally: Tally[int | str] = Tally()
    for form, found, count in zip(slices.forms, classified, uses, strict=True):
        if found and found.lane.device is None and form.category != "overhead" and count:
            tally[form.pid] += count
    return [pid for pid, _ in tally.most_common()]


def _named_by_pid(found: Classification | None, form: Form) -> Classification | None:
    """Keeps the threads of different processes apart, even where their ids are equal."""
    if not found or found.lane.device is not None:
        return found
    name = f"{found.lane.name or f'thread {form.tid}'}, process {form.pid}"
    return found._replace(lane=found.lane._replace(name=name, pid=form.pid))


def _tabulate(
    forms: list[Form], classified: list[Classification | None]
) -> tuple[dict[str, NDArray[np.int32]], dict[str, Any]]:
    """Each form's value in the columns of Events, and the tables that those index."""
    names: dict[str, int] = {}
    lanes: dict[Lane, int] = {}
    details: dict[tuple[tuple[str, Any], ...], int] = {(): 0}
    arg_sets: dict[bytes, int] = {b"{}": 0}
    rows = []
    for form, found in zip(forms, classified, strict=True):
        if found is None:
            rows.append((_IGNORED, 0, 0, 0, 0))
            continue
        args = {key: value for key, value in form.args.items() if key in _KEPT_ARGS and value is not None}
        if "Input dims" in form.args:  # as it was spelled in 2021
            args["Input Dims"] = form.args["Input dims"]
        name, lane = names.setdefault(found.name, len(names)), lanes.setdefault(found.lane, len(lanes))
        detail = details.setdefault(tuple(found.details.items()), len(details))
        arg_set = arg_sets.setdefault(msgspec.json.encode(args), len(arg_sets))
        rows.append((found.kind, name, lane, detail, arg_set))
    detail_rows = blank_details(len(details))
    for row, fields in enumerate(details):
        for field, value in fields:
            detail_rows[field][row] = value
    columns = np.array(rows, np.int32).reshape(-1, 5).T
    return dict(zip(("kind", "name", "lane", "detail", "args"), columns, strict=True)), {
        "names": tuple(names),
        "lanes": tuple(lanes),
        "details": detail_rows,
        "arg_sets": tuple(map(msgspec.json.decode, arg_sets)),
    }


def _untimed(slices: Slices, on_gpu: Mask) -> Mask:
    """CUPTI leaves a time at 0 if it never learnt it, but a trace may also truly begin at 0."""
    start, duration = slices.start, slices.duration
    untimed: Mask = (start == NO_TIME) | (duration < 0) | (duration > _LONGEST_NS)
    at_zero = ~untimed & (start <= 0)
    if at_zero.any():
        later = start[~untimed & ~at_zero]
        blank = at_zero & on_gpu & (start == 0) & (duration == 0)
        if not len(later) or later.min() > later.max() - later.min():
            untimed |= blank
        if len(later):
            untimed |= at_zero & (start < later.min() - _DAY_NS)
    return untimed


def _counters(slices: Slices, memory: NDArray[np.int64], first: int) -> Iterator[Counter]:
    memory = memory[np.argsort(memory[:, 0], kind="stable")]
    for device, part in positions_by(memory[:, 2]).items():
        for name, column in (("allocated", 3), ("reserved", 4)):
            rows = memory[part[memory[part, column] >= 0]]
            if len(rows) and device >= 0:
                yield Counter(name, 0, device, rows[:, 0] - first, rows[:, column].astype(float))
    for name, (time, value) in slices.counters.items():
        yield Counter(name, 0, None, time - first, value, PLAIN, track=name)


def _forget_shared_correlations(events: Events, warnings: list[str]) -> None:
    """In a file joined from several, an id that two threads use no longer tells which launched what."""
    calls = events.is_kind(*CALL_KINDS) & (events.correlation != UNKNOWN)
    uses = np.unique(np.stack((events.correlation[calls], events.lane[calls])), axis=1)[0]
    shared = np.isin(events.correlation, uses[1:][uses[1:] == uses[:-1]])
    if shared.any():
        events.correlation[shared] = UNKNOWN
        warnings.append(
            "The file holds several processes whose correlation ids collide, so some GPU work is not joined "
            "to its launch. Open the folder of the original files instead."
        )


def _warnings(slices: Slices) -> list[str]:
    warnings = []
    if any(form.category == kineto.COUNTER_MODE for form in slices.forms):
        warnings.append(
            "This trace was recorded in CUPTI's counter mode, which records no kernels or copies."
        )
    if xla.has_stray_kernels(slices):
        warnings.append(
            "Some of JAX's kernels are not counted, since their track is not named like Stream #7 of "
            "/device:GPU:0. Open the file as JAX wrote it."
        )
    return warnings
