"""The report in marimo, which takes one object for an output."""

import uuid
import weakref
from typing import Any

import marimo

from ...model.events import Events
from ..document.html import as_html
from ..reports.trace.prepared import Prepared
from .live import Viewer

_shown: "weakref.WeakSet[Viewer]" = weakref.WeakSet()


def output_for(events: Events) -> tuple[Any, Viewer | None]:
    """Nothing is pushed, since marimo listens to a widget only once it is on the page. The viewer asks."""
    # Running a cell again closes only its widget's channel, and ipywidgets would hold the events for ever.
    for earlier in list(_shown):
        if getattr(earlier.comm, "_closed", False):
            earlier.close()
    css_class = f"gpuprof-{uuid.uuid4().hex}"
    static = marimo.Html(as_html(Prepared(events).with_timeline(), css_class))
    if not (len(events) or events.counters):
        return static, None
    _shown.add(viewer := Viewer(events, css_class))
    return marimo.vstack([static, viewer], gap=0), viewer
