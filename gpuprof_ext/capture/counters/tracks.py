"""From samples to counters. The latest samples are kept as they came, and older ones ever more coarsely."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ...model import chip
from ...model.combine import counter_between
from ...model.events import Counter, Mask
from .pump import Piece

FINE_SAMPLES = 16_000
# Each measure is the sum of some metrics, times a scale, in whole steps. Finer ones would only store noise.
# Up to its last figure, the GPU only does its housekeeping, and sends the samples.
_MEASURES = {
    chip.TENSOR: (("tensor",), 0.01, 2**-10, np.inf),
    chip.DRAM: (("dram_read", "dram_write"), 0.01, 2**-10, 0.005),
    chip.ACTIVE: (("active",), 0.01, 2**-10, 2**-11),
    chip.ISSUED: (("issued",), 0.01, 2**-10, np.inf),
    chip.PCIE_IN: (("pcie_in",), 1, 2.5e8, 1e9),
    chip.PCIE_OUT: (("pcie_out",), 1, 2.5e8, 1e9),
    chip.CLOCK: (("clock",), 1, 3e7, np.inf),
}
# A row for each of these, and then for each measure. Times count from the first sample.
_Samples = NDArray[np.float64]
_START, _END, _INTERVAL, _VALUES = range(4)


class Tracks:
    """Of one GPU, with about `room` samples at most. A stretch in which it did nothing counts as one."""

    def __init__(self, metrics: Sequence[str], room: int) -> None:
        self._measures = [each for each, (keys, *_) in _MEASURES.items() if set(keys) <= set(metrics)]
        known = [_MEASURES[each] for each in self._measures]
        self._weights = np.array([[scale * (key in keys) for key in metrics] for keys, scale, *_ in known])
        self._steps, self._quiet = np.array([each[2:] for each in known]).T[:, :, None]
        self._fine = max(min(2 * room // 3, FINE_SAMPLES), 16)
        self.clear()

    def clear(self) -> None:
        self._older, self._latest = np.zeros((_VALUES + len(self._measures), 0)), list[_Samples]()
        self._first = self._width = 0
        self.restart()

    def restart(self) -> None:
        """Before the samples of a new sampler."""
        self._interval = self._began = self._reached = self.lost_ns = 0

    @property
    def elapsed_ns(self) -> int:
        return self._reached - self._began

    def add(self, piece: Piece) -> None:
        times, values = piece
        if len(times) and not self._began:
            # A sampler's first sample has counted since long before its start.
            self._began = self._reached = int(times[0, 1])
            self._first, times, values = self._first or self._began, times[1:], values[1:]
        if not len(times):
            return
        lengths = times[:, 1] - times[:, 0]
        self._interval = self._interval or int(np.median(lengths))
        self.lost_ns += int(times[-1, 1] - self._reached - lengths.sum())
        self._reached = int(times[-1, 1])
        # Not a product of matrices, which would wake the threads of numpy's BLAS.
        measured = np.einsum("mk,sk->ms", self._weights, np.nan_to_num(values, posinf=0, neginf=0))
        samples = np.vstack([times.T - self._first, np.full(len(times), self._interval), measured])
        if self._latest:
            samples = np.hstack([self._latest[-1][:, -1:], samples])
            self._latest[-1] = self._latest[-1][:, :-1]
        quiet = (samples[_VALUES:] <= self._quiet).all(axis=0)
        self._latest = [
            each for each in (*self._latest, _joined(samples, quiet[1:] & quiet[:-1])) if each.size
        ]
        if sum(each.shape[1] for each in self._latest) > 1.25 * self._fine:
            self._coarsen()

    def _coarsen(self) -> None:
        latest = np.hstack(self._latest)
        older, self._latest = (
            np.hstack([self._older, latest[:, : -self._fine]]),
            [latest[:, -self._fine :].copy()],
        )
        self._width = self._width or self._interval
        while True:
            bins = (older[_START] + self._interval / 2) // self._width
            is_short = older[_END] - older[_START] <= self._width
            older = _joined(older, (np.diff(bins) == 0) & is_short[1:] & is_short[:-1])
            older[_INTERVAL] = np.maximum(older[_INTERVAL], self._width)
            # What lies between two gaps cannot be joined any further.
            if older.shape[1] <= self._fine // 2 or self._width > older[_END, -1]:
                break
            self._width *= 2
        self._older = older

    def counters(self, device: int, origin: int, span_ns: int) -> Iterator[Counter]:
        """From `origin`, on the monotonic clock."""
        samples = np.hstack([self._older, *self._latest])
        start, end = samples[:_INTERVAL].astype(np.int64) + (self._first - origin)
        if not ((start < span_ns) & (end > 0)).any():
            return
        values = np.round(samples[_VALUES:] / self._steps) * self._steps
        series = {each: (start, own) for each, own in zip(self._measures, values, strict=True)}
        breaks = np.flatnonzero(np.append(start[1:] > end[:-1], True)) + 1
        series[chip.INTERVAL] = (
            np.insert(start, breaks, end[breaks - 1]),
            np.insert(samples[_INTERVAL], breaks, 0),
        )
        for measure, (time, value) in series.items():
            new = (np.diff(value, prepend=-1) != 0) | (measure is chip.ACTIVE)
            whole = Counter(measure.name, 0, device, time[new], value[new], measure.unit, measure.track)
            own = counter_between(whole, 0, span_ns)
            if measure is chip.INTERVAL and own.value[-1]:
                own = replace(own, time=np.append(own.time, span_ns), value=np.append(own.value, 0))
            yield own


def _joined(samples: _Samples, with_next: Mask) -> _Samples:
    """Chosen neighbours become one sample with their mean, unless a gap lies between them."""
    first = np.flatnonzero(np.append(True, ~with_next | (samples[_START, 1:] > samples[_END, :-1])))
    lengths, joined = np.maximum(samples[_END] - samples[_START], 1), samples[:, first]
    joined[_END] = np.maximum.reduceat(samples[_END], first)
    joined[_VALUES:] = np.add.reduceat(samples[_VALUES:] * lengths, first, 1) / np.add.reduceat(
        lengths, first
    )
    return joined
