"""Two ways to hear of each line of the user's code: sys.monitoring, and before Python 3.12 sys.settrace."""

import sys
import traceback
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

from ..places import is_users

if TYPE_CHECKING:
    from .line_watch import LineWatch

# The ids that sys.monitoring sets aside for no kind of tool.
_TOOL_IDS = (4, 3)


class Monitoring:
    """A library's function is seen once, and then runs at full speed."""

    def __init__(self, listener: "LineWatch") -> None:
        self._listener = listener
        self._api: Any = getattr(sys, "monitoring")  # noqa: B009
        self._tool: int | None = None
        self._codes: dict[int, CodeType] = {}
        events = self._api.events
        self._local_events = events.LINE | events.PY_RETURN | events.PY_YIELD
        self._callbacks = {
            events.PY_START: self._on_start,
            events.LINE: listener.moved,
            events.PY_RETURN: self._on_return,
            events.PY_YIELD: self._on_return,
        }

    def install(self, running: list[FrameType]) -> bool:
        """False if another tool, such as a debugger, is in the way."""
        self._tool = next((tool for tool in _TOOL_IDS if self._api.get_tool(tool) is None), None)
        if self._tool is None:
            return False
        self._api.use_tool_id(self._tool, "gpuprof")
        for event, callback in self._callbacks.items():
            self._api.register_callback(self._tool, event, callback)
        for frame in running:
            self._follow(frame.f_code)
        self._api.set_events(self._tool, self._api.events.PY_START)
        return True

    def drop(self, code: CodeType) -> None:
        self._api.set_local_events(self._tool, code, 0)

    def remove(self) -> None:
        if self._tool is not None and self._api.get_tool(self._tool):
            self._api.set_events(self._tool, 0)
            while self._codes:
                self.drop(self._codes.popitem()[1])
            for event in self._callbacks:
                self._api.register_callback(self._tool, event, None)
            self._api.free_tool_id(self._tool)
        self._tool = None

    def _follow(self, code: CodeType) -> None:
        self._codes[id(code)] = code
        self._api.set_local_events(self._tool, code, self._local_events)

    def _on_start(self, code: CodeType, offset: int) -> Any:
        if is_users(code) and self._listener.follows(sys._getframe(1)):
            self._follow(code)
        return self._api.DISABLE

    def _on_return(self, code: CodeType, offset: int, value: Any) -> None:
        self._listener.returned(sys._getframe(1))


class Tracing:
    """Every call is seen, on the installing thread only."""

    def __init__(self, listener: "LineWatch") -> None:
        self._listener = listener
        self._active = False

    def install(self, running: list[FrameType]) -> bool:
        # Python 3.10 copies a traced frame's variables, which would keep deleted tensors alive.
        if sys.gettrace() or sys.version_info < (3, 11):
            return False
        self._active = True
        for frame in running:
            frame.f_trace = self._on_event
        sys.settrace(self._on_call)
        return True

    def remove(self) -> None:
        self._active = False
        if sys.gettrace() == self._on_call:
            sys.settrace(None)
        self.drop(None)

    def drop(self, code: CodeType | None) -> None:
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame.f_trace == self._on_event and code in (frame.f_code, None):
                frame.f_trace = None

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if not self._active:  # removed from another thread
            self.remove()
        return self._on_event if self._active and self._listener.follows(frame) else None

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        if self._active and event == "line":
            self._listener.moved(frame.f_code, frame.f_lineno)
        elif self._active and event == "return":
            self._listener.returned(frame)
        return frame.f_trace
