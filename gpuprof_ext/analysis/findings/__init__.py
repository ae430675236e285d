"""What to fix. Each rule is a pure function from a Evidence to a Finding, or to None."""

from collections.abc import Callable
from dataclasses import replace

from ...model.events import Events
from .evidence import Evidence, evidence_by_process
from .finding import Finding
from .rules import compiling, copies, host, kernels, stale, stalls, waits

__all__ = ["Finding", "find", "shortlist"]

_MOST_SHOWN = 5

_RULES: tuple[Callable[[Evidence], Finding | None], ...] = (
    compiling.first_call,
    compiling.recompiling,
    compiling.graph_break,
    host.launch_bound,
    stalls.idle_gap,
    waits.frequent_sync,
    host.allocator_churn,
    copies.pageable_copy,
    copies.small_copies,
    stale.unsynced_copy,
    kernels.small_grid,
    kernels.no_tensor_cores,
    kernels.stray_float64,
    kernels.layout_conversion,
    kernels.exposed_communication,
)


def find(events: Events) -> list[Finding]:
    """Costliest first. Of several processes, each rule reports the worst."""
    worst: dict[str, Finding] = {}
    for evidence in evidence_by_process(events):
        for finding in filter(None, (rule(evidence) for rule in _RULES)):
            if finding.rule not in worst or finding.cost_ns > worst[finding.rule].cost_ns:
                worst[finding.rule] = replace(finding, message=evidence.label + finding.message)
    return sorted(worst.values(), key=lambda finding: -finding.cost_ns)


def shortlist(findings: list[Finding]) -> list[Finding]:
    """What a report shows. A bug costs no time, and must not be crowded out by what does."""
    bugs = [finding for finding in findings if not finding.cost_ns]
    return [finding for finding in findings if finding.cost_ns][: _MOST_SHOWN - len(bugs)] + bugs
