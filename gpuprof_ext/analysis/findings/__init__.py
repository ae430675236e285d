"""What to fix. A rule is a pure function from `Evidence` to a `Fault`, whose remedy is then replayed."""

from ...model.events import Events
from .diagnosis import Diagnosis
from .finding import Finding

__all__ = ["Diagnosis", "Finding", "find", "shortlist"]

_MOST_SHOWN = 5


def find(events: Events) -> list[Finding]:
    """Costliest first. Of several processes, each rule reports the worst."""
    return Diagnosis(events).findings


def shortlist(findings: list[Finding]) -> list[Finding]:
    """What a report shows in full. A bug costs no time, and must not be crowded out by what does."""
    bugs = [finding for finding in findings if finding.rule == "unsynced-copy"]
    return [finding for finding in findings if finding not in bugs][: _MOST_SHOWN - len(bugs)] + bugs
