"""How far the system's other clocks are ahead of the monotonic one, on which recordings are made."""

import time


def offset_of(clock: int) -> int:
    """The quickest of a few tries counts: a thread can be suspended between two readings."""
    readings = [(time.monotonic_ns(), time.clock_gettime_ns(clock), time.monotonic_ns()) for _ in range(4)]
    before, reading, after = min(readings, key=lambda times: times[2] - times[0])
    return reading - (before + after) // 2
