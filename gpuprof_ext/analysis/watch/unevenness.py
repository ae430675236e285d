"""Whether a loop's own unevenness, as from batches of many lengths, can account for some slow steps."""

import math
from collections import deque
from collections.abc import Collection
from statistics import NormalDist, fmean

import numpy as np

from ...model.beyond.run import Stretch
from .steps import Block

_HISTORY = 240
# How far below this share of the usual pace a block gets says nothing of how slow one can be.
_SHORTEST = 0.5
# The largest changes are left out: at least those from the first step, into the stretch and out of it.
_QUANTILE, _LEAST_LEFT_OUT = 0.9, 3
_DEVIATIONS_AT_QUANTILE = math.sqrt(2) * NormalDist().inv_cdf((1 + _QUANTILE) / 2)
# In standard deviations. Few changes are a poor measure, so the second is added, divided by their number.
_BEYOND_CHANCE, _FOR_FEW = 4.5, 30
# However uneven the loop, this many times its usual pace is worth a report.
_MOST_BY_CHANCE = 8


class Unevenness:
    """Measured from each block to the next, slow or not, which a lasting slowdown changes only twice.

    A measure of the normal blocks alone would confirm itself: after a calm start, all others would be slow.
    """

    def __init__(self) -> None:
        self._paces: deque[float] = deque(maxlen=_HISTORY)

    def take(self, block: Block) -> None:
        self._paces.append(block.pace)

    def accounts_for(self, stretch: Stretch, usual: Collection[Block]) -> bool:
        # A median jumps between a few lengths of batch, and a plain mean follows a slow first step.
        ends = max(len(usual) // 12, 1)
        kept = sorted(usual, key=lambda block: block.pace)[ends:-ends]
        pace, steps = max(fmean(block.pace for block in kept), 1), fmean(block.steps for block in kept)
        # Longer inputs multiply a step's time, so it is ratios that count.
        changes = np.sort(np.abs(np.diff(np.log(np.maximum(self._paces, _SHORTEST * pace)))))
        left_out = max(math.ceil((1 - _QUANTILE) * len(changes)), _LEAST_LEFT_OUT)
        deviation = changes[-1 - left_out] / _DEVIATIONS_AT_QUANTILE
        blocks = max(stretch.steps / steps, 1)
        ratio = 1 + (stretch.step_ns / pace - 1) * stretch.steps / (blocks * steps)
        by_chance = deviation * math.sqrt(1 / blocks + 1 / len(usual))
        return ratio < min(math.exp((_BEYOND_CHANCE + _FOR_FEW / len(changes)) * by_chance), _MOST_BY_CHANCE)
