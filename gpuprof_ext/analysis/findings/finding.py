"""The row that users get, and what a rule knows beyond it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ...model.events import Indices
from ..replay.plan import Change


@dataclass(frozen=True)
class Finding:
    """One thing to fix. `file`, `line`, `source` and `range` are empty where they are not known."""

    rule: str
    cost_ns: int  # what the remedy gains in a replay of the trace
    message: str  # the evidence, and what the replay assumes
    advice: str
    start_ns: int = field(repr=False)  # a stretch of the timeline that shows it
    end_ns: int = field(repr=False)
    file: str = ""
    line: int = 0
    source: str = field(default="", repr=False)
    range: str = ""

    @property
    def place(self) -> str:
        """Such as ``Cell In[3], line 7: loss.item()``; empty if unknown."""
        if self.line:
            return f"{self.file}, line {self.line}" + (f": {self.source.strip()}" if self.source else "")
        return f"in {self.range}" if self.range else ""


class Fault(NamedTuple):
    """What a rule saw in one process. Until it is replayed, its finding's cost is the time at stake."""

    finding: Finding
    change: Change | None  # what the remedy does; None for a bug, which costs no time
    least_gain_ns: int  # with less, it is not reported
    always: bool  # reported whatever its gain
    culprits: Indices  # among the process's events
