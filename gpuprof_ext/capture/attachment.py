"""When CUPTI may be detached. Staying attached costs about 5% on launches; a bad detach costs the process.

cuptiFinalize waits until the GPU is idle, and pulls CUPTI from under any thread that calls CUDA meanwhile
(see cupti_detach in native/cupti.c). With several GPUs it is reported to crash (jax-ml/jax#40260).
"""

import threading
import weakref

import numpy as np

from ..model.events import CALL_KINDS, Events
from . import library
from .cupti import HELD_BY_ANOTHER, Cupti
from .driver import Driver
from .settings import Refusal
from .torch_hooks import imported_torch, torch_has_profiled, torch_is_capturing

_BACKLOG_NS = 2 * 10**9
# Python threads, other than the main one, that some trace has seen calling CUDA.
_callers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
# Whether the GPU may be running work whose end no trace has seen.
_work_left = False
# Whether a graph with conditional nodes was built under CUPTI. After a detach its records never complete.
_conditional_graphs = False


def has_conditional_graphs() -> bool:
    return _conditional_graphs


def note_conditional_graphs(events: Events) -> None:
    global _conditional_graphs
    _conditional_graphs |= any("GraphConditionalHandleCreate" in name for name in events.names)


class Attachment:
    def __init__(self, detach: str, driver: Driver, cupti: Cupti) -> None:
        self._detach, self._driver, self._cupti = detach, driver, cupti

    def _obstacle(self) -> str | None:
        """What forbids detaching, and the way around it."""
        if self._detach == "never":
            return "--detach never forbids detaching it; leave that option out"
        if self._detach == "auto" and len(self._driver.devices_in_use()) > 1:
            return "with several GPUs detaching it may crash; restart the kernel, or risk --detach always"
        if self._detach == "auto" and _conditional_graphs:
            return "a graph with conditional nodes depends on it; restart the kernel, or give --detach always"
        if threading.current_thread() is not threading.main_thread() or any(t.is_alive() for t in _callers):
            return (
                "it cannot be detached while other threads use CUDA; trace from the main thread, without them"
            )
        return None

    def clear(self, probe: bool) -> None:
        """Before attaching: torch.profiler leaves its subscription and its clock behind.

        Each needless look at the subscription leaks memory, and the native collector notices it anyway.
        """
        leftovers = torch_has_profiled() or bool(imported_torch() and self._cupti.clock() is None)
        if leftovers and not self._obstacle():
            if (failure := self._cupti.finalize()) and self._cupti.clock() is None:
                raise Refusal(f"torch.profiler left CUPTI attached, and {failure}; restart the kernel")
        elif (leftovers or probe) and not library.is_subscribed() and self._cupti.is_subscribed_to():
            raise Refusal(
                f"torch.profiler left CUPTI attached, and {self._obstacle()}"
                if leftovers
                else HELD_BY_ANOTHER
            )

    def can_detach(self, events: Events | None, warmed_up: bool, may_be_capturing: bool) -> bool:
        """After a trace. `events` is None if its work did not finish."""
        global _work_left
        _work_left = _work_left or events is None or warmed_up or events.provenance.ends_early
        if events is None:
            return False
        _note_callers(events)
        if self._obstacle():
            return False
        # Such work could run for ever. Asking whether it has ended would break a graph capture.
        if _work_left and not (may_be_capturing or self._driver.fault() or torch_is_capturing()):
            devices = self._driver.devices_in_use()
            _work_left = not all(self._driver.falls_idle(device, _BACKLOG_NS) for device in devices)
        return not _work_left


def _note_callers(events: Events) -> None:
    lanes = np.flatnonzero(np.bincount(events.lane[events.is_kind(*CALL_KINDS)]))
    seen = {events.lanes[lane].id for lane in lanes} - {threading.main_thread().native_id}
    # A framework's own threads, which Python sees as dummies at most, work for one of Python's.
    threads = (thread for thread in threading.enumerate() if not isinstance(thread, threading._DummyThread))
    _callers.update(thread for thread in threads if thread.native_id in seen)
