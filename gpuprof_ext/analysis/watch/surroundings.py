"""The last minute of samples and signals, against which a slow stretch is explained."""

import math
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import replace
from statistics import median
from typing import NamedTuple

from ...model.beyond.run import Growth, Site, Stretch, Vitals

_RECENT_SAMPLES, _USUAL_SAMPLES = 2400, 10_000
_RECENT_READINGS = 240
_MOST_LINES = 4
# Of the time that a stretch lost.
_TELLING_SHARE, _MAIN_SHARE = 0.1, 0.6
# A line's share of the samples must grow by this part of itself, and by so many standard deviations.
_LEAST_GROWTH, _BEYOND_CHANCE = 0.3, 4.5
# A new cause is a minor part of a usual step and a major one of a slow step. Long batches swell every line.
_MINOR_LINE, _MAJOR_LINE, _NEW_SHARE = 0.1, 0.25, 0.4
_SAMPLE_NS = 25 * 10**6
_SLOWER_CLOCK = 0.92
# NVML's figures, and our own readings of them, are up to this old.
_LAG_NS = 10**9
_LONGEST_LOOK_NS = 650 * 10**6


class Look(NamedTuple):
    """What was seen in a short while."""

    start: int
    end: int
    samples: list[tuple[int, Site]]
    collecting_ns: int
    vitals: dict[int, Vitals]  # by device, at its end


class Surroundings:
    def __init__(self) -> None:
        self._times: list[int] = []
        self._sites: list[Site] = []
        self._usual: Counter[tuple[str, int]] = Counter()
        self._collecting: deque[tuple[int, int]] = deque(maxlen=_RECENT_READINGS)
        self._readings: deque[tuple[int, Vitals]] = deque(maxlen=_RECENT_READINGS)
        self._usual_readings: deque[Vitals] = deque(maxlen=_RECENT_READINGS)

    def add(self, look: Look) -> None:
        for time, site in look.samples:
            self._times.append(time)
            self._sites.append(site)
        if len(self._times) > 2 * _RECENT_SAMPLES:
            del self._times[:_RECENT_SAMPLES], self._sites[:_RECENT_SAMPLES]
        if look.collecting_ns:
            self._collecting.append((look.end, look.collecting_ns))
        self._readings.extend((look.end, vitals) for vitals in look.vitals.values())

    def note_usual(self, start: int, end: int) -> None:
        self._usual.update(site[:2] for site in self._between(start, end))
        if self._usual.total() > _USUAL_SAMPLES:
            self._usual = Counter({line: count // 2 for line, count in self._usual.items() if count > 1})
        self._usual_readings.extend(vitals for time, vitals in self._readings if start <= time < end)

    def _between(self, start: int, end: int) -> list[Site]:
        return self._sites[bisect_left(self._times, start) : bisect_left(self._times, end)]

    def explain(self, stretch: Stretch) -> Stretch:
        start, end = stretch.start_ns, stretch.end_ns
        collecting = sum(ns for time, ns in self._collecting if start < time < end + _LONGEST_LOOK_NS)
        stretch = replace(stretch, host=self._host(stretch), collecting_ns=min(collecting, stretch.lost_ns))
        readings = [vitals for time, vitals in self._readings if start < time < end + _LAG_NS]
        clock, usual = _clock(readings), _clock(self._usual_readings)
        # A busy GPU is at its power cap all day. That matters only if it costs the clock.
        reasons = {reason for vitals in readings for reason in vitals.throttled}
        slower = clock and usual and clock < _SLOWER_CLOCK * usual
        return replace(
            stretch, throttled=tuple(sorted(reasons) * bool(slower)), clock_hz=clock, usual_clock_hz=usual
        )

    def _host(self, stretch: Stretch) -> tuple[Growth, ...]:
        sites = Counter(self._between(stretch.start_ns, stretch.end_ns))
        lines: Counter[tuple[str, int]] = Counter()
        commonest: dict[tuple[str, int], Site] = {}
        for site, count in sites.most_common():
            lines[site[:2]] += count
            commonest.setdefault(site[:2], site)
        usual_ns, slow_ns = (
            stretch.usual_ns / (self._usual.total() or 1),
            stretch.step_ns / (sites.total() or 1),
        )
        found = (
            Growth(round(self._usual[line] * usual_ns), round(count * slow_ns), commonest[line])
            for line, count in lines.items()
        )
        telling = (each for each in found if each.more_ns * stretch.steps > _TELLING_SHARE * stretch.lost_ns)
        return tuple(sorted(telling, key=lambda each: -each.more_ns)[:_MOST_LINES])


def concentrated(stretch: Stretch) -> bool:
    """Whether one line lost most of the time. When the whole host is slow, all lines grow alike."""
    if not stretch.host or (top := stretch.host[0]).more_ns * stretch.steps < _MAIN_SHARE * stretch.lost_ns:
        return False
    usual, slow = min(top.usual_ns / stretch.usual_ns, 1), top.slow_ns / stretch.step_ns
    samples = (stretch.end_ns - stretch.start_ns) / _SAMPLE_NS
    by_chance = math.sqrt(max(usual * (1 - usual), 0.01) / samples)
    return slow - usual >= max(_LEAST_GROWTH * usual, _BEYOND_CHANCE * by_chance)


def has_new_cause(stretch: Stretch) -> bool:
    """Whether much of the time went to something that usual steps hardly have."""
    new = (
        each
        for each in stretch.host
        if each.usual_ns < _MINOR_LINE * stretch.usual_ns and each.slow_ns > _MAJOR_LINE * stretch.step_ns
    )
    new_ns = max(sum(each.more_ns for each in new) * stretch.steps, stretch.collecting_ns)
    return bool(stretch.throttled) or new_ns >= _NEW_SHARE * stretch.lost_ns


def _clock(readings: Iterable[Vitals]) -> int | None:
    clocks = [vitals.clock_hz for vitals in readings if vitals.clock_hz]
    return round(median(clocks)) if clocks else None
