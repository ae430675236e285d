"""Telling a process that is slow to hand over from one that cannot: the first keeps touching a file."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

BEAT_SECONDS = 0.2
SILENCE_SECONDS = 2


def beat(path: Path, done: threading.Event) -> None:
    """The file is not opened, which would cost this process its lock on it."""
    with suppress(OSError):
        while not done.wait(BEAT_SECONDS):
            os.utime(path)


@contextmanager
def beating(path: Path) -> Iterator[None]:
    done = threading.Event()
    path.touch()
    threading.Thread(target=beat, args=(path, done), name="gpuprof-pulse", daemon=True).start()
    try:
        yield
    finally:
        done.set()


class Pulses:
    """Goes by changes of the files' times, since a file server has a clock of its own."""

    def __init__(self) -> None:
        self._seen: dict[Path, tuple[int, float]] = {}

    def silent_at(self, path: Path) -> float:
        """The monotonic time from which the process counts as silent, unless it beats again."""
        stamp = 0
        with suppress(OSError):
            stamp = path.stat().st_mtime_ns
        if path not in self._seen or self._seen[path][0] != stamp:
            self._seen[path] = stamp, time.monotonic()
        return self._seen[path][1] + SILENCE_SECONDS


def is_stopped(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] in "Tt"
    except OSError:
        return False


def why_silent(pid: int) -> str:
    return "it is stopped" if is_stopped(pid) else "it may be holding the GIL"
