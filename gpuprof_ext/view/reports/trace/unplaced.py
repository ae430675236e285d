"""Notes on the work that could not be put on the line that it came from."""

import re

import numpy as np

from ....analysis.tables.groups import durations, named, of_kind, sum_by
from ....model.causes.passes import forward_of
from ....model.events import GPU_KINDS, UNKNOWN, Events, Indices, Kind, own_line
from ....model.source.stacks import (
    BACKWARD,
    DROPPED_PROGRAM,
    EARLY_BACKWARD,
    ORIGIN,
    REPLAY,
    UNMATCHED_BACKWARD,
    UNMATCHED_KERNEL,
    Stack,
    modules_of,
)
from ....model.units import format_duration, format_share

_CALLS_BACKWARD = re.compile(r"\b(backward|grad)\(")
_XLA = re.compile(r"^Xla[A-Z]|^Thunk:|^jit\(|command_buffer")
_ON_JITTED_CALL = {
    UNMATCHED_KERNEL: "XLA does not tell which operation those kernels ran, as for a library's kernels "
    "that run side by side",
    DROPPED_PROGRAM: "its compiled function was gone when the trace ended. To get scopes and lines, "
    "keep what jax.jit returned in a variable",
}
# Some gradients are always accumulated on backward() itself.
_NOTICEABLE = 0.01


def unplaced_notes(events: Events) -> list[str]:
    work = of_kind(events, *GPU_KINDS)
    total = int(durations(events, work).sum())
    if not total or not any(map(own_line, events.stacks)):
        return []
    return [
        _backward_note(events, work, total),
        _graph_note(events, work, total),
        *_jax_notes(events, work, total),
    ]


def _times(events: Events, work: Indices) -> list[tuple[Stack, int]]:
    totals = sum_by(events.stack[work], durations(events, work))
    return [(events.stacks[stack], int(totals[stack])) for stack in np.flatnonzero(totals).tolist()]


def _amount(ns: int, total: int) -> str:
    return f"{format_duration(ns)} ({format_share(ns, total)} of the GPU time)"


def _backward_note(events: Events, work: Indices, total: int) -> str:
    unmatched = (
        "nothing tells its forward operation, since this build of torch is not understood"
        if events.provenance.is_ours
        else "the file has no sequence numbers to tell its forward operation"
    )
    reasons = {
        EARLY_BACKWARD: "its forward pass ran before the trace began",
        UNMATCHED_BACKWARD: unmatched,
        BACKWARD: "it belongs to no forward operation, as when gradients are accumulated or reduced",
    }
    amounts = dict.fromkeys(reasons, 0)
    work = work[events.launch[work] != UNKNOWN]
    for stack, ns in _times(events, work[forward_of(events, events.launch[work]) == UNKNOWN]):
        if stack and stack[0] in amounts and (stack[0] != BACKWARD or _is_on_backward(stack)):
            amounts[stack[0]] += ns
    if (stays := sum(amounts.values())) < _NOTICEABLE * total:
        return ""
    parts = [(ns, reasons[mark]) for mark, ns in amounts.items() if ns]
    why = "; ".join(f"for {format_duration(ns)}, {why}" if len(parts) > 1 else why for ns, why in parts)
    return f"{_amount(stays, total)} stays on backward(): {why}."


def _is_on_backward(stack: Stack) -> bool:
    """A graph's kernels, and those of a slice, know their forward line without a link."""
    line = own_line(stack)
    is_placed = REPLAY in stack or ORIGIN in stack or modules_of(stack)
    return not is_placed and not (line and line.source and not _CALLS_BACKWARD.search(line.source))


def _jax_notes(events: Events, work: Indices, total: int) -> list[str]:
    times = _times(events, work)
    return [
        f"{_amount(stays, total)} stays on the line of a jitted call, since {reason}."
        for mark, reason in _ON_JITTED_CALL.items()
        if (stays := sum(ns for stack, ns in times if stack[-1:] == (mark,))) >= _NOTICEABLE * total
    ]


def _graph_note(events: Events, work: Indices, total: int) -> str:
    replayed = _times(events, work[events.detail_of("graph", work) > 0])
    unseen = sum(ns for stack, ns in replayed if REPLAY not in stack and ORIGIN not in stack)
    ours = events.provenance.is_ours
    if not unseen or not ours or named(events, of_kind(events, Kind.RANGE), _XLA.search).any():
        return ""
    return (
        f"{_amount(unseen, total)} stays on the line that replayed a CUDA graph, since its capture was not "
        "seen. To get its lines and modules, capture it in any trace, in a warm-up or under --auto."
    )
