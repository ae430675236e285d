"""One process's events, with the facts that several rules need."""

import re
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from ...model.calls import waiting_calls
from ...model.causes.projection import autograd_lanes
from ...model.events import (
    CALL_KINDS,
    DIRECTIONS,
    GPU_KINDS,
    MEMORY_KINDS,
    UNKNOWN,
    Events,
    Frame,
    Indices,
    Kind,
    Mask,
)
from ...model.intervals import Spans, Times, union
from ...model.provenance import Gpu
from ...model.source.stacks import BACKWARD
from ...model.units import format_duration, format_share
from ..replay.plan import Change
from ..replay.simulator import Simulator
from ..tables.groups import covered, durations, in_order, named, of_kind, split_by_device
from ..tables.idle import STALL_NS, Gaps, gaps_in
from ..tables.inferred import BY_OPTIMIZER, INFERRED_FROM, with_inferred_steps
from .finding import Fault, Finding
from .frameworks import Framework, framework_of
from .places import calls_of, line_of, range_of
from .remedies import Remedy
from .repeats import Repeats, repeated_compilation
from .sequence import Sequence
from .startup import startup_spans
from .stops import Stops, repeated_waits

# Two runs of the same code differ by a few percent, so a smaller gain could not be shown.
NOTICEABLE = 0.05
# For rules that see a trade-off rather than a slip, and whose remedy takes real work.
SUBSTANTIAL = 0.10
# One hiccup of the operating system can take this long.
LEAST_COST_NS = 500_000
# Fewer repeats than this are not a loop: set-up code also frees, copies and waits a few times.
LOOP = 5
# Below this many launches or copies, their fixed cost of some 10 µs each stays under LEAST_COST_NS.
MANY = 50
# Shorter kernels are mostly launch and ramp-up, which no better kernel removes.
COSTLY_KERNEL_NS = 50_000
# A backward pass is some two thirds of training. From half of that on, its line crowds out the model's.
_MUCH_BACKWARD = 1 / 3
# With more than this in it, the fault is the backward pass's own.
_ONLY_BACKWARD = 0.85

# With expandable segments, torch creates and maps memory in place of cudaMalloc.
_ALLOCATION = re.compile(
    r"^(?!.*(Async|Node|Pool|Get))\w*(Malloc|HostAlloc|HostRegister|Mem(Alloc|Create|Map|SetAccess|AddressReserve))"
)
_RELEASE = re.compile(r"^(?!.*(Async|Node))\w*(Free|MemRelease|MemUnmap|HostUnregister)")
_SYNCHRONIZE = re.compile(r"(Device|Ctx|Thread|Stream|Event)Synchronize")


class Evidence:
    def __init__(self, events: Events, trace_ns: int, label: str = "") -> None:
        self.events = events
        self.trace_ns = trace_ns  # the headline's span, of all processes
        self.label = label  # what starts a message, where there are several processes
        self.gpus = {gpu.index: gpu for gpu in events.processes[0].gpus}
        self.work = in_order(events, of_kind(events, *GPU_KINDS))
        self.kernels = self.work[events.kind[self.work] == Kind.KERNEL]
        self.copies = self.work[events.kind[self.work] == Kind.MEMCPY]
        self.calls = in_order(events, of_kind(events, *CALL_KINDS))
        self.first_ns, self.last_ns = int(events.start[self.work[0]]), int(events.end[self.work].max())
        self.span_ns = self.last_ns - self.first_ns
        self.is_foreign = bool(events.provenance.collector) and not events.provenance.is_ours
        self._call_names = events.name[self.calls]
        self._distinct_calls = np.flatnonzero(np.bincount(self._call_names))

    def drop_caches(self) -> None:
        """The largest. A fault's change keeps the evidence alive through all replays, and needs little."""
        for name in ("gaps", "starved_ns", "computing", "sequence"):
            vars(self).pop(name, None)

    def calls_named(self, pattern: re.Pattern[str]) -> Indices:
        """In order of time."""
        matching = np.zeros(len(self.events.names), bool)
        matching[[name for name in self._distinct_calls if pattern.search(self.events.names[name])]] = True
        return np.compress(matching[self._call_names], self.calls) if matching.any() else self.calls[:0]

    def copies_going(self, *directions: str, memory: str = "") -> Indices:
        """With `memory`, only those that have this kind of memory on one side."""
        details = self.events.details
        wanted = np.isin(details["direction"], [DIRECTIONS.index(direction) for direction in directions])
        if memory:
            kind = MEMORY_KINDS.index(memory)
            wanted &= (details["source"] == kind) | (details["destination"] == kind)
        return np.compress(wanted[self.events.detail[self.copies]], self.copies)

    def devices(self) -> Iterator[tuple[Gpu, Indices]]:
        """Each GPU with its kernels."""
        for _, device, kernels in split_by_device(self.events, self.kernels):
            yield self.gpus.get(device, Gpu(device)), kernels

    def idle_within(self, which: Indices) -> Times:
        """How long the GPU stood still, within its span, during each of the host's events."""
        return Spans(self.gaps.start, self.gaps.end).within(self.events.start[which], self.events.end[which])

    def say(self, remedy: Remedy) -> str:
        return remedy.within(self.framework)

    @cached_property
    def gaps(self) -> Gaps:
        return _certain_gaps(self.events, self.work, self.calls)

    @cached_property
    def framework(self) -> Framework:
        return framework_of(self.events)

    @cached_property
    def has_threads(self) -> bool:
        lanes = self.events.lane[self.calls]
        return bool((lanes != lanes[:1]).any())

    @cached_property
    def step_starts(self) -> Times:
        """Of the steps that --warmup counts: the marked ones, or else the optimizer's."""
        events = with_inferred_steps(self.events)
        counted = np.array(
            [args.get(INFERRED_FROM, BY_OPTIMIZER) == BY_OPTIMIZER for args in events.arg_sets]
        )
        steps = of_kind(events, Kind.STEP)
        return np.sort(events.start[steps[counted[events.args[steps]]]])

    @property
    def capability(self) -> tuple[int, int]:
        """Of the newest GPU; zeros if unknown."""
        return max((gpu.compute_capability or (0, 0) for gpu in self.gpus.values()), default=(0, 0))

    @cached_property
    def sequence(self) -> Sequence:
        return Sequence(self.events, self.work)

    @cached_property
    def computing(self) -> Spans:
        return covered(self.events, self.kernels)

    @cached_property
    def waits(self) -> Indices:
        return in_order(self.events, np.flatnonzero(waiting_calls(self.events)))

    @cached_property
    def stops(self) -> Stops:
        return repeated_waits(self, LOOP)

    def waits_after(self, calls: Indices) -> Indices:
        """For each call, the wait with which its thread goes on, an event's record apart; else UNKNOWN."""
        before, waits = self._waits_after
        at = np.searchsorted(before[:-1], calls)
        return np.where(before[at] == calls, waits[at], UNKNOWN)

    @cached_property
    def _waits_after(self) -> tuple[Indices, Indices]:
        """The calls that have one, by their number, and the waits. A spare entry ends each."""
        events = self.events
        calls = self.calls[~named(events, self.calls, lambda name: "EventRecord" in name)]
        if self.has_threads:
            calls = calls[np.argsort(events.lane[calls], kind="stable")]
        follows = np.isin(calls[1:], self.calls_named(_SYNCHRONIZE), kind="table")
        follows &= events.lane[calls[1:]] == events.lane[calls[:-1]]
        at = np.flatnonzero(follows)
        at = at[np.argsort(calls[at], kind="stable")]
        return np.append(calls[at], UNKNOWN), np.append(calls[at + 1], UNKNOWN)

    @cached_property
    def allocator_calls(self) -> Indices:
        return in_order(self.events, np.append(self.calls_named(_ALLOCATION), self.calls_named(_RELEASE)))

    @cached_property
    def allocator_rounds(self) -> int:
        """How often memory was handed back to the driver and then asked for again."""
        releases = named(self.events, self.allocator_calls, _RELEASE.search)
        return int((releases[:-1] & ~releases[1:]).sum())

    @cached_property
    def startup(self) -> Spans:
        """Idle time that went to compiling, loading and setting up."""
        growth = self.allocator_calls if self.allocator_rounds < LOOP else self.calls[:0]
        usual = np.concatenate([self.waits, self.allocator_calls])
        busy = Spans(np.append(self.first_ns, self.gaps.end), np.append(self.gaps.start, self.last_ns))
        return startup_spans(self.events, self.calls, self.kernels, self.gaps, busy, growth, usual)

    @cached_property
    def repeats(self) -> Repeats:
        return repeated_compilation(
            self.events, self.calls, self.kernels, self.gaps, self.startup, lambda: self.step_starts
        )

    @cached_property
    def building(self) -> Spans:
        """The idle time that `first-call` and `recompiling` answer for."""
        start, end = self.gaps.start[self.repeats.gaps], self.gaps.end[self.repeats.gaps]
        return union(np.append(self.startup.start, start), np.append(self.startup.end, end))

    @cached_property
    def starved_ns(self) -> Times:
        """For each gap, the time that the GPU waited for the host, building apart."""
        return self.gaps.host_ns - self.building.within(self.gaps.start, self.gaps.ready)

    def matters(self, cost_ns: int, share: float = NOTICEABLE) -> bool:
        return cost_ns >= max(LEAST_COST_NS, share * self.span_ns)

    def of_the_trace(self, ns: int) -> str:
        ns = min(ns, self.span_ns)
        return f"{format_duration(ns)} ({format_share(ns, self.trace_ns)} of the trace)"

    def fault(
        self,
        rule: str,
        message: str,
        advice: str,
        *,
        cost_ns: int,
        change: Change | None,
        culprits: Indices,
        weights: Times,
        zoom: tuple[int, int] | None = None,
        mirrored: bool = False,
        assuming: str = "",
        least_gain: float = NOTICEABLE,
        always: bool = False,
    ) -> Fault:
        """A finding placed where most of the culprits' weight lies. It zooms to the heaviest by default.

        A `mirrored` fault is one that backward() repeats after the forward pass, where alone it can be fixed.
        `least_gain` is a share of the span.
        """
        if mirrored and self.has_threads:
            backward = self._is_backward(culprits)
            part, whole = int(weights[backward].sum()), int(weights.sum())
            if _MUCH_BACKWARD * whole < part <= _ONLY_BACKWARD * whole:
                culprits, weights = culprits[~backward], weights[~backward]
                message += (
                    f" The backward pass, which mirrors the forward, has {format_share(part, whole)} of it."
                )
        heaviest = int(culprits[np.argmax(weights)])
        start, end = zoom or (self.events.start[heaviest], self.events.end[heaviest])
        frame = line_of(self.events, culprits, weights) or Frame("", 0, "")
        place = frame.file, frame.line, frame.source, range_of(self.events, culprits, weights)
        message += assuming and f" The gain assumes that {assuming}."
        finding = Finding(rule, int(cost_ns), self.label + message, advice, int(start), int(end), *place)
        return Fault(finding, change, round(least_gain * self.span_ns), always, culprits)

    def stretch(self, which: Indices, count: int) -> tuple[int, int]:
        """The time of some consecutive events from the middle of a repeating pattern."""
        first = max((len(which) - count) // 2, 0)
        shown = which[first : first + count]
        return int(self.events.start[shown].min()), int(self.events.end[shown].max())

    def _is_backward(self, which: Indices) -> Mask:
        """Whether each call, or each GPU event's call, is autograd's and has no forward line."""
        events = self.events
        placed = np.array([stack[:1] == (BACKWARD,) for stack in events.stacks])[events.stack[which]]
        stays: Mask = autograd_lanes(events)[events.lane[calls_of(events, which)]] & ~placed
        return stays


def _certain_gaps(events: Events, work: Indices, calls: Indices) -> Gaps:
    """Without those at a window's two ends, where the GPU may have run work launched outside it."""
    gaps = gaps_in(events, work)
    if not len(gaps.start):
        return gaps
    first = np.full(len(events.lanes), UNKNOWN, np.intp)
    np.put(first, events.lane[work[::-1]], work[::-1])
    first = first[(first != UNKNOWN) & (events.launch[first] != UNKNOWN)]
    launched, started = events.end[events.launch[first]], events.start[first]
    held = started - launched >= STALL_NS
    certain = 2 * union(launched[held], started[held]).within(gaps.start, gaps.end) < gaps.end - gaps.start
    if events.provenance.ends_early and len(calls):
        certain &= gaps.start < events.end[calls].max()
    return gaps if certain.all() else Gaps(*(column[certain] for column in gaps))


def evidence_by_part(simulator: Simulator) -> Iterator[tuple[int, Evidence]]:
    """Of each process that has a real share of the GPU work, unlike a launcher that only touches it."""
    activities, parts = simulator.events.provenance.activities, simulator.parts
    if activities and "kernel" not in activities:
        return  # the GPU would seem idle while it computes
    times = [int(durations(part.events, of_kind(part.events, *GPU_KINDS)).sum()) for part in parts]
    least, several = max(times) // 100, len(parts) > 1
    for number, part in enumerate(parts):
        if times[number] >= least:
            owner = part.events.processes[0]
            label = f"Process {owner.pid}: " if owner.rank is None else f"Rank {owner.rank}: "
            yield number, Evidence(part.events, simulator.recorded_ns, label if several else "")
