"""Exact peaks over a stretch of code, without changing the peaks that the user reads.

torch keeps one peak per device, which can be reset but not set. A window has to reset it. So while a peak
from before that reset still matters, torch's functions that read and reset peaks are wrapped: readers get the
higher of the two, and a reset by the user does not reach the open windows. Then the wrappers go.
"""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

Stats = dict[str, Any]
Path = tuple[str, ...]

# The second of each pair serves torch.accelerator, in the versions that have it.
_READERS = ("_cuda_memoryStats", "_accelerator_getDeviceStats")
_RESETTERS = ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats")
WATCHED = ("allocated_bytes", "active_bytes", "reserved_bytes")

_lock = threading.RLock()
_originals: dict[str, Callable[[int], Any]] = {}
# By device: the peaks that the user would see, had no window reset them.
_earlier: dict[int, dict[Path, int]] = {}
_windows: list["Window"] = []


class Window:
    """The peaks since `open`, whoever resets torch's meanwhile."""

    def __init__(self) -> None:
        self._before_reset: dict[tuple[int, str], int] = {}

    def open(self, devices: range) -> None:
        with _lock:
            _wrap()
            for device in devices:
                stats = _original(_READERS[0])(device)
                if any(stat["peak"] > stat["current"] for _, stat in _each_stat(stats)):
                    _note_reset(device, stats)
                    _add_earlier(device, stats)
                    _earlier[device] = {path: stat["peak"] for path, stat in _each_stat(stats)}
                    _original(_RESETTERS[0])(device)
            _windows.append(self)

    def read(self, device: int) -> Stats:
        """torch's statistics, with this window's peak in each of the `WATCHED` totals."""
        with _lock:
            stats: Stats = _original(_READERS[0])(device)
            self._take_in(device, stats)
            for name in WATCHED:
                stats[name]["all"]["peak"] = self._before_reset[device, name]
        return stats

    def close(self) -> None:
        with _lock:
            if self in _windows:
                _windows.remove(self)
            for device in list(_earlier):
                _add_earlier(device, _original(_READERS[0])(device))
            _unwrap_if_idle()

    def _take_in(self, device: int, stats: Stats) -> None:
        for name in WATCHED:
            peak = stats[name]["all"]["peak"]
            self._before_reset[device, name] = max(peak, self._before_reset.get((device, name), 0))


def forget_earlier_peaks() -> None:
    """Leave torch as it was found. Its peaks then count from the last measurement's start."""
    with _lock:
        _earlier.clear()
        _unwrap_if_idle()


def _each_stat(stats: Stats, path: Path = ()) -> Iterator[tuple[Path, Stats]]:
    if "peak" in stats:
        yield path, stats
        return
    for name, value in stats.items():
        if isinstance(value, dict):
            yield from _each_stat(value, (*path, name))


def _add_earlier(device: int, stats: Stats) -> None:
    earlier = _earlier.get(device, {})
    for path, stat in _each_stat(stats):
        if earlier.get(path, 0) > stat["peak"]:
            stat["peak"] = earlier[path]
        else:
            earlier.pop(path, None)
    if not earlier:
        _earlier.pop(device, None)


def _note_reset(device: int, stats: Stats) -> None:
    for window in _windows:
        window._take_in(device, stats)


def _read_for_user(original: Callable[[int], Stats], device: int) -> Stats:
    with _lock:
        stats = original(device)
        _add_earlier(device, stats)
        _unwrap_if_idle()
    return stats


def _reset_for_user(original: Callable[[int], None], device: int) -> None:
    with _lock:
        if _windows and sys.modules["torch"].cuda.is_initialized():
            _note_reset(device, _original(_READERS[0])(device))
        original(device)
        _earlier.pop(device, None)
        _unwrap_if_idle()


def _original(name: str) -> Any:
    return _originals.get(name) or getattr(sys.modules["torch"]._C, name)


def _wrap() -> None:
    core = sys.modules["torch"]._C
    for name in (*_READERS, *_RESETTERS):
        if name not in _originals and hasattr(core, name):
            original = _originals[name] = getattr(core, name)
            wrapper: Any = _read_for_user if name in _READERS else _reset_for_user
            setattr(core, name, functools.update_wrapper(functools.partial(wrapper, original), original))


def _unwrap_if_idle() -> None:
    if not _windows and not _earlier:
        for name, original in list(_originals.items()):
            setattr(sys.modules["torch"]._C, name, original)
            del _originals[name]
