"""The live viewer's kernel side.

Events and the viewer's code travel in messages, not in traits: traits are sent again on every page
load, and are saved in the notebook. Everything is pushed at once, since a busy kernel answers nothing.
"""

import sys
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

import anywidget
import traitlets
from IPython import get_ipython
from IPython.display import display

from ...model.errors import OptionError
from ...model.events import Events
from ...model.units import parse_duration
from ..reports.trace.prepared import Prepared
from ..timeline.layout import extent
from . import wire

_BEGIN = wire.Message("begin", b"")
_WITHOUT_KERNEL = "(The interactive timeline needs a running kernel.)"


class _TimeRange(traitlets.TraitType):  # type: ignore[type-arg]  # Colab's traitlets has no generics
    info_text = "a start and an end, in nanoseconds or as text such as '20ms'"

    def validate(self, owner: Any, value: Any) -> tuple[int, int]:
        try:
            start, end = (parse_duration(time) if isinstance(time, str) else round(time) for time in value)
        except OptionError:
            raise
        except (TypeError, ValueError, OverflowError):
            raise OptionError(f"{self.name} takes {self.info_text}, not {value!r}.") from None
        if end <= start:
            raise OptionError(f"{self.name} must end after it starts, which {value!r} does not.")
        return int(start), int(end)


class Viewer(anywidget.AnyWidget):
    """The timeline that `Trace.show` returns. Both traits can be read, set and observed."""

    visible_range = _TimeRange(help="The times at the timeline's two edges.").tag(sync=True)
    selection = _TimeRange(None, allow_none=True, help="The selected times, or None.").tag(sync=True)

    _esm = wire.script("loader.js")
    _bundle_id = traitlets.Int().tag(sync=True)
    _report_class = traitlets.Unicode().tag(sync=True)
    _bundle_pushed: ClassVar[bool] = False

    def __init__(self, events: Events, report_class: str) -> None:
        """Once drawn, it hides the static report, which has the CSS class `report_class`."""
        self._events: Callable[[], Events | None] = lambda: events
        self._shown_in: object = None
        self._pushing = threading.Lock()
        bundle_id = zlib.crc32(wire.bundle_message().data)
        super().__init__(visible_range=extent(events), _report_class=report_class, _bundle_id=bundle_id)
        self.on_msg(self._answer)

    def _display_and_push(self, report: Prepared) -> None:
        # Colab's frames share no code, and one that had to ask would wait for the running cell.
        if not Viewer._bundle_pushed or "google.colab" in sys.modules:
            Viewer._bundle_pushed = True
            self._push([wire.bundle_message()])
        self._push([_BEGIN])  # before it is displayed, or the browser would ask
        display(self)
        self._push(wire.trace_messages(report))

    def close(self) -> None:
        """Remove the viewer, and free its events. The static report comes back."""
        self._events = lambda: None
        super().close()

    def __repr__(self) -> str:
        return f"Viewer(visible_range={self.visible_range}, selection={self.selection})"

    def _ipython_display_(self) -> None:
        # A cell that ends in `trace.show()` would otherwise show the viewer a second time.
        request = get_ipython().get_parent().get("header", {}).get("msg_id", object())
        if self._shown_in != request:
            self._shown_in = request
            data, metadata = self._repr_mimebundle_() or ({}, {})
            display(data | {"text/plain": _WITHOUT_KERNEL}, metadata=metadata, raw=True)

    def _push(self, messages: Iterable[wire.Message]) -> None:
        with self._pushing:  # a request can come while another thread is still pushing the trace
            for message in messages:
                for part in wire.parts(message):
                    self.send(part)

    def _answer(self, _: Any, request: dict[str, Any], buffers: list[bytes]) -> None:
        events = self._events()
        if request["type"] == "bundle":
            self._push([wire.bundle_message()])
        elif events is None:
            self._push([wire.Message("failure", b"The kernel no longer has this trace.")])
        elif request["type"] == "trace":
            self._events = lambda: events
            self._push([_BEGIN])
            self._push(wire.trace_messages(Prepared(events)))
        elif request["type"] == "export":
            self._push(_export(events))
        elif request["type"] == "closed":
            # The notebook may be opened again, and then the viewer revives if the trace is still held.
            self._events = weakref.ref(events)


def _export(events: Events) -> Iterator[wire.Message]:
    from ...formats import export_bytes

    try:
        yield wire.Message("export", export_bytes(events))
    except Exception as error:  # nobody would see a traceback raised in a message handler
        yield wire.Message("failure", f"The export failed: {error}".encode(errors="replace"))
