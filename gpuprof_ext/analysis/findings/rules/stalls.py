"""The rule about long pauses of the GPU, and what the host did in them."""

import re

import numpy as np

from ....model.calls import GRAPH_LAUNCH
from ....model.events import CALL_KINDS, UNKNOWN, Indices, Kind, Mask, own_line
from ....model.intervals import Spans, Times
from ....model.source.stacks import Stack
from ....model.units import counted, format_duration
from ...replay.folding import stalled_without_folding
from ...tables.groups import NEVER, covered, durations, launches_of, named, of_kind, sum_by
from ...tables.idle import STALL_NS, Gaps
from ...tables.starving import Idling, idling
from .. import remedies
from ..evidence import LOOP, SUBSTANTIAL, Evidence
from ..finding import Fault
from ..places import function_of, line_of
from ..startup import COMPILED, FIRST_USE
from .compiling import skip_the_start

# The host's scheduler or Python's garbage collector can take a few ms on their own.
_LEAST_STALLED_NS = 5_000_000
# After a wait, a slow host takes up to this long to its next step's first launch.
_RESTART_NS = 2 * STALL_NS
# A batch of 512 tokens. Seeds, scalars and shapes are smaller.
_LEAST_BATCH_BYTES = 4096

_LOADING_INPUT = re.compile(r"data.?load|dataset|collate|(load|get|next|fetch|make).?(batch|data)", re.I)
_TOKENIZING = re.compile(r"tokeniz", re.I)
_WRITING = re.compile(
    r"\b(json|pickle)\.dump|json/encoder|logging/|\btorch\.save|serialization\.py save|wandb"
)
_OPTIMIZING = re.compile(r"torch/optim/(?!lr_scheduler)")
_OTHER_CODE = "the host ran other code"
_HOLDS_STREAM = re.compile(r"LaunchHostFunc|StreamAddCallback|StreamWaitValue|StreamBatchMemOp")
_FUSED_OPTIMIZER = re.compile(r"Fused(Optimizer|Adam|Sgd)")


def idle_gap(evidence: Evidence) -> Fault | None:
    events, gaps = evidence.events, evidence.gaps
    long = np.flatnonzero(gaps.end - gaps.start >= STALL_NS)
    start, end = gaps.start[long], gaps.end[long]
    # Allocations and transfers have rules of their own, and only a profiler makes a graph's launch slow.
    launches = launches_of(events, evidence.copies_going("HtoD", "DtoH"))
    other_calls = np.concatenate([evidence.allocator_calls, launches, evidence.calls_named(GRAPH_LAUNCH)])
    otherwise = covered(events, other_calls)
    stalled = end - start - evidence.building.within(start, end) - otherwise.within(start, gaps.ready[long])
    long, stalled = long[stalled >= STALL_NS], stalled[stalled >= STALL_NS]
    own = ~_follow_a_longer_wait(evidence, long, stalled)
    long, stalled = long[own], stalled[own]
    cost, stalls = int(stalled.sum()), Spans(gaps.start[long], gaps.end[long])
    if cost < _LEAST_STALLED_NS:
        return None
    if not evidence.matters(stalled_without_folding(events, stalls, stalled, evidence.span_ns), SUBSTANTIAL):
        return None
    longest = long[np.argmax(stalled)]
    cause, advice = _cause(evidence, longest, long)
    culprits, weights, seen = gaps.next[long], stalled, ""
    code = _slow_code(evidence, long)
    if 2 * code.ns.sum() >= cost:
        culprits, weights = code
        seen, advice = _seen_in(evidence, code), _remedy_for(evidence, code, longest) or advice
    during = "Meanwhile" if len(long) == 1 else f"In the longest, of {format_duration(stalled.max())},"
    if not seen or not cause.startswith(_OTHER_CODE):
        seen = f"{during} {cause}. {seen}".strip()
    return evidence.fault(
        "idle-gap",
        f"The GPU stood still in {counted(len(long), 'stall')}, {evidence.of_the_trace(cost)}. {seen}",
        advice,
        cost_ns=cost,
        change=lambda plan: plan.skip(stalls, but=other_calls),
        culprits=culprits,
        weights=weights,
        zoom=(gaps.start[longest], gaps.end[longest]),
    )


def _follow_a_longer_wait(evidence: Evidence, stalls: Indices, stalled: Times) -> Mask:
    """Short stalls that the GPU's work would hide but for a wait in a loop. `frequent-sync` has those."""
    if not (short := stalled < _RESTART_NS).any():
        return short
    _, gap, blocked, _ = evidence.stops
    return short & (sum_by(gap, blocked, len(evidence.gaps.end))[stalls] > stalled)


def _slow_code(evidence: Evidence, stalls: Indices) -> Idling:
    """Where Python was seen during the stalls, but for those that other rules answer for."""
    events, gaps = evidence.events, evidence.gaps
    stalls = stalls[2 * evidence.starved_ns[stalls] >= gaps.host_ns[stalls]]
    which, ns = idling(events, Gaps(*(column[stalls] for column in gaps)))
    seen = np.isin(events.kind[which], (Kind.SAMPLE, Kind.PYTHON)) & (ns > 0)
    return Idling(which[seen], ns[seen])


def _seen_in(evidence: Evidence, code: Idling) -> str:
    events = evidence.events
    if not (line := line_of(events, *code)):
        function = function_of(events, *code)
        return function and f"The host was mostly in {function}."
    under = np.array([any(frame[:2] == line[:2] for frame in stack) for stack in events.stacks])
    which, ns = (column[under[events.stack[code.events]]] for column in code)
    function = function_of(events, which, ns)
    how = "Samples show" if events.kind[which[0]] == Kind.SAMPLE else "Python's calls show"
    where = f"line {line.line} of {line.file}" + (function and f", mostly in {function}")
    return f"{how} the host for {format_duration(ns.sum())} of that on {where}."


def _remedy_for(evidence: Evidence, code: Idling, longest: int) -> str:
    """Empty where the stacks tell no more than the timeline does."""
    events = evidence.events
    totals = sum_by(events.stack[code.events], code.ns)
    stacks = {stack: events.stacks[stack] for stack in np.flatnonzero(totals).tolist()}
    texts = {at: _innermost_text(stack) for at, stack in stacks.items()}

    def mostly(pattern: re.Pattern[str]) -> bool:
        return bool(2 * sum(totals[at] for at, text in texts.items() if pattern.search(text)) > totals.sum())

    in_loader = [at for at, stack in stacks.items() if any("utils/data/" in frame.file for frame in stack)]
    if 2 * totals[in_loader].sum() > totals.sum():
        return evidence.say(remedies.LOAD_AHEAD)
    if _may_be_setup(evidence, longest):
        return ""
    if mostly(_OPTIMIZING):
        return _for_the_optimizer(evidence)
    if mostly(_TOKENIZING):
        return "Tokenize ahead of time or in a loader's workers, in batches, and with a fast tokenizer."
    if mostly(_WRITING):
        return "Write logs and checkpoints less often, or hand them to another thread while the GPU runs."
    return evidence.say(remedies.LOAD_AHEAD) if mostly(_LOADING_INPUT) else ""


def _innermost_text(stack: Stack) -> str:
    """The user's innermost line, and all that it called."""
    first = max((at for at, frame in enumerate(stack) if frame.role == "user"), default=0)
    parts = (
        f"{frame.source if frame.role == 'user' else frame.file} {frame.function}" for frame in stack[first:]
    )
    return " ".join(parts)


def _cause(evidence: Evidence, gap: int, stalls: Indices) -> tuple[str, str]:
    """What held the GPU up, and the remedy."""
    events, gaps = evidence.events, evidence.gaps
    launch = events.launch[gaps.next[gap]]
    if launch == UNKNOWN or 2 * gaps.ready[gap] >= gaps.start[gap] + gaps.end[gap]:
        scope = _filling_scope(evidence, gap)
        activity = "ran other code" if scope is None else f"was in {events.names[events.name[scope]]}"
        return f"the host {activity}{_lines_around(evidence, gap)}", _remedy(evidence, gap, scope, stalls)
    since = events.start[launches_of(events, gaps.previous[gap : gap + 1])].max(initial=NEVER)
    holds = evidence.calls_named(_HOLDS_STREAM)
    holds = holds[(since <= events.start[holds]) & (events.start[holds] <= events.start[launch])]
    if len(holds):
        return (
            f"the next work was already queued, behind {events.names[events.name[holds[-1]]]}",
            "A stream stands still until its host function returns or its value arrives. Shorten that wait, "
            "or give it a stream of its own.",
        )
    tool = "rocm-smi" if events.names[events.name[launch]].startswith("hip") else "nvidia-smi"
    return (
        "the next work was already queued, behind something that the trace does not hold",
        f"Check with {tool} whether another process shares this GPU, and give the job one of its own.",
    )


def _remedy(evidence: Evidence, gap: int, scope: int | None, stalls: Indices) -> str:
    events, gaps = evidence.events, evidence.gaps
    name = "" if scope is None else events.names[events.name[scope]]
    if _LOADING_INPUT.search(name):
        return evidence.say(remedies.LOAD_AHEAD)
    if _may_be_setup(evidence, gap):
        start = skip_the_start(evidence, (gaps.start[gap] + gaps.end[gap]) // 2)
        return f"Kernels were loaded for their first use by that stall's end, so it may be set-up. {start}"
    if name.startswith(("Optimizer.step#", "Optimizer.zero_grad#")):
        return _for_the_optimizer(evidence)
    advice = "Do that host work ahead of time or less often, or in another thread while the GPU runs."
    # A scope that is over before the next launch is what took the time. One that goes on only surrounds it.
    launch = events.launch[gaps.next[gap]]
    if scope is not None and (launch == UNKNOWN or events.end[scope] <= events.start[launch]):
        return advice
    if not _ends_with_batch(evidence, gap, stalls):
        return advice
    if gaps.previous[gap] in evidence.copies_going("DtoH"):
        return (
            "That stall lies between a read of results and an upload: it is either the handling of those, "
            f"such as logging, or the making of the next input. A range around each tells which. {advice}"
        )
    ahead = evidence.say(remedies.LOAD_AHEAD)
    return f"That stall ends with an upload, so the host was probably making the data. {ahead}"


def _for_the_optimizer(evidence: Evidence) -> str:
    advice = "The optimizer goes through every parameter in Python. A CUDA graph of the whole step skips that"
    if named(evidence.events, evidence.kernels, _FUSED_OPTIMIZER.search).any():
        return f"{advice}."
    return f"{advice}, and fused=True shortens it."


def _next_kernel_start(evidence: Evidence, gap: int) -> int:
    starts = evidence.events.start[evidence.kernels]
    return int(starts[starts >= evidence.gaps.end[gap]].min(initial=evidence.last_ns))


def _may_be_setup(evidence: Evidence, gap: int) -> bool:
    loads = evidence.events.start[np.append(evidence.calls_named(FIRST_USE), evidence.calls_named(COMPILED))]
    return bool(((evidence.gaps.start[gap] <= loads) & (loads < _next_kernel_start(evidence, gap))).any())


def _ends_with_batch(evidence: Evidence, gap: int, stalls: Indices) -> bool:
    """Whether a sizeable upload follows, of a kind that usually comes after a stall."""
    events, gaps, uploads = evidence.events, evidence.gaps, evidence.copies_going("HtoD")
    starts, sizes = events.start[uploads], events.detail_of("bytes", uploads)
    following = np.flatnonzero((gaps.end[gap] <= starts) & (starts <= _next_kernel_start(evidence, gap)))
    if not len(following):
        return False
    largest = following[np.argmax(sizes[following])]
    alike = (sizes == sizes[largest]) & (events.stack[uploads] == events.stack[uploads[largest]])
    batches = len(np.unique(np.searchsorted(events.start[evidence.kernels], starts[alike])))
    return bool(sizes[largest] >= _LEAST_BATCH_BYTES and (batches < LOOP or 2 * len(stalls) >= batches))


def _filling_scope(evidence: Evidence, gap: int) -> int | None:
    """The narrowest host event that fills half of the gap."""
    events, gaps = evidence.events, evidence.gaps
    start, end, launch = gaps.start[gap], gaps.end[gap], events.launch[gaps.next[gap]]
    host = of_kind(events, Kind.RANGE, Kind.OPERATOR, Kind.PYTHON, *CALL_KINDS)
    if launch != UNKNOWN:
        host = host[events.lane[host] == events.lane[launch]]
    inside = np.minimum(events.end[host], end) - np.maximum(events.start[host], start)
    filling = host[2 * inside >= end - start]
    # A loader says more than what runs inside it.
    order = np.lexsort(
        (durations(events, filling), ~named(events, filling, lambda name: "DataLoader" in name))
    )
    return int(filling[order[0]]) if len(filling) else None


def _lines_around(evidence: Evidence, gap: int) -> str:
    events, gaps = evidence.events, evidence.gaps
    last, following = (
        own_line(events.stacks[events.stack[side[gap]]]) for side in (gaps.previous, gaps.next)
    )
    if not (last and following and last.file and following.file):
        return ""
    if last == following:
        return f", between two launches of line {last.line} of {last.file}"
    elsewhere = "" if last.file == following.file else f" of {last.file}"
    return (
        f", between the launches of line {last.line}{elsewhere} and line {following.line} of {following.file}"
    )
