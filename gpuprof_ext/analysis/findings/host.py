"""Rules about a GPU that waits for its host."""

import re

import numpy as np

from ...model.events import CALL_KINDS, UNKNOWN, Indices, Kind, Mask, own_line
from ...model.intervals import Spans, Times
from ...model.units import counted, format_duration
from ..groups import covered, durations, launches_of, named, of_kind, sum_by
from ..idle import Gaps
from .finding import Finding
from .scene import LOOP, MANY, STALL_NS, SUBSTANTIAL, Scene
from .startup import FIRST_USE

# With a quarter of the trace gone to start-up, every other share in the report misleads.
_DOMINANT = 0.25
# Compiling or loading a library takes longer than this; a few first allocations do not.
_LEAST_STARTUP_NS = 10_000_000
# The host's scheduler or Python's garbage collector can take a few ms on their own.
_LEAST_STALLED_NS = 5_000_000
# What Python and torch need for one operation, and the driver for one call.
_DISPATCH_NS = 10_000
# Waits that are further apart than this, as one in each step, leave enough between them to capture.
_LAUNCHES_OF_A_GRAPH = 100

# torch's nonzero, on which indexing by a mask rests, reads a count and then goes on with these kernels.
_SELECTING = re.compile(r"DeviceCompactInit|DeviceSelectSweep")
_SKIP_THE_START = (
    "Skip the start with --warmup 3 (steps) or --warmup 2s, or run the cell once and trace it again."
)


def first_call(scene: Scene) -> Finding | None:
    startup, work = scene.startup, scene.work
    if startup.total < _LEAST_STARTUP_NS or not scene.matters(startup.total, _DOMINANT):
        return None
    lengths = startup.end - startup.start
    longest = np.argmax(lengths)
    return scene.finding(
        "first-call",
        f"Compiling, loading and setting up took {scene.of_the_trace(startup.total)}.",
        f"{_SKIP_THE_START} If this stays, something is compiled anew each time.",
        cost_ns=startup.total,
        culprits=work[np.searchsorted(scene.events.start[work], startup.end)],
        weights=lengths,
        zoom=(startup.start[longest], startup.end[longest]),
    )


def launch_bound(scene: Scene) -> Finding | None:
    events, gaps = scene.events, scene.gaps
    # Gaps around waits, allocations and transfers have rules of their own.
    otherwise = np.concatenate([scene.waits, scene.allocator_calls])
    chosen = (scene.starved_ns > 0) & (gaps.end - gaps.start < STALL_NS)
    chosen &= ~_touched(gaps, covered(events, otherwise))
    chosen &= ~np.isin(gaps.next, scene.copies_going("HtoD", "DtoH"), kind="table")
    late, waited = gaps.next[chosen], scene.starved_ns[chosen]
    cost = int(waited.sum())
    if len(late) < MANY or not scene.matters(cost, SUBSTANTIAL):
        return None
    wait, work = float(np.median(waited)), float(np.median(durations(events, late)))
    if work > wait:  # the kernels are not short
        return None
    stops = _repeated_waits(scene)[2]
    obstacle = ""
    if stops >= max(LOOP, len(late) / _LAUNCHES_OF_A_GRAPH):
        obstacle = f" A graph ends at each wait for the GPU, and there were {stops:,}: remove those first."
    return scene.finding(
        "launch-bound",
        f"The GPU waited for {len(late):,} launches, {scene.of_the_trace(cost)}: it typically waited "
        f"{format_duration(wait)} and then worked {format_duration(work)}.",
        "Launch fewer, larger kernels: batch the small operations, or capture them in a CUDA graph, as "
        f'torch.compile(mode="reduce-overhead") does.{obstacle}',
        cost_ns=cost,
        culprits=late,
        weights=waited,
        zoom=scene.stretch(late, MANY),
        mirrored=True,
    )


def idle_gap(scene: Scene) -> Finding | None:
    events, gaps = scene.events, scene.gaps
    long = np.flatnonzero(gaps.end - gaps.start >= STALL_NS)
    start, end = gaps.start[long], gaps.end[long]
    # Allocations and transfers have rules of their own.
    launches = launches_of(events, scene.copies_going("HtoD", "DtoH"))
    otherwise = covered(events, np.concatenate([scene.allocator_calls, launches]))
    stalled = end - start - scene.startup.within(start, end) - otherwise.within(start, gaps.ready[long])
    long, stalled = long[stalled >= STALL_NS], stalled[stalled >= STALL_NS]
    cost = int(stalled.sum())
    if cost < _LEAST_STALLED_NS or not scene.matters(cost, SUBSTANTIAL):
        return None
    longest = long[np.argmax(stalled)]
    cause, advice = _cause_of_stall(scene, longest)
    during = "Meanwhile" if len(long) == 1 else f"In the longest, of {format_duration(stalled.max())},"
    return scene.finding(
        "idle-gap",
        f"The GPU stood still in {counted(len(long), 'stall')}, {scene.of_the_trace(cost)}. "
        f"{during} {cause}.",
        advice,
        cost_ns=cost,
        culprits=gaps.next[long],
        weights=stalled,
        zoom=(gaps.start[longest], gaps.end[longest]),
    )


def frequent_sync(scene: Scene) -> Finding | None:
    """Without the waits, host and GPU would work side by side. So they cost the smaller of the time that
    the host spent in them, and the time that the GPU then starved."""
    events = scene.events
    waits, blocked, rounds = _repeated_waits(scene)
    if rounds < LOOP:
        return None
    after = scene.gaps.end > events.end[waits[0]]
    starved = int(scene.starved_ns[after].sum())
    cost = min(int(blocked.sum()), starved)
    if not scene.matters(cost):
        return None
    return scene.finding(
        "frequent-sync",
        f"The host stopped for the GPU {rounds:,} times, for about {format_duration(blocked.sum())} in all. "
        f"Each stop emptied the queue, and the GPU went without work for {format_duration(starved)} in all.",
        _remedy_for_waits(scene, waits, blocked),
        cost_ns=cost,
        culprits=waits,
        weights=blocked,
        zoom=scene.stretch(waits, LOOP),
        mirrored=True,
    )


def allocator_churn(scene: Scene) -> Finding | None:
    calls = scene.allocator_calls
    idle = scene.idle_within(calls) - scene.startup.within(scene.events.start[calls], scene.events.end[calls])
    cost = int(idle.sum())
    if scene.allocator_rounds < LOOP or not scene.matters(cost):
        return None
    return scene.finding(
        "allocator-churn",
        f"Memory went back to the driver and was asked for again {scene.allocator_rounds:,} times. The GPU "
        f"stood still in {len(calls):,} calls to allocate and free it, {scene.of_the_trace(cost)}.",
        "Keep the memory: take torch.cuda.empty_cache() out of the loop, or allocate buffers once. If memory "
        "is nearly full, torch frees its cache by itself: use a smaller batch.",
        cost_ns=cost,
        culprits=calls,
        weights=idle,
        zoom=scene.stretch(calls, 2 * LOOP),
    )


def _touched(gaps: Gaps, spans: Spans) -> Mask:
    """Whether each gap overlaps any of the spans."""
    count = len(gaps.start) + 1
    first = np.searchsorted(gaps.end, spans.start, side="right")
    beyond = np.searchsorted(gaps.start, spans.end)
    return np.cumsum(np.bincount(first, minlength=count) - np.bincount(beyond, minlength=count))[:-1] > 0


def _repeated_waits(scene: Scene) -> tuple[Indices, Times, int]:
    """The waits in loops that emptied the queue, the time lost in each, and how often the queue ran empty."""
    events, gaps = scene.events, scene.gaps
    if not len(gaps.start):
        return scene.waits[:0], gaps.start, 0
    waits = scene.waits
    gap = np.minimum(np.searchsorted(gaps.end, events.end[waits]), len(gaps.end) - 1)
    emptied = (gaps.start[gap] <= events.end[waits]) & (events.end[waits] <= gaps.end[gap])
    waits, gap = waits[emptied], gap[emptied]
    # One .item() is a copy and a synchronisation, which return in the same gap.
    first = np.diff(gap, prepend=UNKNOWN) != 0
    stacks = events.stack[waits]
    in_loop = sum_by(stacks, first, len(events.stacks))[stacks] >= LOOP
    waits, gap, first = waits[in_loop], gap[in_loop], first[in_loop]
    # A read costs the host its copy's call too, and the way there through Python.
    copied = gaps.previous[gap]
    reading = (
        first & np.isin(copied, scene.copies_going("DtoH"), kind="table") & (events.launch[copied] != UNKNOWN)
    )
    asked = np.where(reading, events.start[events.launch[copied]], events.start[waits])
    lost = (
        durations(events, waits)
        + np.clip(events.start[waits] - asked, 0, _DISPATCH_NS)
        + reading * _DISPATCH_NS
    )
    # An upload's own time belongs to the rules on copies; only its wait for earlier kernels counts here.
    uploading = np.isin(copied, scene.copies_going("HtoD"), kind="table")
    behind_kernels = scene.computing.within(events.start[waits], events.end[waits])
    return waits, np.where(uploading, behind_kernels, lost), int(first.sum())


def _remedy_for_waits(scene: Scene, waits: Indices, blocked: Times) -> str:
    events, gaps = scene.events, scene.gaps
    following = gaps.next[np.searchsorted(gaps.end, events.end[waits])]
    if 2 * blocked[named(events, following, _SELECTING.search)].sum() > blocked.sum():
        return (
            "x[mask], nonzero() and masked_select() wait to learn the size of their result. Keep shapes "
            "fixed, with torch.where or a product with the mask, or find the indices once and reuse them."
        )
    return (
        "Keep values on the GPU inside the loop and read them once after it: .item(), .cpu(), print(), "
        "`if tensor` and a tensor as a slice's bound all wait, and so does .cuda() without non_blocking=True."
    )


def _cause_of_stall(scene: Scene, gap: int) -> tuple[str, str]:
    """What held the GPU up, and the remedy."""
    gaps = scene.gaps
    launched = scene.events.launch[gaps.next[gap]] != UNKNOWN
    if launched and 2 * gaps.ready[gap] < gaps.start[gap] + gaps.end[gap]:
        return (
            "the next work was already queued, behind something that the trace does not hold",
            "Check with nvidia-smi whether another process shares this GPU, and give the job one of its own.",
        )
    activity = _host_activity(scene, gap)
    return f"the host {activity}", _remedy_for_stall(scene, gap, activity)


def _remedy_for_stall(scene: Scene, gap: int, activity: str) -> str:
    events, gaps = scene.events, scene.gaps
    workers = "DataLoader(..., num_workers=4), or more workers if it has some"
    if "dataloader" in activity.lower():
        return f"Let the loader work ahead: {workers}."
    loads = events.start[scene.calls_named(FIRST_USE)]
    if ((gaps.start[gap] <= loads) & (loads < gaps.end[gap])).any():
        return (
            f"Kernels were loaded for their first use in that stall, so it may be set-up. {_SKIP_THE_START}"
        )
    if "Optimizer.step#" in activity:
        return "Give the optimizer fused=True, which leaves the host less to do for each parameter."
    if gaps.next[gap] in scene.copies_going("HtoD"):
        return (
            "That stall ends with an upload, so the host was probably making the data. Make constants once, "
            f"and batches ahead of time: {workers}."
        )
    return "Do that host work ahead of time, or in a thread or DataLoader workers while the GPU runs."


def _host_activity(scene: Scene, gap: int) -> str:
    """The narrowest host event that fills half of the gap, and the lines on its two sides."""
    events, gaps = scene.events, scene.gaps
    start, end, launch = gaps.start[gap], gaps.end[gap], events.launch[gaps.next[gap]]
    host = of_kind(events, Kind.RANGE, Kind.OPERATOR, Kind.PYTHON, *CALL_KINDS)
    if launch != UNKNOWN:
        host = host[events.lane[host] == events.lane[launch]]
    inside = np.minimum(events.end[host], end) - np.maximum(events.start[host], start)
    filling = host[2 * inside >= end - start]
    names = [events.names[name] for name in events.name[filling[np.argsort(durations(events, filling))]]]
    names.sort(key=lambda name: "DataLoader" not in name)  # which says more than what runs inside it
    activity = f"was in {names[0]}" if names else "ran other code"
    last, following = (
        own_line(events.stacks[events.stack[side[gap]]]) for side in (gaps.previous, gaps.next)
    )
    if not (last and following):
        return activity
    if last == following:
        return f"{activity}, between two launches of line {last.line}"
    elsewhere = "" if last.file == following.file else f" of {last.file}"
    return f"{activity}, between the launches of line {last.line}{elsewhere} and line {following.line}"
