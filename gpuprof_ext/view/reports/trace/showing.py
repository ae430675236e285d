"""Shows a trace, in the richest form that the front end can take."""

import uuid
from typing import TYPE_CHECKING

from ....model.events import Events
from ....model.source.notebooks import running_marimo
from ....model.units import counted
from ...document.output import both_forms, html_shell, publish
from .prepared import Prepared

if TYPE_CHECKING:
    from ...widget.live import Viewer


def show(events: Events) -> "Viewer | None":
    """Text in a terminal. In a notebook, a static report, and the live viewer that covers it."""
    if marimo := running_marimo():
        from ...widget.in_marimo import output_for

        output, viewer = output_for(events)
        marimo.output.append(output)
        return viewer
    report = Prepared(events)
    if hasattr(html_shell(), "kernel") and (len(events) or events.counters):
        return _show_live(report)
    publish(report.with_timeline() if html_shell() else report.page)
    return None


def _show_live(report: Prepared) -> "Viewer":
    """The two are separate outputs: without its kernel, a notebook ignores a widget's own fallback."""
    from IPython.display import display

    from ...widget.live import Viewer

    css_class = f"gpuprof-{uuid.uuid4().hex}"
    viewer = Viewer(report.events, css_class)
    if not report.is_large:
        display(_static(report, css_class), raw=True)
        viewer._display_and_push(report)
        return viewer
    # Plain text: a notebook's first HTML output loads MathJax, which would hold up the first paint.
    waiting = {"text/plain": f"Preparing the report on {counted(len(report.events), 'event')}…"}
    output = display(waiting, raw=True, display_id=True)
    try:
        viewer._display_and_push(report)
        return viewer
    finally:
        output.update(_static(report, css_class), raw=True)


def _static(report: Prepared, css_class: str) -> dict[str, str]:
    """In a trusted notebook that is opened again, the widget would say "Loading" or "not found" for good."""
    forms, output = both_forms(report.with_timeline(), css_class), ".jp-OutputArea-child"
    widget = f"{output}:has(.{css_class}) + {output}:has(>.lm-Panel.jp-OutputArea-output)"
    return forms | {
        "text/html": f"{forms['text/html']}<style>{widget}:not(:has(.gp-viewer)){{display:none}}</style>"
    }
