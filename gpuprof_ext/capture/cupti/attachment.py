"""When CUPTI may be attached and detached. Staying attached slows launches; a bad detach costs the process.

Both wait until the GPU is idle, and hold up every launch meanwhile, so the driver is asked first where that
is safe. cuptiFinalize also pulls CUPTI from under any thread that calls CUDA (see native/attachment.c), and
with several GPUs it is reported to crash (jax-ml/jax#40260).
"""

import ctypes
import sys
import threading
import time
from collections.abc import Callable, Iterator

from ...model.units import format_duration
from ..driver import Driver
from ..python import threads
from ..python.torch_hooks import imported_torch, torch_has_graphs, torch_has_profiled
from ..settings import Refusal, Settings
from . import library
from .libcupti import HELD_BY_ANOTHER, Cupti
from .native_collector import Collector, Graphs
from .state import state

# How long the GPU may take to fall idle. At the end, the longer wait is only for the code's own stream.
_BEFORE_ATTACHING_NS = 10**9
_BACKLOG_NS = 2 * 10**9
_BRIEF_NS, _LOADER_NS = 20 * 10**6, 100 * 10**6
# How long the main thread may take to reach its next bytecode.
_HOLD_NS, _HOLD_FOR_GRAPHS_NS = 50 * 10**6, 500 * 10**6
# While the code runs on: the pauses between attempts, and how many may fail for other threads' sake.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 4.0
_MOST_FAILURES = 4
_LEGACY_STREAM = 0


def _own_streams() -> list[int]:
    streams = [_LEGACY_STREAM]
    if (torch := imported_torch()) and torch.cuda.is_initialized():
        streams.insert(0, torch.cuda.current_stream().cuda_stream)
    if cupy := getattr(sys.modules.get("cupy"), "cuda", None):
        streams.insert(0, cupy.get_current_stream().ptr)
    return streams


def is_capturing(driver: Driver) -> bool:
    """Whether this thread is in the middle of capturing a graph."""
    return bool(driver.devices_in_use()) and any(map(driver.is_capturing, _own_streams()))


class Attachment:
    """Made on the thread that runs the code. `let_go` ends our other use of CUPTI, and says if it could."""

    def __init__(self, settings: Settings, driver: Driver, cupti: Cupti, let_go: Callable[[], bool]) -> None:
        self._let_go = let_go
        # The thread that may detach. A watch's windows open and close on the thread that takes the steps.
        self._runner = threading.current_thread() if settings.watch else threading.main_thread()
        self._settings, self._driver, self._cupti = settings, driver, cupti
        # A capture that began before CUPTI was attached goes unseen.
        self._suspects = threads.possibly_capturing()
        self._began_in_capture = is_capturing(self._driver)
        if self._began_in_capture:
            self._suspects.add(threading.current_thread())
        # Attaching waits for all earlier work. After that, only work outside the window goes unseen.
        self._work_unseen = state.attached or settings.warms_up

    def _falls_idle(self, brief_ns: int, own_ns: int = 0, stop: threading.Event | None = None) -> bool:
        """Waits `own_ns` for work that the code would wait for anyway, and `brief_ns` for the rest."""
        began = own_seen = time.monotonic_ns()

        def keep_waiting() -> bool:
            nonlocal own_seen
            now = time.monotonic_ns()
            # JAX does not tell which streams are its own.
            if now - began < own_ns and (
                "jax" in sys.modules or any(map(self._driver.is_busy, _own_streams()))
            ):
                own_seen = now
            return now - own_seen < brief_ns and not (stop and stop.is_set())

        return all(self._driver.falls_idle(device, keep_waiting) for device in self._driver.devices_in_use())

    def lasting_obstacle(self) -> str | None:
        """What forbids detaching, and the way around it."""
        detach = self._settings.detach
        if detach == "never":
            return "--detach never forbids detaching it; leave that option out"
        if state.graphs_need_cupti:
            return "a CUDA graph that it has traced would fault without it; restart the kernel"
        if detach == "auto" and len(self._driver.devices_in_use()) > 1:
            return "with several GPUs detaching it may crash; restart the kernel, or risk --detach always"
        if detach == "auto" and state.conditional_graphs:
            return "a graph with conditional nodes depends on it; restart the kernel, or give --detach always"
        return None

    def _waiting_callers(self, patience_ns: int = 0) -> threads.Frames | None:
        """None if a thread besides the still one could call CUDA at any moment, or be capturing."""
        still = self._runner if threading.current_thread() is self._runner else threading.main_thread()
        # Asking whether the GPU is idle makes this thread a caller too.
        callers = state.callers.intersection(threads.python_threads()) - {still, threading.current_thread()}
        if callers & self._suspects:
            return None
        deadline = time.monotonic_ns() + patience_ns
        while (frames := threads.waiting_frames(callers)) is None and time.monotonic_ns() < deadline:
            time.sleep(0.001)
        return frames

    def prepare(self, probe: bool, interrupted: threading.Event | None) -> None:
        """Before attaching. Raises Refusal.

        torch.profiler leaves its subscription and its clock behind. Each needless look at the subscription
        leaks memory, and the native collector notices it anyway.
        """
        began = time.monotonic_ns()
        asks = not (state.attached or self._suspects or self._driver.fault())
        if asks and not self._falls_idle(_BEFORE_ATTACHING_NS, self._settings.timeout_ns, interrupted):
            raise Refusal(
                "CUPTI can attach only to an idle GPU, and earlier work was still running after "
                f"{format_duration(time.monotonic_ns() - began)}; synchronise first, or trace later"
            )
        leftovers = torch_has_profiled() or bool(imported_torch() and self._cupti.clock() is None)
        obstacle = self.lasting_obstacle()
        if threading.current_thread() is not self._runner or self._waiting_callers() is None:
            obstacle = (
                "it cannot be detached while other threads use CUDA; trace from the main thread, without them"
            )
        # Nobody saw whether they were replayed in its trace and again after it.
        if leftovers and not obstacle and self._settings.detach == "auto" and torch_has_graphs():
            obstacle = (
                "a CUDA graph that it has traced can fault without it; "
                "restart the kernel, or if it has traced none give --detach always"
            )
        if leftovers and not obstacle:
            if (failure := self._cupti.finalize()) and self._cupti.clock() is None:
                raise Refusal(f"torch.profiler left CUPTI attached, and {failure}; restart the kernel")
        elif (leftovers or probe) and not library.is_subscribed() and self._cupti.is_subscribed_to():
            raise Refusal(
                f"torch.profiler left CUPTI attached, and {obstacle}" if leftovers else HELD_BY_ANOTHER
            )

    def _take_note(self, collector: Collector) -> None:
        state.conditional_graphs |= collector.made_conditional_graph()
        state.graphs_need_cupti |= collector.graphs() == Graphs.NEED_CUPTI
        seen = collector.new_callers()
        state.callers.update(thread for thread in threads.python_threads() if thread.native_id in seen)

    def _leave(self, collector: Collector, waiting: threads.Frames | None) -> None:
        """Detaches, given where the other callers wait. Otherwise it only ends the callbacks."""
        state.attached = collector.leave(waiting if self._let_go() else None)
        state.graphs_need_cupti |= state.attached and collector.graphs() != Graphs.NONE

    def leave_with_graphs(self, collector: Collector) -> None:
        """On another thread, as the window closes. With graphs, the code is held until its work has run.

        This is the only moment: once a traced graph is replayed untraced, CUPTI must stay for good.
        Without any, it is held while the records go off, lest its first replay fall just then.
        """
        with threads.holding_main_thread() as is_held:
            is_held(_HOLD_NS)
            self._take_note(collector)
            if collector.graphs() != Graphs.TRACED or self.lasting_obstacle() or self._began_in_capture:
                collector.drain()
                library.load().gp_records_stay_on(_HOLD_NS)
                return
            is_held(_HOLD_FOR_GRAPHS_NS)
            self._waiting_callers(_HOLD_FOR_GRAPHS_NS)
            collector.drain()
            if collector.wait_until_drained(_BACKLOG_NS) and is_held(_HOLD_NS):
                self._try_to_detach(collector, _HOLD_FOR_GRAPHS_NS)
        _give_memory_back()

    def _try_to_detach(self, collector: Collector, patience_ns: int) -> bool:
        """While the main thread is held. Returns whether only a busy GPU or a capture was in the way."""
        self._take_note(collector)
        if self.lasting_obstacle() or self._waiting_callers(patience_ns) is None:
            return False
        if collector.may_be_capturing() or not self._falls_idle(patience_ns):
            return True
        self._leave(collector, self._waiting_callers(patience_ns))
        return False

    def leave_early(self, collector: Collector, stopping: Callable[[], bool]) -> Iterator[float]:
        """On another thread, while the code runs on. Gives the pause before each new attempt.

        A GPU that is too busy is asked again for as long as the code runs: until it falls idle it sets the
        pace, and neither CUPTI nor the question costs anything. Code that is far ahead leaves it idle only as
        a wait ends, so there is no pause while the code is blocked.
        """
        failures, pause = 0, _FIRST_PAUSE
        while library.is_subscribed() and failures <= 2 * _MOST_FAILURES:
            blocked = False
            with threads.holding_main_thread() as is_held:
                held = is_held(_HOLD_NS)
                if stopping():
                    return
                self._take_note(collector)
                hopeless = self.lasting_obstacle() or threading.main_thread() in self._suspects
                if hopeless or failures >= _MOST_FAILURES:
                    self._leave(collector, None)
                    failures += 1
                elif held:
                    # On a GPU that other processes share, even little work takes its time.
                    failures += not self._try_to_detach(collector, max(_BRIEF_NS, int(pause * 1e9 / 40)))
                else:
                    blocked = self._waiting_callers() is not None
                    failures += not blocked
            _give_memory_back()
            if blocked:
                yield 0
            elif library.is_subscribed():
                yield pause
                pause = min(2 * pause, _LONGEST_PAUSE)

    def leave(self, collector: Collector, finished: bool, ends_early: bool) -> None:
        """When the code has ended. `finished` tells whether the window's work has."""
        if not state.attached:
            return
        self._take_note(collector)
        detach = finished and threading.current_thread() is self._runner and not self.lasting_obstacle()
        # A loader's thread that pins memory is soon done. Staying attached would cost a watch far more.
        patience_ns = _LOADER_NS * self._settings.watch
        if detach and (self._work_unseen or ends_early) and self._waiting_callers(patience_ns) is not None:
            # Asking would break a capture.
            unsafe = collector.may_be_capturing() or self._driver.fault() or is_capturing(self._driver)
            detach = not unsafe and self._falls_idle(_BRIEF_NS, _BACKLOG_NS)
        self._leave(collector, self._waiting_callers(patience_ns) if detach else None)
        _give_memory_back()


def _give_memory_back() -> None:
    """What CUPTI leaks splits the 10 MB that it frees, so malloc would keep those and take 10 more."""
    if not state.attached:
        ctypes.CDLL(None).malloc_trim(0)
