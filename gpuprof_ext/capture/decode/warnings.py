"""Sentences on everything that a recording dropped, or leaves in doubt."""

from collections.abc import Iterator
from typing import NamedTuple

from ...model.units import counted, format_bytes, format_duration
from ..cupti.libcupti import is_newer_than_checked, release_of
from .facts import Facts
from .gpu import Tally
from .host import Calls
from .raw import UNCOUNTED, CloseReason

# CUPTI maps the GPU's clock to the host's by interpolation, which can be off by this much.
_CLOCK_TOLERANCE_NS = 20_000


class Status(NamedTuple):
    """How the window ended. The collector writes this last, so a recording without it is not complete."""

    complete: bool
    opened: int
    closed: int
    reason: int = CloseReason.REQUEST
    dropped: int = 0
    gave_up: int = 0
    fault: int = 0
    never_opened: bool = False


def warnings_of(facts: Facts, status: Status, calls: Calls, tally: Tally, missing: int) -> Iterator[str]:
    yield from facts.warnings
    yield from _about_the_window(facts, status)
    if is_newer_than_checked(facts.cupti):
        yield (
            f"CUPTI {release_of(facts.cupti)} is newer than any that this version was checked against. "
            "Records with implausible times are left out, and counted as without a time."
        )
    if status.dropped and not facts.no_drop_seen:
        count = "Some records" if status.dropped == UNCOUNTED else counted(status.dropped, "record")
        if facts.dropped_by_cupti:
            yield f"CUPTI dropped {count}, although the buffer had room. Trace again."
        else:
            yield f"{count} did not fit in the buffer. Raise --max-buffer."
    if tally.without_time:
        yield f"Left out for lack of a time: {counted(tally.without_time, 'GPU event')}."
    if tally.without_launch:
        yield f"No launching call was seen, and so no line, for {counted(tally.without_launch, 'GPU event')}."
    if tally.earliest_ns > _CLOCK_TOLERANCE_NS:
        yield (
            f"GPU work seems to start up to {format_duration(tally.earliest_ns)} before its launch: "
            "the GPU's and the host's clocks disagree by at least that much."
        )
    conditional = facts.conditional_graphs or calls.named("ConditionalHandleCreate").any()
    if conditional and calls.named("GraphLaunch").any():
        yield (
            "A graph with conditional nodes was built during a trace, so CUPTI may leave out the work inside "
            "those nodes. Restart the kernel, and build the graph before the first trace."
        )
    if missing:
        yield (
            f"No kernel was recorded for {counted(missing, 'launch', 'launches')}: "
            "they went into a graph under capture, never ran, or another profiler took CUPTI's records."
        )


def _about_the_window(facts: Facts, status: Status) -> Iterator[str]:
    if facts.failure:
        yield f"Recording failed: {facts.failure}. Run `gpuprof doctor`, or restart the kernel."
    if facts.unanswered:
        held = "Its GPU work is here, but its source text, steps and memory may be missing."
        yield (
            f"The process is still alive, but did not answer when the trace ended ({facts.unanswered}). "
            + (
                held
                if status.complete
                else "This trace is incomplete: it holds what had been flushed by then."
            )
        )
    elif not status.complete:
        yield (
            "This trace is incomplete: its process was killed, or CUPTI stopped answering. "
            "It holds what had been flushed by then."
        )
    if status.reason == CloseReason.CAP:
        yield (
            f"Recording stopped {format_duration(status.closed - status.opened)} into the window, at the "
            f"buffer cap of {format_bytes(facts.max_buffer)}. Later work is not in the trace. "
            "Raise --max-buffer, or choose a window with --duration and --warmup."
        )
    elif status.never_opened and facts.warms_up:
        yield "The window never opened: no GPU work was launched after the warm-up. Shorten --warmup."
    if fault := status.fault or facts.fault:
        yield f"The GPU faulted (CUDA error {fault}). Work of up to a second before it can be missing."
    elif status.gave_up:
        yield (
            "The GPU was still working when the wait for it ended, so the trace lacks that work. "
            "Synchronise at the end of the code, or raise --timeout."
        )
