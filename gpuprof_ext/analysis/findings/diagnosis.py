"""The faults of a trace, and what their remedies gain in its replay."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import cached_property

from ...model.errors import OptionError
from ...model.events import Events, Indices
from ...model.units import format_duration, listing
from ..replay.path import Path
from ..replay.plan import Change
from ..replay.simulator import Outcome, simulator_for
from .evidence import evidence_by_part
from .finding import Fault, Finding
from .rules import RULES


class Diagnosis:
    def __init__(self, events: Events) -> None:
        self.events, self.simulator = events, simulator_for(events)
        self._spans: dict[frozenset[str], tuple[int, list[int]]] = {}

    @cached_property
    def _faults(self) -> dict[str, dict[int, Fault]]:
        """By rule, and then by the simulator's part."""
        faults: dict[str, dict[int, Fault]] = defaultdict(dict)
        for part, evidence in evidence_by_part(self.simulator) if self.simulator else ():
            for fault in filter(None, (rule(evidence) for rule in RULES)):
                faults[fault.finding.rule][part] = fault
            evidence.drop_caches()
        return dict(faults)

    @cached_property
    def findings(self) -> list[Finding]:
        """Those whose remedy gains enough, alone or after others."""
        rules = set(self._faults)
        kept = {rule for rule in rules if any(fault.always for fault in self._faults[rule].values())}
        kept |= {rule for rule in rules if self._pays(rule, set()) or self._awaited(rule, rules - {rule})}
        found = (self._finding(rule, kept - {rule}) for rule in self._faults if rule in kept)
        return sorted(found, key=lambda finding: -finding.cost_ns)

    @cached_property
    def path(self) -> Path | None:
        """The critical path, as the code would run untraced."""
        return Path(self.simulator.untraced) if self.simulator else None

    def changes_for(self, findings: Collection[Finding]) -> list[tuple[int, Change]]:
        for finding in findings:
            seen = (fault.finding for fault in self._faults.get(finding.rule, {}).values())
            if (finding.start_ns, finding.end_ns) not in [(each.start_ns, each.end_ns) for each in seen]:
                raise OptionError(f"This {finding.rule} is another trace's. Give one of its own findings().")
        return self._changes(finding.rule for finding in findings) if findings else []

    def culprits(self, finding: Finding) -> Indices:
        """The events that a finding is about."""
        assert self.simulator
        part, fault = self._worst(finding.rule)
        within = self.simulator.parts[part].within
        return fault.culprits if isinstance(within, slice) else within[fault.culprits]

    def _worst(self, rule: str) -> tuple[int, Fault]:
        return max(self._faults[rule].items(), key=lambda each: each[1].finding.cost_ns)

    def with_all_remedies(self) -> Outcome:
        return self._run(finding.rule for finding in self.findings)

    def _changes(self, rules: Iterable[str]) -> list[tuple[int, Change]]:
        """A remedy changes the code of every process that has the fault. The rules' order is fixed."""
        chosen = set(rules)
        faults = (each for rule, own in self._faults.items() if rule in chosen for each in own.items())
        return [(part, fault.change) for part, fault in faults if fault.change]

    def _run(self, rules: Iterable[str]) -> Outcome:
        assert self.simulator
        changes = self._changes(rules)
        return self.simulator.run(changes) if changes else self.simulator.untraced

    def _times(self, rules: set[str]) -> tuple[int, list[int]]:
        """The wall time with these remedies, and each part's span."""
        if (key := frozenset(rules)) not in self._spans:
            outcome = self._run(rules)
            self._spans[key] = outcome.wall_ns, outcome.spans_ns
        return self._spans[key]

    def _gains(self, rule: str, after: set[str]) -> tuple[int, list[int]]:
        (wall, spans), (new_wall, new_spans) = self._times(after), self._times(after | {rule})
        return max(wall - new_wall, 0), [max(old - new, 0) for old, new in zip(spans, new_spans, strict=True)]

    def _pays(self, rule: str, after: set[str]) -> bool:
        """After other remedies, a gain counts as a share of the time that they leave."""
        gains, left, whole = self._gains(rule, after)[1], self._times(after)[1], self._times(set())[1]
        return any(
            gains[part] >= fault.least_gain_ns * left[part] / max(whole[part], 1)
            for part, fault in self._faults[rule].items()
        )

    def _awaited(self, rule: str, others: set[str]) -> set[str]:
        """The remedies after which this one pays: the best that does alone, or all, or none.

        All of them together may leave it nothing to gain, as compiling does for a faster batch norm.
        """
        paying = (each for each in others if self._pays(each, set()))
        singly = ({each} for each in sorted(paying, key=lambda each: (self._times({each})[0], each)))
        return next((after for after in (*singly, others) if self._pays(rule, after)), set())

    def _finding(self, rule: str, others: set[str]) -> Finding:
        part, fault = self._worst(rule)
        if not fault.change:
            return fault.finding
        (gain, own), remark = self._gains(rule, set()), ""
        if not self._pays(rule, set()):
            remark = f" Its remedy gains {'little' if 10 * own[part] > fault.least_gain_ns else 'nothing'}"
            if first := self._awaited(rule, others):
                later = format_duration(self._gains(rule, first)[1][part])
                fixed = f"{listing(sorted(first))} {'is' if len(first) == 1 else 'are'} fixed"
                remark += f" until {fixed}, and then about {later}."
            else:
                remark += " in this trace."
        elif own[part] > 2 * gain:
            remark = f" That process would gain about {format_duration(own[part])}, but another ends later."
        return replace(fault.finding, cost_ns=gain, message=fault.finding.message + remark)
