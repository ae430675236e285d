"""The row that every rule returns."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Finding:
    """One thing to fix. `file`, `line`, `source` and `range` are empty where they are not known."""

    rule: str
    cost_ns: int  # the time at stake: an estimate of what the remedy can gain
    message: str  # the evidence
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
