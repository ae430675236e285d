"""What tracing added to the code that it recorded."""

import numpy as np

from ...model.builder import Builder
from ...model.events import Kind, distinct, overhead_lane
from ...model.provenance import FOLDING, NAMING_PAUSE, TracerCost
from .facts import Facts
from .host import Calls, Window
from .raw import Raw, Stream

# A callback that took longer lost its processor, as the untraced code would have.
_LONGEST_CALLBACK_NS = 20_000
# CUPTI works inside the launch, where nothing can time it. It is taken to grow with the launch.
_CUPTI_SHARE = 0.3
# The more code runs between two launches, the more of it tracing pushes out of the processor's caches.
_PAUSE_SHARE, _LONGEST_PAUSE_NS = 0.08, 50_000
# An operator's range was timed in a tight loop, and not stored. Among this many kinds of them it costs more.
_STORING_NS, _MODELS_KINDS, _COLD_OPERATOR = 450, 20, 2.0
# On an H100, a graph of 500 tiny kernels takes this much longer for each.
_KERNEL_NS = 160
# A thread's first launch took 0.2 to 1.1 ms in 30 traces on an H100. What takes longer loads a kernel.
_FIRST_LAUNCH_NS = 1_100_000
# On an H200, a graph of any size or shape is launched in 3 to 20 µs. CUPTI adds 0.8 to 2 µs for each node.
_NODE_NS = 3000


def tracer_cost(raw: Raw, facts: Facts, calls: Calls) -> TracerCost | None:
    if facts.collector != "native":
        return None
    timings = np.minimum(raw.records(Stream.TIMINGS)["spent"], _LONGEST_CALLBACK_NS)
    return TracerCost(
        call_ns=round(2 * timings.mean()) if len(timings) else 0,
        launch_ns=_launch_cost(calls),
        operator_ns=_operator_cost(facts.operator_ns, len(distinct(raw.records(Stream.RANGES)["name"]))),
        first_launch_ns=_FIRST_LAUNCH_NS,
        kernel_ns=_KERNEL_NS,
        node_ns=_NODE_NS,
    )


def add_pauses(builder: Builder, facts: Facts, window: Window) -> None:
    for name, spans in (NAMING_PAUSE, facts.naming_pauses), (FOLDING, facts.folding):
        start, end = np.array(spans, np.int64).reshape(-1, 2).T
        start, end = np.maximum(start, window.opened), np.minimum(end, window.closed)
        if (inside := start < end).any():
            builder.add(
                start=start[inside],
                end=end[inside],
                kind=Kind.OTHER,
                name=builder.names([name], np.zeros(1, np.intp)),
                lane=builder.lanes([overhead_lane()]),
            )


def _operator_cost(timed_ns: int, kinds: int) -> int:
    coldness = np.interp(kinds, [1, _MODELS_KINDS], [1, _COLD_OPERATOR])
    return round(max(timed_ns * coldness, timed_ns + _STORING_NS)) if timed_ns else 0


def _launch_cost(calls: Calls) -> int:
    """A copy pays it too, but its call may also wait, and so tells nothing by its length."""
    lengths = (calls.end - calls.start)[calls.named("Launch.*Kernel")]
    if not len(lengths):
        return 0
    paying = calls.named("Launch.*Kernel|Memcpy")
    pauses = np.clip(np.append(0, calls.start[paying][1:] - calls.end[paying][:-1]), 0, _LONGEST_PAUSE_NS)
    return int(_CUPTI_SHARE * np.median(lengths) + _PAUSE_SHARE * np.median(pauses))
