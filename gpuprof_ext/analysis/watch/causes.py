"""Each slow stretch as a finding: what differed from a normal step, and in a job, on which rank."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...model.beyond.run import Growth, Run, Site, Stretch
from ...model.events import Events
from ...model.provenance import Process
from ...model.units import HERTZ, format_duration, format_share, listing
from ..findings import Finding, find
from .tables import analysed_part

RULE = "slow-stretch"
# The process that caused a stretch lost this share of it by itself, and several times what others did.
_OWN_SHARE, _BESIDE_OTHERS = 0.3, 2
_ADVICE = {
    "loading": "The loader fell behind. Give it more workers or a deeper prefetch, keep its workers "
    "between epochs, and look at the data that these steps read.",
    "saving": "Save less often, or copy the state to the host and write it from another thread.",
    "compiling": "Something was compiled again. Keep shapes and Python values the same from step to step, "
    "or mark those that vary as dynamic.",
    "collecting": "Python's garbage collector ran. Call gc.freeze() once the model and the data are set up.",
    "throttled": "The GPU lowered its clock. Look at its cooling and its power limit.",
    "gpu": "The GPU had more to do. See whether these steps had larger inputs, or another process used it.",
    "waiting": "The host waited longer for the GPU or for other ranks. See what else used the GPU, "
    "and whether these steps had larger inputs.",
    "host": "See what this line did in these steps, and move that out of the loop or onto another thread.",
    "unknown": "See what else ran on this machine then.",
}


class Slowdown(NamedTuple):
    """A stretch of one process, or of all the ranks that had it at the same steps."""

    run: Run  # the process that caused it if one did, and otherwise that which lost most
    stretch: Stretch
    processes: int
    culprit: Process | None  # in a job

    @property
    def on_gpu(self) -> bool:
        """Whether more work explains it. Then the host is only seen waiting."""
        stretch = self.stretch
        return 2 * sum(each.more_ns for each in stretch.gpu_lines) * stretch.steps >= stretch.lost_ns

    @property
    def site(self) -> Site:
        grown = self.stretch.gpu_lines if self.on_gpu else self.stretch.host
        return next((each.site for each in grown if each.site.line), Site())

    @property
    def evidence(self) -> tuple[int, int]:
        """On the timeline: a window that lay in the stretch, or else the stretch."""
        stretch = self.stretch
        inside = (
            each
            for each in self.run.windows
            if each.start_ns < stretch.end_ns and each.end_ns > stretch.start_ns
        )
        return self.run.span(next(inside, stretch))

    @property
    def cause(self) -> str:
        stretch = self.stretch
        if stretch.throttled or self.on_gpu:
            return "throttled" if stretch.throttled else "gpu"
        if 2 * stretch.collecting_ns > stretch.lost_ns:
            return "collecting"
        if not stretch.host:
            return "unknown"
        activity = stretch.host[0].site.activity
        return (
            activity if activity in _ADVICE else "host" if 2 * stretch.own_ns > stretch.lost_ns else "waiting"
        )


def slowdowns(runs: Sequence[tuple[Process, Run]]) -> list[Slowdown]:
    """Costliest first."""
    groups: list[list[tuple[Process, Run, Stretch]]] = []
    every = [(owner, run, each) for owner, run in runs for each in run.stretches]
    reached = -2
    for member in sorted(every, key=lambda member: member[2].first_step):
        stretch = member[2]
        # The others wait in their next collective, which may be in the next step.
        if stretch.first_step > reached or any(run is member[1] for _, run, _ in groups[-1]):
            groups.append([])
        groups[-1].append(member)
        reached = max(each.first_step + each.steps for _, _, each in groups[-1])
    found = []
    for group in groups:
        (owner, run, stretch), *others = sorted(group, key=lambda member: -member[2].own_ns)
        stands_out = not others or stretch.own_ns >= max(
            _OWN_SHARE * stretch.lost_ns, _BESIDE_OTHERS * others[0][2].own_ns
        )
        if not stands_out:
            _, run, stretch = max(group, key=lambda member: member[2].lost_ns)
        slowdown = Slowdown(run, stretch, len(group), None)
        # It may have waited for a rank in which noise hid the stretch.
        only_waited = not others and slowdown.cause == "waiting"
        is_culprit = stands_out and len(runs) > 1 and not only_waited
        found.append(slowdown._replace(culprit=owner if is_culprit else None))
    return sorted(found, key=lambda each: -each.stretch.lost_ns)


def slowdowns_of(events: Events) -> list[Slowdown]:
    return slowdowns([(events.processes[run.process], run) for run in events.runs])


def findings_of(events: Events) -> list[Finding]:
    """Those of a watched run are its slow stretches."""
    return list(map(finding_for, slowdowns_of(events))) if events.runs else find(analysed_part(events))


def finding_for(slowdown: Slowdown) -> Finding:
    stretch, site = slowdown.stretch, slowdown.site
    message = " ".join(filter(None, (what_happened(slowdown), *_differences(slowdown))))
    found = Finding(RULE, stretch.lost_ns, message, _ADVICE[slowdown.cause], *slowdown.run.span(stretch))
    return replace(found, file=site.file, line=site.line, source=site.source)


def steps_label(stretch: Stretch) -> str:
    last = stretch.first_step + stretch.steps - 1
    return f"{stretch.first_step:,}" + (f" to {last:,}" if stretch.steps > 1 else "")


def process_label(process: Process) -> str:
    return f"process {process.pid}" if process.rank is None else f"rank {process.rank}"


def what_happened(slowdown: Slowdown) -> str:
    stretch, others = slowdown.stretch, slowdown.processes - 1
    times = f"{format_duration(stretch.step_ns)}{' each' * (stretch.steps > 1)}"
    subject = f"Step{'s' * (stretch.steps > 1)} {steps_label(stretch)}"
    sentence = f"{subject} took {times}, against {format_duration(stretch.usual_ns)}."
    if slowdown.culprit:
        waiting = f", and {others:,} other{'s' * (others > 1)} waited for it" if others else ""
        return f"{sentence} It was {process_label(slowdown.culprit)} that slowed{waiting}."
    return sentence + (f" {others + 1:,} processes slowed, and none stands out." if others else "")


def _differences(slowdown: Slowdown) -> Iterator[str]:
    stretch = slowdown.stretch
    if stretch.throttled and stretch.clock_hz and stretch.usual_clock_hz:
        clocks = f"from {HERTZ.format(stretch.usual_clock_hz)} to {HERTZ.format(stretch.clock_hz)}"
        yield f"The GPU's clock fell {clocks}, held down by {listing(stretch.throttled)}."
    if 10 * stretch.collecting_ns > stretch.lost_ns:
        share = format_share(stretch.collecting_ns, stretch.lost_ns)
        yield f"Garbage collection took {format_duration(stretch.collecting_ns)}, {share} of the loss."
    if stretch.host and not slowdown.on_gpu:
        yield f"Samples of the host show {_more(stretch.host, stretch.steps)}."
    if stretch.gpu_lines:
        yield f"The GPU spent {_more(stretch.gpu_lines, stretch.steps)}."
    if stretch.kernels:
        yield f"By kernel, that is {_more(stretch.kernels, stretch.steps)}."
    if stretch.traced and not stretch.gpu_lines and not stretch.kernels:
        yield "The GPU's work was as usual."


def _more(grown: Sequence[Growth], steps: int) -> str:
    first, *rest = grown[:3]
    parts = [f"{format_duration(first.more_ns)} more{' a step' * (steps > 1)} {place_of(first)}"]
    return listing(parts + [f"{format_duration(each.more_ns)} {place_of(each)}" for each in rest])


def place_of(growth: Growth) -> str:
    site = growth.site
    line = f"on line {site.line} of {site.file.rpartition('/')[2]}" if site.line else ""
    within = growth.kernel or site.callee
    return ", ".join(filter(None, (line, within and f"in {within}"))) or "outside your lines"
