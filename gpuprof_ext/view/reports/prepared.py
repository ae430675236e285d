"""The costly parts of a report, each worked out once and only when it is needed."""

from functools import cached_property

import numpy as np

from ...model.events import Events
from ...model.source.masking import without_secrets
from ...model.units import format_duration
from ..timeline.layout import Layout, lay_out
from .content import Content, report_content

_MOST_EVENTS = 20_000_000  # in a timeline: a browser tab needs about 30 bytes for each
_SKETCHED_FROM = 300_000  # events, from which a sketch is shown while the rest is prepared


class Prepared:
    def __init__(self, events: Events) -> None:
        self.events = without_secrets(events)

    @property
    def is_large(self) -> bool:
        return len(self.events) >= _SKETCHED_FROM

    @cached_property
    def content(self) -> Content:
        return report_content(self.events)

    @cached_property
    def layout(self) -> Layout:
        if len(self.events) <= _MOST_EVENTS:
            return lay_out(self.events)
        earliest = np.argpartition(self.events.start, _MOST_EVENTS)[:_MOST_EVENTS]
        return lay_out(self.events.take(np.sort(earliest)))

    @property
    def notice(self) -> str:
        """Empty if the timeline has every event."""
        shown = self.layout.events
        if len(shown) == len(self.events):
            return ""
        return (
            f"The timeline shows the first {len(shown):,} of {len(self.events):,} events, those up to "
            f"{format_duration(int(shown.start.max()))}. The verdict and the tables cover them all. "
            "To see a later part, show trace.between(start, end)."
        )
