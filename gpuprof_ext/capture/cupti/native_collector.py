"""Drives the C collector."""

import ctypes
import os
from enum import IntEnum
from typing import Protocol

from ..decode.raw import Raw, Stream
from ..driver import Driver
from ..python import frames, threads
from ..settings import Refusal, Settings
from . import library
from .libcupti import HELD_BY_ANOTHER, Cupti

_IDLE, _CLOSED, _DRAINED, _LEAVING = 0, 4, 5, 6
# For CUPTI calls that take milliseconds when all is well.
PATIENCE_NS = 2 * 10**9
_UNTIL_ARMED = 2**64 - 1


class Graphs(IntEnum):
    """As GraphState in native/collector.h."""

    NONE = 0
    TRACED = 1
    NEED_CUPTI = 2


class Collector(Protocol):
    """One recording. Only `start` may block without a deadline."""

    def start(self) -> list[str]:
        """Attach, and return warnings. Raises Refusal."""

    def arm(self) -> None:
        """End a warm-up that is counted in steps."""

    def close(self) -> None:
        """Close the window, if it is still open."""

    def drain(self) -> None:
        """Close the window, and switch the records off at once."""

    def wait_until_closed(self, timeout_ns: int) -> bool: ...

    def wait_until_drained(self, timeout_ns: int) -> bool:
        """Whether the window has closed and its work has finished."""

    def give_up(self) -> None:
        """Stop waiting for the GPU, and take the records as they are."""

    def take(self) -> Raw:
        """What has been recorded. The native collector then has room for as much again."""

    def note(self, note: bytes) -> None:
        """Add a JSON object to the recording."""

    def may_be_capturing(self) -> bool:
        """Whether a graph capture that began during the recording may still be under way."""

    def made_conditional_graph(self) -> bool: ...

    def graphs(self) -> Graphs: ...

    def new_callers(self) -> set[int]:
        """The system's ids of threads that have called CUDA."""

    def release(self) -> None:
        """Free the records."""

    def leave(self, waiting: threads.Frames | None) -> bool:
        """End the callbacks, and detach if other threads still wait there. Returns whether CUPTI stays."""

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
        self._library, self._cupti = library.load(), cupti
        self._config = config_for(settings, cupti.path)
        # From the start: a short window can close before this thread has the GIL again.
        self._config.drains_on_request = True
        self._wants_frames = frames.are_wanted(settings)
        # The library reads this one's strings for as long as it records.
        self._interpreter = frames.interpreter(settings) if self._wants_frames else None

    def start(self) -> list[str]:
        self._library.gp_read_frames(self._interpreter and ctypes.byref(self._interpreter))
        if failure := self._library.gp_start(self._config):
            if self._cupti.is_subscribed_to() and not library.is_subscribed():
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

    def drain(self) -> None:
        self._library.gp_drain()

    def wait_until_closed(self, timeout_ns: int) -> bool:
        return self._library.gp_wait(_CLOSED, timeout_ns) in (_CLOSED, _DRAINED, _LEAVING, _IDLE)

    def wait_until_drained(self, timeout_ns: int) -> bool:
        return self._library.gp_wait(_DRAINED, timeout_ns) in (_DRAINED, _LEAVING, _IDLE)

    def give_up(self) -> None:
        self._library.gp_give_up()

    def take(self) -> Raw:
        raw = Raw()
        # Backwards, so that if the collector still runs, no record refers to a name that was not taken.
        for stream in reversed(Stream):
            data = raw.streams[stream] = bytearray(self._library.gp_take(stream, None, 0))
            self._library.gp_take(stream, (ctypes.c_char * len(data)).from_buffer(data), len(data))
        return raw

    def note(self, note: bytes) -> None:
        self._library.gp_note(note)

    def may_be_capturing(self) -> bool:
        return bool(self._library.gp_captures_open())

    def made_conditional_graph(self) -> bool:
        return bool(self._library.gp_made_condition())

    def graphs(self) -> Graphs:
        return Graphs(self._library.gp_graph_state())

    def new_callers(self) -> set[int]:
        return set(iter(self._library.gp_next_caller, 0))

    def release(self) -> None:
        self._library.gp_read_frames(None)
        self._library.gp_release(PATIENCE_NS)

    def leave(self, waiting: threads.Frames | None) -> bool:
        if waiting is None:
            library.with_the_gil("gp_leave")(False)
        else:
            threads.call_if_still(waiting, library.with_the_gil("gp_leave"))
            # The code must not go on launching under a detach that takes long.
            self.wait_until_drained(PATIENCE_NS)
        return library.is_attached()

    def wait_until_released(self, timeout_ns: int) -> bool:
        return bool(self._library.gp_wait(_IDLE, timeout_ns) == _IDLE)

    def parting_failure(self) -> str | None:
        failure: bytes | None = self._library.gp_parting_failure()
        return failure.decode() if failure else None
