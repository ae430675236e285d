"""Having the main thread make a call between two of its bytecodes, as it does for a signal's handler."""

import ctypes
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait

_calls: deque[tuple[Callable[[], None], "Future[None]"]] = deque()


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)  # type: ignore[untyped-decorator]
def _make_calls(_: int) -> int:
    while _calls:
        function, outcome = _calls.popleft()
        if outcome.set_running_or_notify_cancel():
            try:
                function()
            except BaseException as error:
                outcome.set_exception(error)
            else:
                outcome.set_result(None)
    return 0


def on_main_thread(function: Callable[[], None], patience: float | None) -> bool:
    """False, and no call, if the main thread does not get to it in time. None: whenever, without waiting."""
    if threading.current_thread() is threading.main_thread():
        function()
        return True
    outcome: Future[None] = Future()
    _calls.append((function, outcome))
    ctypes.pythonapi.Py_AddPendingCall(_make_calls, None)
    if patience is not None:
        wait([outcome], patience)
        if outcome.cancel():
            return False
        outcome.result()
    return True
