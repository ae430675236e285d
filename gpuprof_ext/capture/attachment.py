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


class Attachment:
    def __init__(self, detach: str, driver: Driver, cupti: Cupti) -> None:
        self._detach, self._driver, self._cupti = detach, driver, cupti

    def _obstacle(self) -> str | None:
        """What forbids detaching, and the way around it."""
        if self._detach == "never":
            return "--detach never forbids detaching it; leave that option out"
        if self._detach == "auto" and len(self._driver.devices_in_use()) > 1:
            return "with several GPUs detaching it may crash; restart the kernel, or risk --detach always"
        if threading.current_thread() is not threading.main_thread() or any(t.is_alive() for t in _callers):
            return (
                "it cannot be detached while other threads use CUDA; trace from the main thread, without them"
            )
        return None

    def clear(self, probe: bool) -> None:
        """Before attaching: torch.profiler leaves its subscription and its clock behind.

        Each needless look at the subscription leaks memory, and the native collector notices it anyway.
        """
        leftovers = torch_has_profiled() or bool(imported_torch() and self._cupti.has_foreign_clock())
        if leftovers and not self._obstacle():
            self._cupti.finalize()
        elif (leftovers or probe) and not library.is_subscribed() and self._cupti.is_subscribed_to():
            raise Refusal(
                f"torch.profiler left CUPTI attached, and {self._obstacle()}"
                if leftovers
                else HELD_BY_ANOTHER
            )

    def can_detach(self, events: Events, warmed_up: bool, may_be_capturing: bool) -> bool:
        """After a trace whose own work has finished."""
        seen = {
            events.lanes[lane].id
            for lane in np.flatnonzero(np.bincount(events.lane[events.is_kind(*CALL_KINDS)]))
        }
        # A framework's own threads, which Python sees as dummies at most, work for one of Python's.
        threads = (t for t in threading.enumerate() if not isinstance(t, threading._DummyThread))
        _callers.update(t for t in threads if t.native_id in seen and t is not threading.main_thread())
        if self._obstacle():
            return False
        if not warmed_up and not events.provenance.ends_early:
            return True
        # Work that was launched outside the window could run for ever.
        if may_be_capturing or self._driver.fault() or torch_is_capturing():
            return False
        return all(self._driver.falls_idle(device, _BACKLOG_NS) for device in self._driver.devices_in_use())
