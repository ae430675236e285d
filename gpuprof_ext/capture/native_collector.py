"""Drives the C collector."""

import ctypes
import os
from typing import Protocol

from . import frames, library
from .cupti import HELD_BY_ANOTHER, Cupti
from .driver import Driver
from .raw import Raw, Stream
from .settings import Refusal, Settings

_IDLE, _DRAINED = 0, 5
# Covers the wait for other threads to leave CUDA, and detaching from an idle GPU.
_LEAVING_NS = 300 * 10**6
_UNTIL_ARMED = 2**64 - 1


class Collector(Protocol):
    """One recording. Only `start` may block without a deadline."""

    def start(self) -> list[str]:
        """Attach, and return warnings. Raises Refusal."""

    def arm(self) -> None:
        """End a warm-up that is counted in steps."""

    def close(self) -> None:
        """Close the window, if it is still open."""

    def wait_until_drained(self, timeout_ns: int) -> bool:
        """Whether the window has closed and its work has finished."""

    def give_up(self) -> None:
        """Stop waiting for the GPU, and take the records as they are."""

    def read(self) -> Raw: ...

    def note(self, note: bytes) -> None:
        """Add a JSON object to the recording."""

    def may_be_capturing(self) -> bool:
        """Whether a graph capture that began during the recording may still be under way."""

    def release(self, detach: bool) -> None:
        """Begin to free the records and to leave CUPTI."""

    def wait_until_released(self, timeout_ns: int) -> bool: ...

    def parting_failure(self) -> str | None:
        """Once released: the call that failed in leaving CUPTI."""


def config_for(settings: Settings, cupti_path: str) -> library.Config:
    return library.Config(
        os.fsencode(cupti_path),
        os.fsencode(settings.raw_file) if settings.raw_file else None,
        _UNTIL_ARMED if settings.opens_at_step else settings.warmup_ns,
        settings.duration_ns or 0,
        settings.max_buffer,
        *(activity in settings.activities for activity in ("kernel", "memcpy", "memset", "runtime")),
        settings.ops or "nvtx" in settings.activities,
    )


class NativeCollector:
    def __init__(self, settings: Settings, cupti: Cupti) -> None:
        self._library = library.load()
        self._config = config_for(settings, cupti.path)
        self._wants_frames = settings.lines or settings.stacks or settings.ops
        # The library reads this one's strings for as long as it records.
        self._interpreter = frames.interpreter(settings) if self._wants_frames else None

    def start(self) -> list[str]:
        self._library.gp_read_frames(self._interpreter and ctypes.byref(self._interpreter))
        if failure := self._library.gp_start(self._config):
            if b"MULTIPLE_SUBSCRIBERS" in failure:
                raise Refusal(HELD_BY_ANOTHER)
            if fault := Driver().fault():
                raise Refusal(
                    f"the GPU has faulted (CUDA error {fault}), and only a restart of the kernel cures that"
                )
            raise Refusal(f"{failure.decode()}; run `gpuprof doctor`")
        if self._wants_frames and not self._interpreter:
            return ["Lines and stacks were not recorded: they need a standard build of CPython 3.10 to 3.15."]
        return []

    def arm(self) -> None:
        self._library.gp_arm()

    def close(self) -> None:
        self._library.gp_close()

    def wait_until_drained(self, timeout_ns: int) -> bool:
        return self._library.gp_wait(_DRAINED, timeout_ns) in (_DRAINED, _IDLE)

    def give_up(self) -> None:
        self._library.gp_give_up()

    def read(self) -> Raw:
        raw = Raw()
        # Backwards, so that if the collector still runs, no record refers to a name that was not read.
        for stream in reversed(Stream):
            data = raw.streams[stream] = bytearray(self._library.gp_read(stream, None, 0))
            self._library.gp_read(stream, (ctypes.c_char * len(data)).from_buffer(data), len(data))
        return raw

    def note(self, note: bytes) -> None:
        self._library.gp_note(note)

    def may_be_capturing(self) -> bool:
        return bool(self._library.gp_captures_open())

    def release(self, detach: bool) -> None:
        self._library.gp_read_frames(None)
        library.release(detach, _LEAVING_NS)

    def wait_until_released(self, timeout_ns: int) -> bool:
        return bool(self._library.gp_wait(_IDLE, timeout_ns) == _IDLE)

    def parting_failure(self) -> str | None:
        failure: bytes | None = self._library.gp_parting_failure()
        return failure.decode() if failure else None
