"""One recording of this process, from the guard to the decoded events."""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec

from ..model.events import Events
from . import clocks, forks, guard, identity
from .compilers import inductor
from .compilers.xla import with_jax
from .compilers.xla.requests import Request, Requests
from .counters.sampler import Sampler
from .cupti import library, nvtx
from .cupti.attachment import Attachment
from .cupti.native_collector import PATIENCE_NS, Collector, NativeCollector
from .cupti.portable_collector import PortableCollector
from .cupti.state import state
from .decode.facts import Facts
from .decode.raw import Raw
from .decode.recording import decode
from .driver import Driver, runtime_version
from .folding.pieces import Fold, Pieces, room_for
from .python import autograd, frames, sources, torch_hooks
from .python.modules import ModuleNames
from .settings import Refusal, Settings
from .steps import Steps

_POLL_NS = 50 * 10**6
_GAVE_WAY = (
    "torch.profiler was started during this trace. Only one tool can use CUPTI, so the trace ends there. "
    "Run one of them at a time."
)
_NOT_LEFT = (
    "CUPTI stays attached, which slows launches: {}. The next trace tries again; a restart also ends it."
)
_FORKED_WITH_CUPTI = (
    'it was forked while CUPTI was attached, which does not survive that; use the start method "spawn"'
)


def _forget_in_child() -> None:
    """A forked child has no collector thread, and must not end its parent's recording."""
    if state.last_collector:
        is_native = isinstance(state.last_collector, NativeCollector)
        # Only the native collector steps aside for a fork.
        state.inherited_cupti = library.is_attached() if is_native else state.attached
    if state.session:
        atexit.unregister(state.session.stop)
        state.session.forked = True
    state.turn, state.session, state.last_collector = threading.Lock(), None, None
    state.watched_step = None
    state.attached = state.inherited_cupti


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)


class Session:
    """`on_close` is called, on another thread, if the window closes while the code runs on.

    With `fold`, a full buffer does not close the window.
    """

    def __init__(
        self,
        settings: Settings,
        cell_file: str | None = None,
        on_close: Callable[[Events], None] | None = None,
        fold: Fold | None = None,
    ) -> None:
        self.events: Events | None = None
        self.native = False
        self.forked = False
        # For the code's own work on the GPU, which is no cost of ours.
        self.waited_ns = 0
        self._settings, self._cell_file, self._on_close = settings, cell_file, on_close
        self._fold = fold
        self._pieces: Pieces | None = None
        self._hooks, self._thread_hooks = ExitStack(), ExitStack()
        self._hooked = self._gave_up = False
        self._operator_thread: threading.Thread | None = None
        self._silence_operators: Callable[[], object] = lambda: None
        self._modules = ModuleNames()
        self._jax = Requests()
        self._warnings: list[str] = []
        self._stopping, self._sampled = threading.Event(), threading.Event()
        self._collecting = threading.RLock()
        self._watcher = threading.Thread(target=self._watch, name="gpuprof-window", daemon=True)

    def start(self, interrupted: threading.Event | None = None) -> None:
        """Raises Refusal. Whatever it raises, nothing is left behind."""
        if not state.turn.acquire(blocking=False):
            raise Refusal("a trace is already being recorded, and traces do not nest; end that one first")
        try:
            self._collector = state.last_collector = self._prepare(interrupted)
            self.steps = Steps(self._settings, self._collector.arm, self._collector.close)
        except BaseException:
            state.turn.release()
            raise
        state.session = self
        try:
            self._begin()
        except BaseException:
            self._stopping.set()
            self._collector.drain()
            self._thread_hooks.close()
            self._leave()
            raise

    def _prepare(self, interrupted: threading.Event | None) -> Collector:
        settings = self._settings
        guard.give_way_to_other_tools()
        self._driver: Driver = guard.require_gpu()
        if state.inherited_cupti:
            raise Refusal(_FORKED_WITH_CUPTI)
        forks.watch()
        if settings.ops and find_spec("torch"):
            import_module("torch")
        self._cupti = guard.require_cupti(self._driver.major)
        self.native = guard.choose_collector(settings.collector, self._cupti) == "native"
        if state.last_collector and not state.last_collector.wait_until_released(PATIENCE_NS):
            raise Refusal(
                "CUPTI has not returned from the last trace; wait for the GPU, or restart the kernel"
            )
        self._counters = Sampler(settings, self._driver, self._cupti)
        self.attachment = Attachment(settings, self._driver, self._cupti, self._counters.close)
        with self._waiting():
            self.attachment.prepare(not self.native, interrupted)
        if self.native and (settings.ops or "nvtx" in settings.activities):
            self._warnings += nvtx.unseen_ranges()
        if self.native and frames.are_wanted(settings):
            autograd.prepare()
        if not self.native:
            return PortableCollector(settings, self._cupti)
        room = room_for(settings.max_buffer) if self._fold else settings.max_buffer
        return NativeCollector(replace(settings, max_buffer=room), self._cupti)

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        began = time.monotonic_ns()
        try:
            yield
        finally:
            self.waited_ns += time.monotonic_ns() - began

    def _begin(self) -> None:
        settings = self._settings
        if library.is_built():
            library.load().gp_decline_injection()
        state.attached = True
        torch = torch_hooks.imported_torch()
        emits = settings.ops and self.native and torch and torch.version.cuda
        operator_ns = torch_hooks.operator_cost(torch, settings.shapes) if emits else 0
        self._counters.prepare(self.native)
        self._warnings += self._collector.start()
        self._counters.start()
        self.steps.begin()
        self.epoch_offset = clocks.offset_of(time.CLOCK_REALTIME)
        facts = Facts(
            collector="native" if self.native else "portable",
            cupti=self._cupti.version,
            activities=list(settings.activities),
            max_buffer=settings.max_buffer,
            whole_stacks=settings.stacks,
            operators=settings.ops,
            operator_ns=operator_ns,
            without_source=not settings.source,
            warms_up=settings.warms_up,
            conditional_graphs=state.conditional_graphs,
            epoch_offset=self.epoch_offset,
            gpus=self._driver.gpus(),
        )
        for each in (identity.process_facts(), facts):
            self._collector.note(each.note())
        self._hook_torch()
        self._hook_jax()
        if emits:
            self._operator_thread = threading.current_thread()
            self._silence_operators = torch_hooks.emit_operators(self._thread_hooks, torch, settings.shapes)
        elif settings.ops and self.native:
            self._warnings.append("Operators were not recorded: --ops needs a CUDA build of torch.")
        atexit.register(self.stop)
        if self.native and self._fold:
            self._pieces = Pieces(self._collector, settings.max_buffer, self, self._fold)
        self._watcher.start()
        self.steps.begin_now()

    def _hook_torch(self) -> None:
        """The traced code may itself be what imports torch, so the watcher keeps trying."""
        with self._collecting:
            if self._hooked or self._stopping.is_set() or not (torch := torch_hooks.imported_torch()):
                return
            self._hooked = True
            torch_hooks.before_profiler_starts(self._hooks, torch, self._give_way)
            if self.native and frames.are_wanted(self._settings):
                autograd.follow_backward(self._hooks, torch)
            # Only on request: the hook makes torch.compile compile an optimizer's step again.
            if self._settings.counts_steps:
                torch_hooks.after_optimizer_steps(self._hooks, self.steps.optimizer_stepped)

    def _hook_jax(self) -> None:
        if self.native and frames.are_wanted(self._settings):
            with self._collecting:
                self._jax.hook()

    @contextmanager
    def _sampling(self) -> Iterator[Callable[[int], object]]:
        """Gives a wait for the window's end, which meanwhile samples stalled threads and names modules."""
        if not (self.native and frames.are_wanted(self._settings) and frames.verified_offsets()):
            yield self._collector.wait_until_closed
            return

        def sample(timeout_ns: int) -> None:
            wants_names = library.load().gp_sample(memory.fileno(), timeout_ns)
            library.with_the_gil("gp_keep_samples")(memory.fileno())
            if wants_names:
                self._modules.name_running()

        with open("/proc/self/mem", "rb", buffering=0) as memory:
            yield sample

    def _watch(self) -> None:
        rank = identity.rank_facts()
        with ExitStack() as sampling:
            sampling.callback(self._sampled.set)
            sample = sampling.enter_context(self._sampling())
            # Each look takes the GIL from the traced code, so they are rare once torch is hooked.
            while not self._collector.wait_until_closed(0):
                sample(_POLL_NS * (10 if self._hooked else 1))
                if self._stopping.is_set():
                    return
                self._hook_torch()
                self._hook_jax()
                # A rank is known only between init_process_group and destroy_process_group.
                if rank.rank is None and (rank := identity.rank_facts()).rank is not None:
                    self._collector.note(rank.note())
        if self.native and not self._stopping.is_set():
            self._silence_operators()
            self.attachment.leave_with_graphs(self._collector)
        while not self._stopping.is_set() and not self._collector.wait_until_drained(_POLL_NS):
            pass
        if self._stopping.is_set():
            return
        events = self._collect()
        attempts: Iterator[float] = iter(())
        if self.native:
            self._collector.release()
            attempts = self.attachment.leave_early(self._collector, self._stopping.is_set)
        # Reporting takes longer than the first attempt.
        pause = next(attempts, None)
        if self._on_close:
            self._on_close(events)
        while pause is not None and not self._stopping.wait(pause):
            pause = next(attempts, None)

    def close(self) -> None:
        """From any thread: close the window, while the code runs on."""
        self._collector.close()

    def may_be_capturing(self) -> bool:
        return self._collector.may_be_capturing()

    def _give_way(self) -> None:
        if not self.forked:
            self._warnings.append(_GAVE_WAY)
            self.stop()

    def stop(self, interrupted: threading.Event | None = None) -> None:
        """End the recording and set `events`. An interrupt ends the wait for the GPU."""
        # Even if another thread has stopped the recording: only this one can end torch's operator ranges.
        if self._operator_thread is threading.current_thread():
            self._thread_hooks.close()
        if state.session is not self or self._stopping.is_set():
            return
        self._stopping.set()
        try:
            self._collector.drain()
            with self._waiting():
                self._drain(lambda: bool((interrupted and interrupted.is_set()) or self._driver.fault()))
            self._collect()
        finally:
            self._leave()

    def _drain(self, hopeless: Callable[[], bool]) -> None:
        deadline = time.monotonic_ns() + self._settings.timeout_ns
        while not self._collector.wait_until_drained(min(_POLL_NS, self._settings.timeout_ns)):
            if time.monotonic_ns() > deadline or hopeless():
                self._gave_up = True
                self._collector.give_up()
                self._collector.wait_until_drained(PATIENCE_NS)
                return

    def _collect(self) -> Events:
        self._sampled.wait(PATIENCE_NS / 1e9)
        if self._pieces:
            self._pieces.join()
        with self._collecting:
            if self.events is None:
                raw = self._pieces.rest() if self._pieces else self._collector.take()
                steps = self.steps.facts()
                steps.not_before = max(steps.not_before, self._pieces.cut if self._pieces else 0)
                ending = Facts(warnings=self._warnings, fault=self._driver.fault())
                ending.folding = self._pieces.turns if self._pieces else []
                events = self._decoded(raw, (ending, steps), self._jax.finish(), self._collector.note)
                self._modules.close()
                events = self._counters.added_to(events)
                self.events = self._pieces.with_losses(events) if self._pieces else events
            return self.events

    def decode_piece(self, raw: Raw, horizon: int) -> Events:
        """While the window is open."""
        requests = self._jax.before(horizon + self.epoch_offset)
        return self._decoded(raw, (self.steps.facts_until(horizon),), requests, lambda _: None)

    def forget_before(self, cut: int) -> None:
        self.steps.forget_before(cut)
        self._jax.forget_before(cut + self.epoch_offset)

    def _decoded(
        self, raw: Raw, known: tuple[Facts, ...], requests: list[Request], keep: Callable[[bytes], None]
    ) -> Events:
        facts = Facts(
            gpus=self._driver.gpus(),
            thread_names={str(thread.native_id): thread.name for thread in threading.enumerate()},
            driver=self._driver.version,
            runtime=runtime_version(),
            modules=self._modules.names_in(raw),
            naming_pauses=list(self._modules.pauses),
            autograd_understood=self.native and autograd.is_understood(),
        )
        source = sources.describe(raw, self._settings.source, self._cell_file)
        for each in (facts, source, identity.rank_facts(), *known):
            keep(note := each.note())
            raw.add_note(note)
        events = inductor.with_origins(decode(raw, state.captured), source.labels, self._settings.source)
        return with_jax(events, requests, self._settings, source.labels)

    def _leave(self) -> None:
        try:
            atexit.unregister(self.stop)
            with self._collecting:
                self._hooks.close()
                self._jax.finish()
            # The report of a window that closed early may still be on its way.
            if self._watcher.is_alive() and self._watcher is not threading.current_thread():
                self._watcher.join()
            if self._pieces:
                self._pieces.join()
            self._modules.close()
            self._counters.close()
            self._collector.give_up()
            self._collector.release()
            finished = self.events is not None and not self._gave_up
            ends_early = self.events is not None and self.events.provenance.ends_early
            self.attachment.leave(self._collector, finished, ends_early)
        finally:
            state.session = None
            state.turn.release()
        if failure := self._collector.parting_failure():
            # Not a warning of the trace, which is whole and may already be on show.
            print(_NOT_LEFT.format(failure), file=sys.stderr)
