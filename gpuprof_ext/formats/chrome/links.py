"""The links that Kineto's flows, sequence numbers and sync records stand for."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...model.causes.projection import positions_by
from ...model.events import CALL_KINDS, UNKNOWN, Events, Indices, Kind, Mask
from .records import integer
from .slices import BACKWARD_FLOW, Slices


def with_links(events: Events, slices: Slices, kept: Mask) -> Events:
    """`kept` says which of the slices the events are."""
    operators = np.flatnonzero(events.kind == Kind.OPERATOR)
    rows = np.flatnonzero(kept)[operators]
    sequence = slices.sequence[rows]
    forward = _by_flows(slices, rows)
    guessed = _by_sequence(slices, rows, events.lane[operators], forward)
    forward = np.where(forward == UNKNOWN, guessed, forward)
    waits, records = _event_waits(events)
    sources = np.concatenate((operators[forward != UNKNOWN], waits))
    targets = np.concatenate((operators[forward[forward != UNKNOWN]], records))
    earlier = (events.start[targets] <= events.start[sources]) & (targets != sources)
    events = events.with_sequences(operators[sequence >= 0], sequence[sequence >= 0])
    return events.with_links(sources[earlier], targets[earlier])


def _last_with(keys: NDArray[Any], wanted: NDArray[Any], among: Indices) -> Indices:
    """For each wanted key, the last of `among` that has it, or UNKNOWN."""
    among = np.append(among[np.argsort(keys[among], kind="stable")], UNKNOWN)
    found = among[np.searchsorted(keys[among[:-1]], wanted, side="right") - 1]
    return np.where(keys[found] == wanted, found, UNKNOWN) if len(keys) else found


def _by_flows(slices: Slices, rows: Indices) -> Indices:
    """Each operator's forward one, as a place in `rows`. A flow's ends lie where the two begin."""
    threads: dict[Any, int] = {}
    thread = np.array([threads.setdefault((form.pid, form.tid), len(threads)) for form in slices.forms], int)
    ends = np.flatnonzero(
        np.array([form.category == BACKWARD_FLOW for form in slices.forms], bool)[slices.form]
    )
    operator, forward = np.full(len(ends), UNKNOWN), np.full(len(rows), UNKNOWN)
    operators_on, start = positions_by(thread[slices.form[rows]]), slices.start[rows]
    for each, part in positions_by(thread[slices.form[ends]]).items():
        own = operators_on[each]
        innermost_last = own[np.lexsort((-slices.duration[rows[own]], slices.sequence[rows[own]] >= 0))]
        operator[part] = _last_with(start, slices.start[ends[part]], innermost_last)
    begins = np.array([form.name == "s" for form in slices.forms], bool)[slices.form[ends]]
    ids, heads = slices.correlation[ends], np.flatnonzero(~begins & (operator != UNKNOWN))
    tails = _last_with(ids, ids[heads], np.flatnonzero(begins & (ids != UNKNOWN)))
    forward[operator[heads]] = np.where(tails == UNKNOWN, UNKNOWN, operator[tails])
    return forward


def _by_sequence(slices: Slices, rows: Indices, lane: NDArray[np.int32], by_flows: Indices) -> Indices:
    """Of the forward operators that show a number, the last made the node. Each thread counts for itself.

    Forward operators lack torch's id of their thread: it is the one that best fits the flows, or the numbers.
    """
    threads = np.array([integer(form.args.get("Fwd thread id"), 0) for form in slices.forms], np.int64)
    thread, sequence = threads[slices.form[rows]], slices.sequence[rows]
    numbered = np.flatnonzero(sequence >= 0)
    numbered = numbered[np.lexsort((-slices.duration[rows[numbered]], slices.start[rows[numbered]]))]
    makers, nodes = numbered[thread[numbered] == 0], numbered[thread[numbered] > 0]
    makers_by_lane = [makers[part] for part in positions_by(lane[makers]).values()]
    forward = np.full(len(rows), UNKNOWN)
    for own in (nodes[part] for part in positions_by(thread[nodes]).values()):
        choices = [_last_with(sequence, sequence[own], each) for each in makers_by_lane]
        fits = [(((each == by_flows[own]) & (each >= 0)).sum(), (each >= 0).sum()) for each in choices]
        if fits and fits.count(max(fits)) == 1:
            forward[own] = choices[fits.index(max(fits))]
    return forward


def _event_waits(events: Events) -> tuple[Indices, Indices]:
    """The calls that wait for a CUDA event, and the calls that recorded it."""
    syncs = np.flatnonzero((events.kind == Kind.SYNC) & (events.launch != UNKNOWN))
    ids = [
        integer(events.arg_sets[at].get("wait_on_cuda_event_record_corr_id"), 0) for at in events.args[syncs]
    ]
    calls = np.flatnonzero(events.is_kind(*CALL_KINDS) & (events.correlation > 0)) if ids else syncs
    # The runtime's call, and not the driver's within it.
    records = _last_with(
        events.correlation, np.array(ids), calls[np.argsort(events.kind[calls] == Kind.RUNTIME)]
    )
    return events.launch[syncs[records != UNKNOWN]], records[records != UNKNOWN]
