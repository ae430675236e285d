"""One process's events, with the facts that several rules need."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from ...model.calls import waiting_calls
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
    user_frames,
)
from ...model.intervals import Spans, Times
from ...model.provenance import Gpu
from ...model.units import format_duration, format_share
from ..groups import covered, durations, in_order, named, of_kind, split_by, split_by_device, sum_by
from ..idle import Gaps, gaps_in
from .finding import Finding
from .startup import startup_spans

# Two runs of the same code differ by a few percent, so a smaller gain could not be shown.
_NOTICEABLE = 0.05
# For rules that see a trade-off rather than a slip, and whose remedy takes real work.
SUBSTANTIAL = 0.10
# One hiccup of the operating system can take this long.
_LEAST_COST_NS = 500_000
# Fewer repeats than this are not a loop: set-up code also frees, copies and waits a few times.
LOOP = 5
# Below this many launches or copies, their fixed cost of some 10 µs each stays under _LEAST_COST_NS.
MANY = 50
# Python and torch need some 10 µs between two launches. A hundred times that is other work.
STALL_NS = 1_000_000
# Shorter kernels are mostly launch and ramp-up, which no better kernel removes.
COSTLY_KERNEL_NS = 50_000
# A backward pass is some two thirds of training. From half of that on, its line crowds out the model's.
_MUCH_BACKWARD = 1 / 3
# With more than this in it, the fault is the backward pass's own.
_ONLY_BACKWARD = 0.85

_ALLOCATION = re.compile(r"^(?!.*(Async|Node|Pool|Get))\w*(Malloc|MemAlloc|HostAlloc|MemCreate|HostRegister)")
_RELEASE = re.compile(r"^(?!.*(Async|Node))\w*(Free|MemRelease|HostUnregister)")


class Scene:
    def __init__(self, events: Events, process: int, label: str = "") -> None:
        self.events = events
        self.label = label  # what starts a message, where there are several processes
        self.gpus = {gpu.index: gpu for gpu in events.processes[process].gpus}
        self.work = in_order(events, of_kind(events, *GPU_KINDS))
        self.kernels = self.work[events.kind[self.work] == Kind.KERNEL]
        self.copies = self.work[events.kind[self.work] == Kind.MEMCPY]
        self.calls = in_order(events, of_kind(events, *CALL_KINDS))
        self.gaps: Gaps = gaps_in(events, self.work)
        self.busy = Spans(
            np.append(events.start[self.work[0]], self.gaps.end),
            np.append(self.gaps.start, events.end[self.work].max()),
        )
        self._call_names = events.name[self.calls]
        self._distinct_calls = np.flatnonzero(np.bincount(self._call_names))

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
        """How long the GPU stood still during each of the host's events."""
        events = self.events
        return durations(events, which) - self.busy.within(events.start[which], events.end[which])

    @cached_property
    def computing(self) -> Spans:
        return covered(self.events, self.kernels)

    @cached_property
    def waits(self) -> Indices:
        return self.calls[waiting_calls(self.events)[self.calls]]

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
        """Idle time that a second run would not have."""
        growth = self.allocator_calls if self.allocator_rounds < LOOP else self.calls[:0]
        usual = np.concatenate([self.waits, self.allocator_calls])
        return startup_spans(self.events, self.calls, self.kernels, self.gaps, self.busy, growth, usual)

    @cached_property
    def starved_ns(self) -> Times:
        """For each gap, the time that the GPU waited for the host, start-up apart."""
        return self.gaps.host_ns - self.startup.within(self.gaps.start, self.gaps.ready)

    @cached_property
    def whole_ns(self) -> int:
        """What a cost is a share of: the GPU's span, and any start-up before it."""
        return int(self.busy.end[-1] - self.startup.start.min(initial=self.busy.start[0]))

    def matters(self, cost_ns: int, share: float = _NOTICEABLE) -> bool:
        return cost_ns >= max(_LEAST_COST_NS, share * self.whole_ns)

    def of_the_trace(self, ns: int) -> str:
        share = f" ({format_share(ns, self.whole_ns)} of the trace)" if ns <= self.whole_ns else ""
        return format_duration(ns) + share

    def finding(
        self,
        rule: str,
        message: str,
        advice: str,
        *,
        cost_ns: int,
        culprits: Indices,
        weights: Times,
        zoom: tuple[int, int] | None = None,
        mirrored: bool = False,
    ) -> Finding:
        """A finding placed where most of the culprits' weight lies. It zooms to the heaviest by default.

        A `mirrored` fault is one that backward() repeats after the forward pass, where alone it can be fixed.
        """
        if mirrored:
            backward = self._is_backward(culprits)
            part, whole = int(weights[backward].sum()), int(weights.sum())
            if _MUCH_BACKWARD * whole < part <= _ONLY_BACKWARD * whole:
                culprits, weights = culprits[~backward], weights[~backward]
                message += (
                    f" The backward pass, which mirrors the forward, has {format_share(part, whole)} of it."
                )
        heaviest = int(culprits[np.argmax(weights)])
        start, end = zoom or (self.events.start[heaviest], self.events.end[heaviest])
        frame = self._line_of(culprits, weights) or Frame("", 0, "")
        call = heaviest if self.events.launch[heaviest] == UNKNOWN else int(self.events.launch[heaviest])
        place = frame.file, frame.line, frame.source, self._range_around(call)
        return Finding(rule, int(cost_ns), message, advice, int(start), int(end), *place)

    def stretch(self, which: Indices, count: int) -> tuple[int, int]:
        """The time of some consecutive events from the middle of a repeating pattern."""
        first = max((len(which) - count) // 2, 0)
        shown = which[first : first + count]
        return int(self.events.start[shown].min()), int(self.events.end[shown].max())

    def _is_backward(self, which: Indices) -> Mask:
        """Whether each call, or each GPU event's call, was made by one of autograd's threads."""
        events = self.events
        launches = events.launch[which]
        of_autograd = np.array(["pt_autograd" in lane.name for lane in events.lanes])
        return np.take(of_autograd, events.lane[np.where(launches == UNKNOWN, which, launches)])

    def _line_of(self, culprits: Indices, weights: Times) -> Frame | None:
        """The innermost line under which half of the weight lies; failing that, the heaviest."""
        totals = sum_by(self.events.stack[culprits], weights + 1)
        inclusive: Counter[tuple[Frame, ...]] = Counter()
        for stack in np.flatnonzero(totals):
            frames = tuple(user_frames(self.events.stacks[stack]))
            inclusive.update({frames[: depth + 1]: int(totals[stack]) for depth in range(len(frames))})
        half = totals.sum() / 2
        paths = [path for path, weight in inclusive.items() if weight >= half]
        best = max(paths, key=len) if paths else max(inclusive, key=inclusive.__getitem__, default=None)
        return best[-1] if best else None

    def _range_around(self, call: int) -> str:
        events, ranges = self.events, of_kind(self.events, Kind.RANGE)
        time, lane = events.start[call], events.lane[call]
        around = ranges[
            (events.lane[ranges] == lane) & (events.start[ranges] <= time) & (time < events.end[ranges])
        ]
        return events.names[events.name[around[np.argmin(durations(events, around))]]] if len(around) else ""


def scenes(events: Events) -> Iterator[Scene]:
    """One for each process that has a real share of the GPU work, unlike a launcher that only touches it."""
    if events.provenance.activities and "kernel" not in events.provenance.activities:
        return  # the GPU would seem idle while it computes
    work = of_kind(events, *GPU_KINDS)
    if len(events.processes) == 1:
        if len(work):
            yield Scene(events, 0)
        return
    times = sum_by(events.process_of(work), durations(events, work), len(events.processes))
    for process, own in split_by(events.process_of(), np.arange(len(events))):
        if times[process] > times.max() / 100:
            owner = events.processes[process]
            label = f"Process {owner.pid}: " if owner.rank is None else f"Rank {owner.rank}: "
            yield Scene(events.take(own), process, label if np.count_nonzero(times) > 1 else "")
