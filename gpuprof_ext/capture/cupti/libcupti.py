"""Finding the libcupti to use, and the few calls that Python makes into it."""

import ctypes
import os
import re
import sys
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ..settings import Refusal
from .state import state

OLDEST_VERSION = 24
_NEWEST_RELEASE = (13, 5)
HELD_BY_ANOTHER = "another profiler in this process holds CUPTI; stop it, or restart the kernel"
_MULTIPLE_SUBSCRIBERS = 39
_NO_CALLBACK = ctypes.CFUNCTYPE(None)(lambda: None)
# Before CUDA 13, the number is a plain serial.
_RELEASES = {18: "11.8", 19: "12.0", 20: "12.2", 21: "12.3", 22: "12.4", 23: "12.5", 24: "12.6", 26: "12.8"}
_RELEASES |= {27: "12.9", 28: "12.9"}


def release_of(version: int) -> str:
    if version >= 130000:
        return f"{version // 10000}.{version // 100 % 100}"
    return _RELEASES.get(version, f"API version {version}")


def is_newer_than_checked(version: int) -> bool:
    return divmod(version // 100, 100) > _NEWEST_RELEASE


def loaded_libraries(stem: str) -> list[str]:
    """The paths of this process's libraries that are named `stem`.so, with any version or hash.

    Linux maps downwards, so in this order the first is the one that was loaded first.
    """
    maps = Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines()
    name = re.compile(rf"/{stem}(-\w+)?\.so[.\d]*$")
    return list(dict.fromkeys(line[line.index("/") :] for line in reversed(maps) if name.search(line)))


def _torch_cuda_major() -> int | None:
    """Read from torch's files, since it may be imported only later, and must then share our libcupti."""
    for folder in sys.path:
        if (version := Path(folder, "torch", "version.py")).is_file():
            found = re.search(r"^cuda\b.*?['\"](\d+)\.", version.read_text(), re.MULTILINE)
            return int(found[1]) if found else None
    return None


def find(driver_major: int | None = None) -> str | None:
    """The copy that is already loaded; else one from pip or conda; else the CUDA toolkit's."""
    if loaded := state.path or next(iter(loaded_libraries("libcupti")), None):
        return loaded
    toolkits = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH")] + ["/usr/local/cuda"]
    folders = [
        *(Path(root, "nvidia", part, "lib") for root in sys.path for part in ("cu14", "cu13", "cuda_cupti")),
        Path(sys.prefix, "lib"),
        *(Path(folder) for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder),
        *(Path(root, part) for root in toolkits if root for part in ("lib64", "extras/CUPTI/lib64")),
        *Path("/usr/lib").glob("*-linux-gnu"),
    ]
    copies = [
        (int(path.suffix[1:]), path) for folder in folders for path in folder.glob("libcupti.so.[0-9][0-9]")
    ]
    wanted = _torch_cuda_major()
    # The sort is stable, so the order of the folders breaks ties.
    copies.sort(key=lambda copy: (copy[0] != wanted, copy[0] > (driver_major or copy[0])))
    return str(copies[0][1]) if copies else None


def install_command(driver_major: int | None) -> str:
    major = _torch_cuda_major() or driver_major or 13
    return "pip install nvidia-cuda-cupti" + ("-cu12" if major <= 12 else "")


@dataclass(frozen=True)
class Cupti:
    path: str
    version: int
    _library: ctypes.CDLL

    def is_subscribed_to(self) -> bool:
        """Whether another tool holds the one subscription that a process can have."""
        subscriber = ctypes.c_void_p()
        result = self._library.cuptiSubscribe(ctypes.byref(subscriber), _NO_CALLBACK, None)
        if result == 0:
            self._library.cuptiUnsubscribe(subscriber)
        return bool(result == _MULTIPLE_SUBSCRIBERS)

    def clock(self) -> int | None:
        """The system's clock that CUPTI's times come from. None for another tool's, as torch.profiler leaves.

        Its own is the wall clock, or the raw one under WSL. The native collector's stays until a detach.
        """
        clocks = time.CLOCK_REALTIME, time.CLOCK_MONOTONIC, time.CLOCK_MONOTONIC_RAW
        stamp, before = ctypes.c_uint64(), [time.clock_gettime_ns(clock) for clock in clocks]
        if self._library.cuptiGetTimestamp(ctypes.byref(stamp)):
            return time.CLOCK_REALTIME
        # The last two can be closer together than the call is long. The lower number then wins.
        distance, nearest = min(
            (max(earliest - stamp.value, stamp.value - time.clock_gettime_ns(clock), 0), clock)
            for clock, earliest in zip(clocks, before, strict=True)
        )
        return nearest if distance < 10**9 else None

    def finalize(self) -> str | None:
        """Only for when nothing is being recorded and nothing is left to flush. Returns what failed."""
        if not (result := self._library.cuptiFinalize()):
            return None
        name = ctypes.c_char_p(b"an unknown error")
        self._library.cuptiGetResultString(result, ctypes.byref(name))
        return f"cuptiFinalize returned {(name.value or b'').decode()} ({result})"


@cache
def load(path: str) -> Cupti:
    """Only where there is a driver: without one, CUPTI 13.2 crashes on being asked for its version."""
    try:
        library = ctypes.CDLL(path)
    except OSError as error:
        raise Refusal(f"libcupti could not be loaded ({error}). Run `gpuprof doctor`") from None
    version = ctypes.c_uint32()
    if result := library.cuptiGetVersion(ctypes.byref(version)):
        raise Refusal(
            f"cuptiGetVersion returned {result}; {path} may need a newer driver. Run `gpuprof doctor`"
        )
    state.path = path
    return Cupti(path, version.value, library)
