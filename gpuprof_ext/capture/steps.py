"""Counting steps, and opening and closing the window at them."""

import threading
import time
from bisect import bisect_left, bisect_right
from collections.abc import Callable

from ..model.units import counted
from .decode.facts import Facts
from .folding.pieces import room_for
from .settings import Settings

# gp.step() overrules the optimizer, yet comes after it. So the optimizer closes no window sooner than this;
# the decoder cuts off the surplus.
_OPTIMIZER_PATIENCE = 16
_BYTES_A_STEP = 256


class _Series:
    """The steps from one source."""

    def __init__(self, begins: int | None) -> None:
        self.seen = 0
        # Steps before the recording. They count only where the window waits for a multiple.
        self.earlier = 0
        self.thread = 0
        # The start of the first step in the window, then the end of each.
        self.bounds = [] if begins is None else [begins]
        # The steps in the window that were folded into totals, and so left `bounds`.
        self.folded = 0


class Steps:
    def __init__(self, settings: Settings, arm: Callable[[], None], close: Callable[[], None]) -> None:
        self._settings, self._arm, self._close = settings, arm, close
        self._warm_at = time.monotonic_ns() + settings.warmup_ns
        begins = None if settings.opens_at_step else time.monotonic_ns()
        self._marked, self._optimized = _Series(begins), _Series(begins)
        self._counting = self._closed = False
        # The number of the first step, where earlier ones were counted elsewhere.
        self.first = 0

    def begin(self) -> None:
        """Once the collector has started. Before that, another thread's step would find no window to open."""
        self._counting = True

    def begin_now(self) -> None:
        """Setting the recording up is no part of the first step."""
        for series in (self._marked, self._optimized):
            if series.bounds and not series.seen:
                series.bounds[0] = time.monotonic_ns()

    def mark(self, taken: int) -> None:
        """`taken` is the number of steps since the process began, with this one."""
        if self._settings.profile_start_iteration_roundup > 1:
            self._marked.earlier = taken - self._marked.seen - 1
        self._count(self._marked, patience=0)

    def optimizer_stepped(self) -> None:
        if not self._marked.seen:
            self._count(self._optimized, _OPTIMIZER_PATIENCE)

    def _count(self, series: _Series, patience: int) -> None:
        if not self._counting:
            return
        settings = self._settings
        series.seen += 1
        series.thread = threading.get_native_id()
        if not series.bounds:
            if series.seen < settings.warmup_steps or time.monotonic_ns() < self._warm_at:
                return
            if (series.earlier + series.seen) % settings.profile_start_iteration_roundup:
                return
            self._arm()
        if len(series.bounds) * _BYTES_A_STEP < room_for(settings.max_buffer):
            series.bounds.append(time.monotonic_ns())
        if (
            settings.iterations
            and series.folded + len(series.bounds) > settings.iterations
            and series.seen >= patience
            # Another thread's later step could get there only when the next trace has begun.
            and not self._closed
        ):
            self._closed = True
            self._close()

    def forget_before(self, cut: int) -> None:
        """The step in which the cut lies then begins there."""
        for series in (self._marked, self._optimized):
            if passed := bisect_right(series.bounds, cut):
                series.bounds[:passed] = [cut]
                series.folded += passed - 1

    def facts_until(self, time: int) -> Facts:
        """For a piece of the window, with the part of a step that is under way at its end."""
        facts = self.facts()
        series = self._marked if self._marked.seen else self._optimized
        if series.seen and facts.not_after is None:
            facts.step_bounds = [*series.bounds[: bisect_left(series.bounds, time)], time]
        facts.warnings = []
        return facts

    def facts(self) -> Facts:
        """The steps, and the part of the window that they ask for."""
        settings = self._settings
        series = self._marked if self._marked.seen else self._optimized
        bounds = series.bounds[: settings.iterations + 1 - series.folded if settings.iterations else None]
        whole = series.folded + max(len(bounds) - 1, 0)
        warmed_up = series.earlier + series.seen - len(series.bounds) - series.folded + 1
        facts = Facts(
            step_bounds=bounds if whole else [],
            step_thread=series.thread,
            # A warm-up that only counts time ends in the middle of a step.
            first_step_begins_window=settings.opens_at_step or not settings.warmup_ns,
            first_step=self.first + series.folded + warmed_up * settings.opens_at_step,
            no_step_came=settings.counts_steps and not series.seen,
            not_before=bounds[0] if settings.opens_at_step and bounds else 0,
            not_after=bounds[-1] if whole == settings.iterations else None,
        )
        if facts.no_step_came:
            outcome = "the window never opened" if settings.opens_at_step else "--iterations closed no window"
            facts.warnings = [f"No step came, so {outcome}. Call gp.step() at the end of each iteration."]
        elif series.seen < settings.warmup_steps:
            facts.warnings = [
                f"The code took {counted(series.seen, 'step')}, and --warmup {settings.warmup_steps} counts "
                "steps. For a time, give a unit, as in --warmup 2s."
            ]
        elif settings.iterations and whole < settings.iterations:
            facts.warnings = [
                f"The window holds {counted(whole, 'whole step')}, not the {settings.iterations} asked for."
            ]
        elif settings.profile_start_iteration_roundup > 1 and series is self._optimized:
            facts.warnings = [
                "An optimizer's steps are counted only from the attach, so ranks may have traced "
                "different ones. Call gp.step() at the end of each iteration."
            ]
        return facts
