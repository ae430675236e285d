"""What to fix."""

from ...model.events import Events
from .finding import Finding

__all__ = ["MOST_SHOWN", "Finding", "find"]

MOST_SHOWN = 5  # in a report; `find` returns all


def find(events: Events) -> list[Finding]:
    """Costliest first."""
    return []
