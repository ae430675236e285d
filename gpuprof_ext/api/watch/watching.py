"""--watch: the steps, the windows and the signals of a run, brought together."""

import atexit
import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack

from ...analysis.watch.history import History, assembled
from ...capture import clocks, guard, identity
from ...capture.cupti import library
from ...capture.cupti.state import state
from ...capture.python import torch_hooks
from ...capture.settings import Refusal, Settings
from ...capture.watch.host import Host
from ...capture.watch.schedule import Schedule
from ...capture.watch.windows import Windows
from ...model.events import Events
from ...model.provenance import Provenance
from ...model.units import format_clock
from .signals import Signals
from .turns import Turns

_NO_OPERATORS = "Operators were not recorded: under --watch they need gp.step()."


class Watch:
    """Has the methods of `Session`. Both callbacks run on the watch's own thread.

    `on_look` is called twice a second, and `on_close` if the watch ends while the code runs on.
    """

    def __init__(
        self,
        settings: Settings,
        cell_file: str | None,
        on_look: Callable[["Watch"], None],
        on_close: Callable[[Events], None],
    ) -> None:
        self.events: Events | None = None
        self._settings, self._cell_file = settings, cell_file
        self._on_look, self._on_close = on_look, on_close
        self._pid = os.getpid()
        self._undo, self._optimizer_hook = ExitStack(), ExitStack()
        self._marked = self._hooked = False
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="gpuprof-watch", daemon=True)
        self._warnings: dict[str, None] = {}

    @property
    def forked(self) -> bool:
        return os.getpid() != self._pid

    def start(self, interrupted: threading.Event | None = None) -> None:
        """Raises Refusal."""
        settings = self._settings
        if state.session:
            raise Refusal("a trace is already being recorded, and traces do not nest; end that one first")
        guard.give_way_to_other_tools()
        self._driver = guard.require_gpu()
        self._collector = guard.choose_collector(settings.collector, guard.require_cupti(self._driver.major))
        if library.is_built():
            library.load().gp_decline_injection()
        self._windows, self._schedule = (
            Windows(settings, self._cell_file, self._driver),
            Schedule(settings.budget),
        )
        self._host, self._process = Host(settings, self._cell_file, self._undo), identity.process_facts()
        self._began = time.monotonic_ns()
        self._origin_ns = self._began + clocks.offset_of(time.CLOCK_REALTIME)
        self._history = History(self._origin_ns, settings.max_buffer)
        self._turns = Turns(self._windows, self._schedule, self._history, self._began)
        self._host.follow_this_thread()
        self._hook_optimizers()
        state.watched_step = self._mark
        atexit.register(self.stop)
        self._thread.start()

    def stop(self, interrupted: threading.Event | None = None) -> None:
        if self.forked or not self._thread.ident:
            return
        self._stopping.set()
        self._host.let_go()
        self._thread.join()
        self._finish(interrupted or threading.Event())

    def _finish(self, interrupted: threading.Event) -> Events:
        with self._turns.lock, self._undo:
            if self.events is None:
                state.watched_step = None
                atexit.unregister(self.stop)
                self._optimizer_hook.close()
                self._turns.end(interrupted)
                self.events = self.so_far(ended=True)
            return self.events

    def so_far(self, ended: bool = False) -> Events:
        with self._turns.lock:
            windows, rest = self._history.windows(), self.outline(ended, with_steps=True)
        return assembled(windows, rest)

    def outline(self, ended: bool = False, with_steps: bool = False) -> Events:
        """The run and its curves, without the windows' events. It is cheap enough to draw again and again."""
        lacks_operators = self._settings.ops and not self._marked and self._history.kept.taken
        with self._turns.lock:
            return Events.of(
                runs=(self._history.run(self._turns.now(), self._schedule.spent_ns, ended, with_steps),),
                counters=self._history.counters(),
                processes=(self._process.process(),),
                origin_ns=self._origin_ns,
                provenance=Provenance(collector=self._collector),
                warnings=(*self._warnings, *self._turns.warnings(), *[_NO_OPERATORS] * bool(lacks_operators)),
            )

    def latest_window(self) -> Events | None:
        return latest.events if (latest := self._history.kept.latest) else None

    def _mark(self) -> None:
        """gp.step() overrules the optimizer, yet comes after it."""
        if not self._marked:
            with self._turns.lock:
                self._marked = self._windows.may_emit_operators = True
                self._optimizer_hook.close()
                if self._turns.taken:
                    self._turns.count_anew()
        self._step()

    def _optimizer_stepped(self) -> None:
        if not self._marked and state.watched_step:
            self._step()

    def _step(self) -> None:
        if not self._turns.taken:
            self._host.follow_this_thread()
        self._turns.step()

    def _hook_optimizers(self) -> None:
        """The watched code may itself be what imports torch."""
        if not (self._hooked or self._marked) and torch_hooks.imported_torch():
            self._hooked = True
            torch_hooks.after_optimizer_steps(self._optimizer_hook, self._optimizer_stepped)

    def _run(self) -> None:
        try:
            with ExitStack() as undo:
                is_over = self._look_on(Signals(self._host, self._driver, self._began, undo))
            if is_over:
                self._on_close(self._finish(threading.Event()))
        except Exception as error:
            self._warnings[
                f"From {format_clock(self._turns.now())} on, only steps were timed: {error!r}."
            ] = None

    def _look_on(self, signals: Signals) -> bool:
        """Whether it ended because its time was up."""
        while not self._stopping.is_set():
            look = signals.look(self._stopping)
            with self._turns.lock:
                self._warnings |= dict.fromkeys(signals.warnings)
                self._history.add_look(look)
                self._turns.keep_up(look.end - look.start)
                self._hook_optimizers()
                # Only the code's own thread can close a window and detach.
                if look.end >= (self._settings.duration_ns or math.inf) and not self._windows.is_open:
                    return True
            # A rank is known only between init_process_group and destroy_process_group.
            if self._process.rank is None and identity.rank_facts().rank is not None:
                self._process = identity.process_facts()
            self._on_look(self)
        return False
