"""From a raw recording to Events."""

import os
from dataclasses import replace
from functools import partial

import numpy as np

from ...model.builder import Builder
from ...model.causes.links import with_operator_links
from ...model.causes.projection import with_gpu_ranges
from ...model.combine import intern
from ...model.events import CALL_KINDS, Events, Kind
from ...model.provenance import Losses, Provenance
from ...model.source.stacks import Stack
from ..cupti.libcupti import release_of
from .cost import add_pauses, tracer_cost
from .facts import Facts
from .frames import Frames
from .gpu import Tally, add_gpu_work
from .graphs import Captured, note_captures, with_captures
from .host import Calls, Window, add_calls, add_ranges, add_steps, read_calls, read_ranges
from .links import with_event_links, with_forward_links
from .passes import Passes, Sites
from .raw import UNCOUNTED, CloseReason, RangeRole, Raw, Stream, read_file
from .slices import add_python_slices, add_samples
from .warnings import Status, warnings_of

_NO_OPERATORS = (
    "No operator was recorded, though torch's kernels ran: another thread launched them, or torch made its "
    "first NVTX call before gpuprof_ext was imported. Restart, and import it before the model runs."
)


def read_recording(path: str | os.PathLike[str], unanswered: str = "") -> Events:
    """Decode the file of a native collector, even one whose process was killed or does not answer."""
    raw = read_file(path)
    raw.add_note(Facts(unanswered=unanswered).note())
    return decode(raw)


def decode(raw: Raw, captured: Captured | None = None) -> Events:
    """`captured` has the graphs that earlier recordings saw, and gains this one's."""
    facts, strings = Facts.of(raw.texts(Stream.NOTES)), raw.texts(Stream.STRINGS)
    status = _status(raw)
    window = Window(
        max(status.opened, facts.not_before), min(status.closed, facts.not_after or status.closed)
    )
    system_names = {
        thread: strings[name] for thread, name in raw.records(Stream.THREADS).tolist() if name < len(strings)
    }
    autograd = {thread: name for thread, name in system_names.items() if name.startswith("pt_autograd")}
    python_names = {int(id): name for id, name in facts.thread_names.items() if id.isdecimal()}
    builder = Builder(system_names | python_names | autograd)

    calls = read_calls(raw, strings, window)
    ranges = read_ranges(raw, window, calls)
    frames, contexts = Frames(raw, strings, facts), raw.records(Stream.CONTEXTS)
    passes = Passes(frames, contexts, ranges, list(autograd), facts.autograd_understood)
    note_captures(captured := {} if captured is None else captured, raw.records(Stream.GRAPH_NODES), passes)
    context = passes.context_of(sites := Sites(calls.start, calls.thread, calls.node))
    charged, which = passes.stacks_of(sites, context)
    stacks: dict[Stack, int] = {(): 0}
    stack = intern(stacks, charged)[which]
    tally = add_gpu_work(builder, raw, calls, stack, window, partial(with_captures, captured, stacks))
    ranges = ranges.where(ranges.records["role"] != RangeRole.BACKWARD)
    call_index, range_index = add_calls(builder, calls, stack), add_ranges(builder, ranges, strings)
    add_steps(builder, facts, window)
    add_pauses(builder, facts, window)
    add_python_slices(builder, stacks, frames, calls, contexts, facts)
    add_samples(builder, stacks, frames, calls, raw.records(Stream.SAMPLES))

    # After the cap or a cut, nobody counted what came.
    uncounted = not status.complete or status.reason == CloseReason.CAP or status.dropped == UNCOUNTED
    missing = _launches_without_kernel(facts, calls, tally) if status.complete and not status.dropped else 0
    events = builder.finish(
        stacks=tuple(map(_without_source, stacks) if facts.without_source else stacks),
        processes=(facts.process(),),
        provenance=replace(_provenance(facts, status), tracer_cost=tracer_cost(raw, facts, calls)),
        losses=Losses(*tally[:3], None if uncounted else status.dropped, missing),
        warnings=tuple(warnings_of(facts, status, calls, tally, missing)),
    )
    events = with_operator_links(with_event_links(events, calls, call_index), range_index, ranges.sequence)
    forward_start = np.append(contexts["start"].astype(np.int64), 0)[passes.forward[context]]
    events = with_gpu_ranges(with_forward_links(events, calls, call_index, forward_start))
    if facts.operators and facts.operator_ns and _lacks_operators(events):
        events = events.warn(_NO_OPERATORS)
    # Calls are always collected, since they define the window.
    if not {"driver", "runtime"} & set(facts.activities or ["driver"]):
        events = events.take(~events.is_kind(*CALL_KINDS))
    origin = int(events.start.min()) if len(events) else window.closed
    return replace(
        events,
        start=events.start - origin,
        end=events.end - origin,
        origin_ns=origin + facts.epoch_offset,
    )


def _lacks_operators(events: Events) -> bool:
    eager = events.name[(events.kind == Kind.KERNEL) & (events.detail_of("graph") <= 0)]
    is_torchs = any("at::native" in events.names[name] for name in np.flatnonzero(np.bincount(eager)))
    return is_torchs and not events.is_kind(Kind.OPERATOR).any()


def _without_source(stack: Stack) -> Stack:
    """A graph may have been captured in a trace that kept it."""
    return tuple(frame._replace(source="") if frame.source else frame for frame in stack)


def _status(raw: Raw) -> Status:
    if len(records := raw.records(Stream.STATUS)):
        status = Status(True, *records[0].tolist())
        return status if status.opened else status._replace(opened=status.closed, never_opened=True)
    times = np.concatenate([raw.records(Stream.CALLS)["start"], raw.records(Stream.RETURNS)["end"]])
    return Status(False, int(times.min()), int(times.max()) + 1) if len(times) else Status(False, 0, 0)


def _launches_without_kernel(facts: Facts, calls: Calls, tally: Tally) -> int:
    # A launch into a graph that is being captured runs nothing.
    if "kernel" not in (facts.activities or ["kernel"]) or calls.named("Capture").any():
        return 0
    return int((calls.named("Launch.*Kernel") & calls.succeeded & ~tally.answered).sum())


def _provenance(facts: Facts, status: Status) -> Provenance:
    return Provenance(
        collector=facts.collector,
        cupti_version=release_of(facts.cupti) if facts.cupti else "",
        runtime_version=facts.runtime,
        driver_version=facts.driver,
        activities=tuple(facts.activities),
        begins_late=facts.warms_up,
        ends_early=not status.complete or status.reason != CloseReason.REQUEST or bool(facts.not_after),
        cut_short=not status.complete
        or status.reason in (CloseReason.CAP, CloseReason.FAILURE)
        or bool(status.gave_up or status.fault or facts.fault),
        waited_in_vain=facts.no_step_came or (status.never_opened and facts.warms_up),
    )
