"""Replay: what `Trace.what_if` and `Job.what_if` give."""

import math
from collections.abc import Sequence
from functools import cached_property
from numbers import Real

from ..analysis.findings import Diagnosis, Finding
from ..analysis.replay.collectives import collectives_of
from ..analysis.replay.plan import Change, Plan
from ..analysis.replay.retime import marked, retimed
from ..analysis.replay.rows import faster
from ..analysis.replay.simulator import Outcome, Simulator, simulator_for
from ..model.errors import GpuprofError, OptionError
from ..model.events import Events
from ..model.units import listing, naming
from ..view.document.output import Report
from ..view.document.page import Page
from ..view.reports.trace.gains import replay_page
from .trace import Trace


class Replay(Report):
    """A simulation of a trace with something changed. It displays as a sentence.

    `before_ns` and `after_ns` run from the first GPU event to the last, both without the tracer's cost.
    """

    def __init__(self, outcome: Outcome, changed: str) -> None:
        self._outcome, self._changed = outcome, changed
        self.before_ns, self.after_ns = outcome.simulator.untraced.wall_ns, outcome.wall_ns

    @cached_property
    def trace(self) -> Trace:
        """The events as they would be. It is marked as simulated wherever it is shown or saved."""
        return Trace(marked(retimed(self._outcome), self._changed or _unchanged(self._outcome.simulator)))

    def _page(self) -> Page:
        return replay_page(self._outcome, self._changed, self.trace._events)


def replay_of_trace(events: Events, causes: Sequence[object], speedup: float | None) -> Replay:
    diagnosis = Diagnosis(events)
    simulator = _required(diagnosis.simulator)
    findings = {each.rule: each for each in causes if isinstance(each, Finding)}
    rows = [each for each in causes if not isinstance(each, Finding)]
    if speedup is not None and not (isinstance(speedup, Real) and float(speedup) > 0):
        raise OptionError(f"speedup must be a number above 0, such as 2, not {speedup!r}.")
    changes = diagnosis.changes_for(findings.values())
    labels: dict[str, None] = {}
    for number, row in enumerate(rows):
        label, own = faster(simulator, row, float(speedup or 1))
        changes += own * (row not in rows[:number])
        labels[label] = None
    if bool(rows) != (speedup is not None):
        raise OptionError(
            "Say how much faster the row would be, as in what_if(row, speedup=2)."
            if rows
            else "speedup is for a row of a table, as in what_if(trace.kernels()[0], speedup=2)."
        )
    words = [f"{listing(findings)} fixed"] if findings else []
    if speedup is not None:
        words.append(f"{listing(labels)} {_pace(speedup)}")
    outcome = simulator.run(changes) if changes else simulator.untraced
    return Replay(outcome, f"with {', and '.join(words)}" if words else "")


def replay_of_job(events: Events, stragglers: Sequence[int], hide_communication: bool) -> Replay:
    simulator = _required(simulator_for(events))
    ranks = [part.events.processes[0].rank for part in simulator.parts]
    if set(ranks) <= set(stragglers):
        raise OptionError("That leaves no rank with GPU work. Name only the ranks that are slow.")

    def hide(plan: Plan) -> None:
        plan.hide(collectives_of(plan.items.events))

    changes: list[tuple[int, Change]] = [(part, hide) for part in range(len(ranks)) if hide_communication]
    words = [f"without the wait for {naming(stragglers)}"] if stragglers else []
    words += ["with all communication hidden"] * hide_communication
    without = [part for part, rank in enumerate(ranks) if rank in stragglers]
    return Replay(simulator.run(changes, without), " and ".join(words))


def _required(simulator: Simulator | None) -> Simulator:
    if not simulator:
        raise GpuprofError("The trace holds no GPU work, so there is nothing to replay.")
    if (asked := simulator.events.provenance.activities) and "kernel" not in asked:
        raise GpuprofError("A replay needs the kernels: record again, with `kernel` among the activities.")
    return simulator


def _unchanged(simulator: Simulator) -> str:
    return "without the tracer's cost" if simulator.events.provenance.tracer_cost else "with nothing changed"


def _pace(speedup: float) -> str:
    if math.isinf(speedup):
        return "taking no time"
    return "twice as fast" if speedup == 2 else f"{speedup:g} times as fast"
