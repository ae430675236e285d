"""Rules about copies between host and GPU."""

from functools import partial

import numpy as np

from ....model.events import UNKNOWN, Indices, Kind, Mask
from ....model.intervals import Spans, Times
from ....model.units import counted, format_bytes, format_duration
from ...replay.plan import Plan
from ...tables.groups import covered, durations, launches_of, named, of_kind
from ...tables.idle import STALL_NS
from .. import remedies, speeds
from ..evidence import LOOP, MANY, Evidence
from ..finding import Fault

# The driver stages pageable copies. From this size on, that takes longer than the call itself.
_SIZEABLE_BYTES = 256 * 1024
# How long such a copy takes at the least; used where a trace gives no sizes.
_SIZEABLE_NS = 100_000
# Up to this size the link needs a few µs, less than the call: the time goes to the number of copies.
_TINY_BYTES = 64 * 1024
# From this size on, a copy reaches the link's speed.
_TELLING_BYTES = 4 * 2**20
_SCALAR_BYTES = 16  # the widest number, a complex128
# Each direction has its own remedy, which is given if it has this share of the cost.
_WORTH_A_REMEDY = 0.25
# After a run's last copy: its call, its wait, and the launches that stack the run.
_TIDYING_CALLS = 5


def pageable_copy(evidence: Evidence) -> Fault | None:
    events = evidence.events
    copies = evidence.copies_going("HtoD", "DtoH", memory="Pageable")
    sizes = events.detail_of("bytes", copies)
    copies = copies[
        np.where(sizes == UNKNOWN, durations(events, copies) >= _SIZEABLE_NS, sizes >= _SIZEABLE_BYTES)
    ]
    launches = events.launch[copies]
    lost = _beside_no_kernel(evidence, copies) + np.where(
        launches == UNKNOWN, 0, evidence.idle_within(launches)
    )
    if not evidence.matters(int(lost.sum())):
        return None
    sizes, time = events.detail_of("bytes", copies), int(durations(events, copies).sum())
    moved = ""
    if time and (sizes != UNKNOWN).all():
        moved = f", {format_bytes(sizes.sum())} at {format_bytes(sizes.sum() * 1e9 / time)}/s"
    uploading = lost[np.isin(copies, evidence.copies_going("HtoD"))].sum() / lost.sum()
    upload = evidence.say(remedies.PIN_UPLOADS)
    scopes = of_kind(events, Kind.RANGE, Kind.OPERATOR, Kind.PYTHON)
    if evidence.framework == "torch" and named(events, scopes, lambda name: "DataLoader" in name).any():
        upload += " For batches, DataLoader(pin_memory=True) does the pinning."
    shares = {upload: uploading, evidence.say(remedies.PIN_DOWNLOADS): 1 - uploading}
    rate = _pinned_rate(evidence)
    return evidence.fault(
        "pageable-copy",
        f"{counted(len(copies), 'copy', 'copies')} went through pageable host memory{moved}. Such a copy is "
        "staged by the driver and holds up the host, even if it is called async.",
        " ".join(remedy for remedy, share in shares.items() if share >= _WORTH_A_REMEDY),
        cost_ns=int(lost.sum()),
        change=partial(_pin, evidence, copies, rate),
        assuming=f"pinned memory moves {format_bytes(rate * 1e9)}/s"
        if moved
        else f"pinned memory is {speeds.PINNING:g} times as fast",
        culprits=copies,
        weights=lost,
    )


def small_copies(evidence: Evidence) -> Fault | None:
    events, gaps = evidence.events, evidence.gaps
    copies = evidence.copies_going("HtoD", "DtoH")
    sizes = events.detail_of("bytes", copies)
    tiny = (sizes != UNKNOWN) & (sizes <= _TINY_BYTES)
    # Reading one number and waiting for it is .item(), which frequent-sync reports.
    reads_scalar = (
        (sizes <= _SCALAR_BYTES) & np.isin(copies, evidence.copies_going("DtoH")) & _awaited(evidence, copies)
    )
    copies = copies[tiny & ~reads_scalar]
    if len(copies) < MANY:
        return None
    lost = _beside_no_kernel(evidence, copies)
    # The copies and the gaps keep the order of the work, so the two selections line up.
    ends = np.isin(gaps.next, copies, kind="table") & (evidence.starved_ns < STALL_NS)
    lost[np.isin(copies, gaps.next[ends], kind="table")] += evidence.starved_ns[ends]
    if not evidence.matters(int(lost.sum())):
        return None
    sizes = events.detail_of("bytes", copies)
    return evidence.fault(
        "small-copies",
        f"{len(copies):,} copies between host and GPU moved only {format_bytes(sizes.sum())}, typically "
        f"{format_bytes(float(np.median(sizes)))} each, and took {format_duration(lost.mean())} apiece.",
        evidence.say(remedies.GATHER),
        cost_ns=int(lost.sum()),
        change=partial(_gather, evidence, copies),
        culprits=copies,
        weights=lost,
        zoom=evidence.stretch(copies, MANY // 2),
    )


def _pinned_rate(evidence: Evidence) -> float:
    """In bytes per ns: as this trace shows it, or else as the link and the host's memory allow."""
    if shown := _rate(evidence, evidence.copies_going("HtoD", "DtoH", memory="Pinned")):
        return shown
    # A download tells less, since it may also pay for new pages.
    uploading = _rate(evidence, evidence.copies_going("HtoD", memory="Pageable")) or np.inf
    return min(speeds.pinned_rate(evidence.gpus.values()), speeds.PINNED_OVER_UPLOADS * uploading)


def _rate(evidence: Evidence, copies: Indices) -> float | None:
    """Of the large ones, in bytes per ns."""
    events = evidence.events
    copies = copies[events.detail_of("bytes", copies) >= _TELLING_BYTES]
    time = int(durations(events, copies).sum())
    return int(events.detail_of("bytes", copies).sum()) / time if time else None


def _pin(evidence: Evidence, copies: Indices, rate: float, plan: Plan) -> None:
    """An upload is then only queued. A download is still waited for, but its buffer is no longer freed."""
    events = evidence.events
    sizes, times = events.detail_of("bytes", copies), durations(events, copies)
    plan.speed_up(copies, np.where(sizes == UNKNOWN, speeds.PINNING, np.maximum(times * rate / sizes, 1)))
    plan.shorten(launches_of(events, copies))
    plan.warm_after(covered(events, copies))
    uploads = launches_of(events, copies[np.isin(copies, evidence.copies_going("HtoD"))])
    plan.stop_waiting(np.append(uploads, evidence.waits_after(uploads)))
    downloads = np.isin(copies, evidence.copies_going("DtoH"))
    calls = events.launch[copies[downloads]]
    waits = evidence.waits_after(calls)
    plan.hasten_after(
        np.where(waits == UNKNOWN, calls, waits), sizes[downloads].clip(0) // speeds.FREED_BYTES_A_NS
    )


def _gather(evidence: Evidence, copies: Indices, plan: Plan) -> None:
    """Of many copies in a row, the first stays. Those between kernels join one copy outside the loop."""
    events = evidence.events
    kernels_before = np.searchsorted(events.start[evidence.kernels], events.start[copies])
    _, first, counts = np.unique(kernels_before, return_index=True, return_counts=True)
    first, counts = first[counts >= LOOP], counts[counts >= LOOP]
    last = copies[first + counts - 1]
    gone = np.delete(copies, first)
    plan.remove(np.append(gone, evidence.waits_after(events.launch[gone])))
    plan.warm_after(Spans(events.start[copies[first]], events.end[last]))
    # The calls that follow a run no longer stack that many tensors, and then free them.
    following = np.searchsorted(events.start[evidence.calls], events.start[events.launch[last]])
    for later in range(_TIDYING_CALLS):
        calls = evidence.calls[np.minimum(following + later, len(evidence.calls) - 1)]
        plan.hasten_after(calls, speeds.TENSOR_NS * counts)


def _beside_no_kernel(evidence: Evidence, copies: Indices) -> Times:
    """The part of each copy that no kernel hid."""
    events = evidence.events
    return durations(events, copies) - evidence.computing.within(events.start[copies], events.end[copies])


def _awaited(evidence: Evidence, copies: Indices) -> Mask:
    """Whether each copy's call, or the call right after it and its event record, is a wait."""
    launches = evidence.events.launch[copies]
    followed: Mask = evidence.waits_after(launches) != UNKNOWN
    return np.isin(launches, evidence.waits, kind="table") | followed
