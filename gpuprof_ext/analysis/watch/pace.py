"""Finding slow stretches while the steps come."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from statistics import fmean, median
from typing import NamedTuple

import numpy as np

from ...model.beyond.run import Stretch
from ...model.intervals import Times
from .steps import Block, StepLog
from .surroundings import Surroundings, concentrated, has_new_cause
from .unevenness import Unevenness

_HISTORY, _LEAST_HISTORY, _USUAL_FROM = 240, 6, 48
_SLOW_BLOCK = 1.12
_CALM_BLOCKS = 2
# A block this fast refills the queue of launches that a wait had emptied, so that wait lost nothing.
_CATCHING_UP = 0.8
# A wait lies in one block, but chance can make those before it slow too.
_WAITS_BLOCKS = 3
_LEAST_LOST_NS = 300 * 10**6
# A shared host's own speed varies by a third. So a slowdown without a visible cause must be large, or last.
_LEAST_RATIO, _PLAIN_RATIO, _PLAIN_LOST_NS, _LASTING_NS = 1.15, 1.7, 10**9, 60 * 10**9
# Blocks with this share of a stretch's pace may be more of it.
_STILL_SLOW = 1 / 3
# After so many slow blocks, their pace is the usual one, if they are no stretch.
_UNTIL_USUAL = 12
# If they are, a step can be slow again within it.
_UNTIL_NESTED, _DEEPEST = 80, 2
# What creeps up on short blocks shows in long ones.
_LONG_BLOCK_NS = 10 * 10**9


class _Chain(NamedTuple):
    """Slow blocks in a row. It keeps their number and not the blocks, since it may go on for hours."""

    first: int
    stop: int
    blocks: int
    lost_ns: float


class Pace:
    """Compares each block with the usual ones before it."""

    def __init__(self, log: StepLog, around: Surroundings, depth: int = 0) -> None:
        self._log, self._around, self._depth = log, around, depth
        self.usual_ns = 0.0
        self._paces: deque[Block] = deque(maxlen=_USUAL_FROM)
        self._strays: deque[float] = deque(maxlen=_HISTORY)
        self._unevenness = Unevenness()
        self._chain: _Chain | None = None
        self._recent: deque[Block] = deque(maxlen=_UNTIL_USUAL)
        self._calm: list[Block] = []
        # The most that a refilled queue has made up for.
        self._most_made_up_ns = 0.0
        self._within: Pace | None = None
        # The blocks that proved normal, until they are taken from here.
        self.normal: deque[Block] = deque(maxlen=_HISTORY)
        # What the chain was when it was last judged.
        self.current: Stretch | None = None

    def take(self, block: Block) -> Iterator[Stretch]:
        """Gives the stretches that this block ends."""
        self._unevenness.take(block)
        if self._within:
            yield from self._within.take(block)
        if len(self._paces) >= _LEAST_HISTORY and block.pace > _SLOW_BLOCK * self.usual_ns:
            yield from self._lengthen([*self._calm, block])
        elif not self._chain:
            self._learn([block])
        else:
            self._calm.append(block)
            if len(self._calm) >= _CALM_BLOCKS:
                yield from self._end()

    def under_way(self) -> list[Stretch]:
        """Those that have not ended yet."""
        return [*filter(None, [self._stretch()]), *(self._within.under_way() if self._within else ())]

    def _lengthen(self, blocks: list[Block]) -> Iterator[Stretch]:
        first, _, count, lost = self._chain or _Chain(blocks[0].first, 0, 0, 0)
        lost += sum(block.ns - self.usual_ns * block.steps for block in blocks)
        self._chain = chain = _Chain(first, blocks[-1].first + blocks[-1].steps, count + len(blocks), lost)
        self._recent.extend(blocks)
        self._calm = []
        # Judging takes longer as the chain grows.
        if chain.blocks % (1 + chain.blocks // _UNTIL_NESTED):
            return
        self.current = found = self._stretch()
        if not found and chain.blocks >= _UNTIL_USUAL and not self._is_undecided(chain):
            yield from self._end(as_usual=True)
        elif found and self._is_over(found):
            yield from self._end()
        elif chain.blocks >= _UNTIL_NESTED and not self._within and self._depth < _DEEPEST:
            self._within = Pace(self._log, self._around, self._depth + 1)
            for block in self._recent:
                self._within._unevenness.take(block)
            self._within._learn(list(self._recent))

    def _is_over(self, stretch: Stretch) -> bool:
        """Slowish blocks can follow it. But in an uneven loop, some of its own are also less slow."""
        after = [each.pace for each in self._recent if each.first >= stretch.first_step + stretch.steps]
        goes_on_ns = max(_PLAIN_RATIO * self.usual_ns, _STILL_SLOW * stretch.step_ns)
        return len(after) > _CALM_BLOCKS and fmean(after) < goes_on_ns

    def _end(self, as_usual: bool = False) -> Iterator[Stretch]:
        found = self.under_way()
        if as_usual:
            self._paces.clear()
        if not found:
            self._most_made_up_ns = max(self._most_made_up_ns, self._made_up_ns())
            self._learn(list(self._recent))
        elif len(self._recent) == 1:
            # What comes back all the time is this loop's way, as a longer step after some short ones is.
            self._strays.append(found[0].lost_ns)
        self._learn(self._calm)
        self._chain, self._calm, self._within, self.current = None, [], None, None
        self._recent.clear()
        yield from found

    def _learn(self, blocks: list[Block]) -> None:
        self._paces.extend(blocks)
        self.normal.extend(blocks)
        untraced = [block.pace for block in self._paces if not block.traced]
        paces = [block.pace for block in self._paces] or [self.usual_ns]
        # Tracing only slows. Early on, the few untraced blocks may be those of the set-up.
        self.usual_ns = min(median(untraced or paces), median(paces))
        # Until then a slow first step can pass for the usual one, and all others for noise.
        if len(self._paces) >= _LEAST_HISTORY:
            unjudged = blocks if self._strays else self._paces
            self._strays.extend(abs(block.ns - self.usual_ns * block.steps) for block in unjudged)

    def _noise_ns(self) -> float:
        """By how much one block in ten strays, if such blocks still come. Those of the set-up do not."""
        strays = list(self._strays)
        of_late = strays[-max(len(strays) // 2, _LEAST_HISTORY) :]
        return min(sorted(strays)[int(0.9 * (len(strays) - 1))], max(of_late))

    def _made_up_ns(self) -> float:
        usual = self.usual_ns
        return sum(usual * each.steps - each.ns for each in self._calm if each.pace < _CATCHING_UP * usual)

    def _stretch(self) -> Stretch | None:
        return next(filter(self._is_beyond_chance, self._candidates()), None)

    def _is_beyond_chance(self, stretch: Stretch) -> bool:
        return has_new_cause(stretch) or not self._unevenness.accounts_for(stretch, self._paces)

    def _is_undecided(self, chain: _Chain) -> bool:
        """What only chance excuses gets longer to prove itself."""
        return chain.blocks < _USUAL_FROM and any(self._candidates())

    def _candidates(self) -> Iterator[Stretch]:
        if not (chain := self._chain):
            return
        usual, lost = self.usual_ns, chain.lost_ns - self._made_up_ns()
        least = max(_LEAST_LOST_NS, usual)
        # A run can end with one of its usual waits, before the queue fills again.
        may_be_a_wait = chain.blocks <= _WAITS_BLOCKS and len(self._calm) < _CALM_BLOCKS
        excused = self._most_made_up_ns * may_be_a_wait
        if min(lost, chain.lost_ns - excused) < least or chain.stop <= self._log.first_listed:
            return
        first = max(chain.first, self._log.first_listed)
        times = self._log.times(first, chain.stop)[0]
        # Its blocks hold normal steps too, and a step that stood still may lie among slowish ones.
        levels = (usual + times.mean()) / 2, max(2 * usual, 1.5 * float(np.median(times)))
        wide, narrow = (_worst_run(times, usual, level) for level in levels)
        for begin, stop, part in [narrow] * (narrow[2] > 0.6 * wide[2]) + [wide, narrow]:
            blocks = max(chain.blocks * (stop - begin) / len(times), 1)
            if (part := min(part, lost)) >= max(least, 2 * self._noise_ns() * math.sqrt(blocks)):
                stretch = self._described(first + begin, stop - begin, part)
                if _is_notable(stretch):
                    yield stretch

    def _described(self, first: int, steps: int, lost_ns: float) -> Stretch:
        start, end = self._log.end_of(first - 1), self._log.end_of(first + steps - 1)
        return self._around.explain(
            Stretch(first, steps, start, end, round(self.usual_ns) or 1, round(lost_ns))
        )


class Paces:
    """Sudden slowdowns among short blocks, and creeping ones among long blocks of the normal short ones."""

    def __init__(self, log: StepLog, around: Surroundings) -> None:
        self._around = around
        self._sudden, self._creeping = Pace(log, around), Pace(log, around, _DEEPEST)
        self._long: Block | None = None

    @property
    def usual_ns(self) -> float:
        """Of late."""
        return self._sudden.usual_ns

    @property
    def overall_ns(self) -> float:
        return self._creeping.usual_ns or self.usual_ns

    @property
    def current(self) -> Stretch | None:
        return self._sudden.current or next(_lasting(filter(None, [self._creeping.current])), None)

    def take(self, block: Block) -> Iterator[Stretch]:
        yield from self._sudden.take(block)
        while self._sudden.normal:
            short, long = self._sudden.normal.popleft(), self._long
            self._around.note_usual(short.start, short.end)
            self._long = long = (
                short._replace(traced=False)
                if not long
                else long._replace(steps=long.steps + short.steps, end=short.end, ns=long.ns + short.ns)
            )
            if long.ns >= _LONG_BLOCK_NS:
                self._long = None
                yield from _lasting(self._creeping.take(long))

    def under_way(self) -> list[Stretch]:
        return [*self._sudden.under_way(), *_lasting(self._creeping.under_way())]


def _lasting(stretches: Iterable[Stretch]) -> Iterator[Stretch]:
    return (each for each in stretches if each.end_ns - each.start_ns > _LASTING_NS)


def _worst_run(times: Times, usual_ns: float, level: float) -> tuple[int, int, float]:
    """The consecutive steps that lie most above a level, and the time that they lost."""
    above = np.append(0, np.cumsum(times - level))
    stop = int((above - np.minimum.accumulate(above)).argmax())
    begin = int(above[: stop + 1].argmin())
    return begin, stop, float(times[begin:stop].sum() - usual_ns * (stop - begin))


def _is_notable(stretch: Stretch) -> bool:
    ratio = stretch.step_ns / stretch.usual_ns
    has_cause = (
        concentrated(stretch) or bool(stretch.throttled) or 2 * stretch.collecting_ns > stretch.lost_ns
    )
    if has_cause or stretch.end_ns - stretch.start_ns > _LASTING_NS:
        return ratio >= _LEAST_RATIO
    return ratio >= 3 or (ratio >= _PLAIN_RATIO and stretch.lost_ns >= _PLAIN_LOST_NS)
