"""When CUPTI may be detached. Staying attached costs about 5% on launches; a bad detach costs the process."""

import threading

import numpy as np

from ..model.events import GPU_KINDS, Events
from .cupti import Cupti
from .driver import Driver
from .native_collector import Parting
from .settings import Refusal
from .torch_hooks import imported_torch

_left_attached = False


class Attachment:
    def __init__(self, detach: str, driver: Driver, cupti: Cupti) -> None:
        self._detach, self._driver, self._cupti = detach, driver, cupti

    def _may_detach(self) -> bool:
        # With several GPUs, cuptiFinalize is reported to crash (jax-ml/jax#40260).
        return self._detach == "always" or (self._detach == "auto" and self._driver.devices_in_use() <= 1)

    def clear(self) -> None:
        """Before attaching: torch.profiler leaves its subscription and its clock behind."""
        has_torch = bool(imported_torch())
        if has_torch and self._may_detach() and not _left_attached:
            self._cupti.finalize()
        if not self._cupti.is_subscribed_to():
            return
        if not has_torch:
            raise Refusal("another profiler in this process holds CUPTI; stop it, or restart the kernel")
        if not self._may_detach():
            raise Refusal(
                "torch.profiler left CUPTI attached, and it may not be detached with several GPUs or "
                "--detach never; restart the kernel, or take the risk of a crash with --detach always"
            )
        self._cupti.finalize()

    def parting(self, events: Events | None, gave_up: bool) -> Parting:
        """After a trace. Detaching under two threads that launch at once can fault the GPU."""
        global _left_attached
        others = 0 if events is None else _other_launching_threads(events)
        _left_attached = gave_up or not self._may_detach() or (others > 1 and self._detach == "auto")
        if _left_attached:
            return Parting.STAY_ATTACHED
        return Parting.DETACH_BESIDE_A_THREAD if others else Parting.DETACH


def _other_launching_threads(events: Events) -> int:
    """Only Python's count: a framework's own threads work for one of those."""
    launches = events.launch[events.is_kind(*GPU_KINDS)]
    launched = {events.lanes[lane].id for lane in np.unique(events.lane[launches[launches >= 0]])}
    others = (thread for thread in threading.enumerate() if thread is not threading.current_thread())
    return sum(
        thread.native_id in launched and not isinstance(thread, threading._DummyThread) for thread in others
    )
