"""gp.compare: did it help?"""

from typing import Any

from ..analysis.compare.changes import Changes, changes
from ..view.document.rows import Rows
from ..view.reports import comparison as view
from .trace import Trace, load


class Comparison(Changes):
    """The changes between two traces. It displays as tables and a chart."""

    def show(self) -> None:
        """Display the tables and the chart in a notebook, and text in a terminal."""
        view.show(self)

    def figure(self) -> Any:
        """The chart as a plain Plotly figure."""
        from plotly.graph_objects import Figure

        return Figure(view.chart(self))

    def __repr__(self) -> str:
        return f"<Comparison: {view.verdict(self)}>"

    def __str__(self) -> str:
        return view.text_report(self)

    def _ipython_display_(self) -> None:
        self.show()


def compare(before: Any, after: Any) -> Comparison:
    """Compare two traces, each a `Trace` or anything that `load` opens. Per step if both have steps."""
    old, new = (source if isinstance(source, Trace) else load(source) for source in (before, after))
    found = changes(old._events, new._events)
    return Comparison(**{**vars(found), "kernels": Rows(found.kernels), "lines": Rows(found.lines)})
