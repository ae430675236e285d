"""Rules about copies between host and GPU."""

import numpy as np

from ...model.events import UNKNOWN, Indices, Kind, Mask
from ...model.intervals import Times
from ...model.units import counted, format_bytes, format_duration
from ..groups import durations, named, of_kind
from ..idle import STALL_NS
from . import remedies
from .finding import Finding
from .scene import MANY, Scene

# The driver stages pageable copies. From this size on, that takes longer than the call itself.
_SIZEABLE_BYTES = 256 * 1024
# How long such a copy takes at the least; used where a trace gives no sizes.
_SIZEABLE_NS = 100_000
# Up to this size the link needs a few µs, less than the call: the time goes to the number of copies.
_TINY_BYTES = 64 * 1024
_SCALAR_BYTES = 16  # the widest number, a complex128
# Each direction has its own remedy, which is given if it has this share of the cost.
_WORTH_A_REMEDY = 0.25


def pageable_copy(scene: Scene) -> Finding | None:
    events = scene.events
    copies = scene.copies_going("HtoD", "DtoH", memory="Pageable")
    sizes = events.detail_of("bytes", copies)
    copies = copies[
        np.where(sizes == UNKNOWN, durations(events, copies) >= _SIZEABLE_NS, sizes >= _SIZEABLE_BYTES)
    ]
    launches = events.launch[copies]
    lost = _beside_no_kernel(scene, copies) + np.where(launches == UNKNOWN, 0, scene.idle_within(launches))
    if not scene.matters(int(lost.sum())):
        return None
    sizes, time = events.detail_of("bytes", copies), int(durations(events, copies).sum())
    moved = ""
    if time and (sizes != UNKNOWN).all():
        moved = f", {format_bytes(sizes.sum())} at {format_bytes(sizes.sum() * 1e9 / time)}/s"
    uploading = lost[np.isin(copies, scene.copies_going("HtoD"))].sum() / lost.sum()
    upload = scene.say(remedies.PIN_UPLOADS)
    scopes = of_kind(events, Kind.RANGE, Kind.OPERATOR, Kind.PYTHON)
    if scene.framework == "torch" and named(events, scopes, lambda name: "DataLoader" in name).any():
        upload += " For batches, DataLoader(pin_memory=True) does the pinning."
    shares = {upload: uploading, scene.say(remedies.PIN_DOWNLOADS): 1 - uploading}
    return scene.finding(
        "pageable-copy",
        f"{counted(len(copies), 'copy', 'copies')} went through pageable host memory{moved}. Such a copy is "
        "staged by the driver and holds up the host, even if it is called async.",
        " ".join(remedy for remedy, share in shares.items() if share >= _WORTH_A_REMEDY),
        cost_ns=int(lost.sum()),
        culprits=copies,
        weights=lost,
    )


def small_copies(scene: Scene) -> Finding | None:
    events, gaps = scene.events, scene.gaps
    copies = scene.copies_going("HtoD", "DtoH")
    sizes = events.detail_of("bytes", copies)
    tiny = (sizes != UNKNOWN) & (sizes <= _TINY_BYTES)
    # Reading one number and waiting for it is .item(), which frequent-sync reports.
    reads_scalar = (
        (sizes <= _SCALAR_BYTES) & np.isin(copies, scene.copies_going("DtoH")) & _awaited(scene, copies)
    )
    copies = copies[tiny & ~reads_scalar]
    if len(copies) < MANY:
        return None
    starved_for = np.zeros(len(events), np.int64)
    starved_for[gaps.next] = np.where(scene.starved_ns < STALL_NS, scene.starved_ns, 0)
    lost = _beside_no_kernel(scene, copies) + starved_for[copies]
    if not scene.matters(int(lost.sum())):
        return None
    sizes = events.detail_of("bytes", copies)
    return scene.finding(
        "small-copies",
        f"{len(copies):,} copies between host and GPU moved only {format_bytes(sizes.sum())}, typically "
        f"{format_bytes(float(np.median(sizes)))} each, and took {format_duration(lost.mean())} apiece.",
        scene.say(remedies.GATHER),
        cost_ns=int(lost.sum()),
        culprits=copies,
        weights=lost,
        zoom=scene.stretch(copies, MANY // 2),
    )


def _beside_no_kernel(scene: Scene, copies: Indices) -> Times:
    """The part of each copy that no kernel hid."""
    events = scene.events
    return durations(events, copies) - scene.computing.within(events.start[copies], events.end[copies])


def _awaited(scene: Scene, copies: Indices) -> Mask:
    """Whether each copy's call, or the call right after it and its event record, is a wait."""
    waiting = np.zeros(len(scene.events) + 1, bool)  # the spare entry answers for an unknown launch
    waiting[scene.waits] = True
    calls = scene.calls[~named(scene.events, scene.calls, lambda name: "EventRecord" in name)]
    waiting[calls[:-1]] |= waiting[calls[1:]]
    return waiting[scene.events.launch[copies]]
