"""Exact peaks over a stretch of code, without changing the peaks that the user reads.

torch keeps one peak per device, which can be reset but not set. A window has to reset it. So while a peak
from before that reset still matters, torch's functions that read and reset peaks are wrapped: readers get the
higher of the two, and a reset by the user does not reach the open windows. Then the wrappers go.
They outlast the extension if need be, since nothing else knows those peaks.
"""

import functools
import sys
import threading
from collections.abc import Callable
from operator import getitem
from typing import Any

_Stats = dict[str, Any]
# The bytes that are allocated, active and reserved; their peaks; and the count of retries.
Reading = tuple[tuple[int, ...], tuple[int, ...], int]
_Peaks = dict[tuple[str, ...], int]  # by their keys in the nested statistics

# The second of each pair serves torch.accelerator, in the versions that have it.
_READERS = ("_cuda_memoryStats", "_accelerator_getDeviceStats")
_RESETTERS = ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats")

_lock = threading.RLock()
_originals: dict[str, Callable[[int], Any]] = {}
# By device: the peaks that the user would see, had no window reset them.
_earlier: dict[int, _Peaks] = {}
_windows: list["Window"] = []


class Window:
    """The peaks since `open`, whoever resets torch's meanwhile."""

    def __init__(self) -> None:
        self._before_reset: dict[int, tuple[int, ...]] = {}

    def open(self, devices: range) -> list[Reading]:
        """Returns each device's first reading, with the peaks from before."""
        with _lock:
            _wrap()
            self._stats = _originals[_READERS[0]]
            readings = []
            for device in devices:
                stats = self._stats(device)
                readings.append(_reading(stats))
                if past := _past_peaks(stats):
                    _note_reset(device)
                    earlier = _earlier.setdefault(device, {})
                    earlier |= {keys: peak for keys, peak in past.items() if peak > earlier.get(keys, 0)}
                    _originals[_RESETTERS[0]](device)
            _windows.append(self)
        return readings

    def read(self, device: int, last: bool = False) -> Reading:
        with _lock:
            stats = self._stats(device)
            reading = _reading(stats)
            if last:
                _add_earlier(device, stats)  # if they have been passed, the wrappers can go
            if before_reset := self._before_reset.get(device):
                return reading[0], tuple(map(max, reading[1], before_reset)), reading[2]
            return reading

    def close(self) -> None:
        with _lock:
            if self in _windows:
                _windows.remove(self)
            _unwrap_if_idle()


def _reading(stats: _Stats) -> Reading:
    """This runs between the user's lines, so it is spelled out."""
    allocated = stats["allocated_bytes"]["all"]
    active = stats["active_bytes"]["all"]
    reserved = stats["reserved_bytes"]["all"]
    return (
        (allocated["current"], active["current"], reserved["current"]),
        (allocated["peak"], active["peak"], reserved["peak"]),
        stats["num_alloc_retries"],
    )


def _past_peaks(stats: _Stats) -> _Peaks:
    """Those that a reset would lose."""
    found = {}
    groups: list[tuple[tuple[str, ...], _Stats]] = [((), stats)]
    for keys, group in groups:
        for key, stat in group.items():
            if type(stat) is not dict:
                continue
            if "peak" not in stat:
                groups.append(((*keys, key), stat))
            elif stat["peak"] > stat["current"]:
                found[(*keys, key)] = stat["peak"]
    return found


def _add_earlier(device: int, stats: _Stats) -> None:
    """Raise the peaks in the statistics, and forget those that have been passed."""
    earlier = _earlier.get(device, {})
    for keys, peak in list(earlier.items()):
        try:
            stat = functools.reduce(getitem, keys, stats)
        except KeyError:  # torch.accelerator may have fewer statistics
            continue
        if peak > stat["peak"]:
            stat["peak"] = peak
        else:
            del earlier[keys]
    if not earlier:
        _earlier.pop(device, None)


def _note_reset(device: int) -> None:
    for window in _windows:
        _, window._before_reset[device], _ = window.read(device)


def _read_for_user(original: Callable[[int], _Stats], device: int) -> _Stats:
    with _lock:
        stats = original(device)
        _add_earlier(device, stats)
        _unwrap_if_idle()
    return stats


def _reset_for_user(original: Callable[[int], None], device: int) -> None:
    with _lock:
        if sys.modules["torch"].cuda.is_initialized():
            _note_reset(device)
        original(device)
        _earlier.pop(device, None)
        _unwrap_if_idle()


def _wrap() -> None:
    core = sys.modules["torch"]._C
    for name in (*_READERS, *_RESETTERS):
        if name not in _originals and hasattr(core, name):
            _originals[name] = getattr(core, name)
            setattr(core, name, _wrapper(name, _originals[name]))


@functools.lru_cache(maxsize=len(_READERS + _RESETTERS))
def _wrapper(name: str, original: Callable[[int], Any]) -> Callable[[int], Any]:
    wrapper: Any = _read_for_user if name in _READERS else _reset_for_user
    return functools.update_wrapper(functools.partial(wrapper, original), original)


def _unwrap_if_idle() -> None:
    if not _windows and not _earlier:
        for name, original in list(_originals.items()):
            setattr(sys.modules["torch"]._C, name, original)
            del _originals[name]
