"""At which steps windows open.

Every number is a power of two, and a window begins at a multiple of it. A job's ranks step at one pace, so
they choose the same steps without a word to each other. One whose windows cost more takes every other.
"""

import math
from collections import deque
from statistics import median_low

# After a compilation, and the first steps' other set-up.
FIRST_WINDOW, _FIRST_STEPS = 5, 2
_WINDOW_NS, _MOST_STEPS = 60 * 10**6, 16
# A cheaper window counts as this, so that small differences do not part the ranks.
_LEAST_COST_NS = 60 * 10**6
_DEFAULT_BUDGET = 0.01
# The rest is for the samples, the chart, the export and the windows in slow stretches.
_FOR_WINDOWS = 0.4
_FOR_SLOW_WINDOWS, _FREE_SLOW_WINDOWS = 0.2, 3
# Only a few are kept, so a long run needs them less and less often.
_THINNING = 32
_AGREEING_NS = 150 * 10**6


class Schedule:
    def __init__(self, budget: float) -> None:
        self._budget = budget
        self._costs: deque[int] = deque(maxlen=5)
        self.spent_ns = 0
        self._slow_windows = 0
        self._last: int | None = None  # the step at which the last window began

    def note(self, first_step: int | None, cost_ns: int, slow: bool) -> None:
        self._costs.append(cost_ns)
        self.spent_ns += cost_ns
        self._slow_windows += slow
        # Only some ranks may have seen a slow stretch.
        self._last = first_step if not slow or self._last is None else self._last

    def restart(self) -> None:
        self._last = None

    @property
    def _cost_ns(self) -> float:
        least = _LEAST_COST_NS if self._budget <= _DEFAULT_BUDGET else 0
        return max(median_low(self._costs or [0]), least)

    @property
    def pause_ns(self) -> float:
        """The time that pays for a window."""
        share = max(self._budget * _FOR_WINDOWS, 2 * self._budget - 1)
        return self._cost_ns * (1 / share - 1)

    def regular(self, taken: int, usual_ns: float) -> int | None:
        """The first step of the next window, given the steps so far. None until the pace is known."""
        if self._last is None:
            return max(FIRST_WINDOW, taken + 1)
        if not usual_ns:
            return None
        thinned = self._last / _THINNING * (self._budget <= _DEFAULT_BUDGET)
        spacing = max(_power_of_two(max(self.pause_ns / usual_ns, thinned)), 2 * self.length(usual_ns))
        return _multiple_after(max(taken, self._last + spacing // 2 - 1), spacing)

    def for_slowdown(self, taken: int, step_ns: float, elapsed_ns: int) -> int | None:
        """None if the budget has no room."""
        affordable = _FREE_SLOW_WINDOWS + elapsed_ns * self._budget * _FOR_SLOW_WINDOWS / (self._cost_ns or 1)
        if self._slow_windows >= affordable:
            return None
        return _multiple_after(taken, _power_of_two(_AGREEING_NS / step_ns))

    @staticmethod
    def length(usual_ns: float) -> int:
        """A window's steps. Two show what lies between steps."""
        return min(max(_power_of_two(_WINDOW_NS / usual_ns), 2), _MOST_STEPS) if usual_ns else _FIRST_STEPS


def _power_of_two(at_least: float) -> int:
    return 1 << math.ceil(math.log2(max(at_least, 1)))


def _multiple_after(step: int, spacing: int) -> int:
    return (step // spacing + 1) * spacing
