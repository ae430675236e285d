"""Rules about copies between host and GPU."""

import numpy as np

from ....model.events import UNKNOWN, Indices, Kind, Mask
from ....model.intervals import Times
from ....model.units import counted, format_bytes, format_duration
from ...tables.groups import durations, named, of_kind
from ...tables.idle import STALL_NS
from .. import remedies
from ..evidence import MANY, Evidence
from ..finding import Finding

# The driver stages pageable copies. From this size on, that takes longer than the call itself.
_SIZEABLE_BYTES = 256 * 1024
# How long such a copy takes at the least; used where a trace gives no sizes.
_SIZEABLE_NS = 100_000
# Up to this size the link needs a few µs, less than the call: the time goes to the number of copies.
_TINY_BYTES = 64 * 1024
_SCALAR_BYTES = 16  # the widest number, a complex128
# Each direction has its own remedy, which is given if it has this share of the cost.
_WORTH_A_REMEDY = 0.25


def pageable_copy(evidence: Evidence) -> Finding | None:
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
    return evidence.finding(
        "pageable-copy",
        f"{counted(len(copies), 'copy', 'copies')} went through pageable host memory{moved}. Such a copy is "
        "staged by the driver and holds up the host, even if it is called async.",
        " ".join(remedy for remedy, share in shares.items() if share >= _WORTH_A_REMEDY),
        cost_ns=int(lost.sum()),
        culprits=copies,
        weights=lost,
    )


def small_copies(evidence: Evidence) -> Finding | None:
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
    starved_for = np.zeros(len(events), np.int64)
    starved_for[gaps.next] = np.where(evidence.starved_ns < STALL_NS, evidence.starved_ns, 0)
    lost = _beside_no_kernel(evidence, copies) + starved_for[copies]
    if not evidence.matters(int(lost.sum())):
        return None
    sizes = events.detail_of("bytes", copies)
    return evidence.finding(
        "small-copies",
        f"{len(copies):,} copies between host and GPU moved only {format_bytes(sizes.sum())}, typically "
        f"{format_bytes(float(np.median(sizes)))} each, and took {format_duration(lost.mean())} apiece.",
        evidence.say(remedies.GATHER),
        cost_ns=int(lost.sum()),
        culprits=copies,
        weights=lost,
        zoom=evidence.stretch(copies, MANY // 2),
    )


def _beside_no_kernel(evidence: Evidence, copies: Indices) -> Times:
    """The part of each copy that no kernel hid."""
    events = evidence.events
    return durations(events, copies) - evidence.computing.within(events.start[copies], events.end[copies])


def _awaited(evidence: Evidence, copies: Indices) -> Mask:
    """Whether each copy's call, or the call right after it and its event record, is a wait."""
    waiting = np.zeros(len(evidence.events) + 1, bool)  # the spare entry answers for an unknown launch
    waiting[evidence.waits] = True
    calls = evidence.calls[~named(evidence.events, evidence.calls, lambda name: "EventRecord" in name)]
    waiting[calls[:-1]] |= waiting[calls[1:]]
    return waiting[evidence.events.launch[copies]]
