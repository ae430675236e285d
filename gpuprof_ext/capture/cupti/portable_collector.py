"""The collector for where the C library could not be built. It makes a Python object of every record."""

import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module, metadata
from operator import attrgetter
from typing import Any

import numpy as np

from .. import clocks
from ..decode.facts import Facts
from ..decode.raw import DTYPES, NONE, CloseReason, Raw, Stream
from ..python.threads import Frames
from ..settings import Refusal, Settings
from .libcupti import Cupti
from .native_collector import Graphs

_BUFFER_BYTES = 256 * 1024
# What a record weighs as a tuple of Python numbers.
_BYTES_A_RECORD = 500
_POLL_SECONDS = 0.01
_SYSTEM_THREAD_IDS = 1
_FORCED = 1
_STREAMS = {"CONCURRENT_KERNEL": Stream.KERNELS, "MEMCPY": Stream.COPIES}
_STREAMS |= {"MEMCPY2": Stream.PEER_COPIES, "MEMSET": Stream.MEMSETS}
_KINDS = {"kernel": ["CONCURRENT_KERNEL"], "memcpy": ["MEMCPY", "MEMCPY2"], "memset": ["MEMSET"]}
_KINDS |= {"runtime": ["RUNTIME"]}
# As in native/call_traits.c, without the polls.
_LAUNCHES_WORK = re.compile(r"^(?!.*(Node|Occupancy|LaunchHostFunc)).*(Launch|Memcpy|Memset)")
_RECORDED = re.compile(
    "^(?!.*(Node|Occupancy)).*(Launch|Memcpy|Memset|Synchronize|WaitEvent|Malloc|Free|HostAlloc|HostRegister"
    "|Mem(Alloc|Create|Map|Unmap|Release|SetAccess|AddressReserve)|(Begin|End)Capture|GraphInstantiate"
    "|ConditionalHandleCreate|ModuleLoad|LibraryLoad|cuLink|EventRecord"
    "|Stream(AddCallback|WaitValue|WriteValue|BatchMemOp))"
)
_SLOWER = (
    "The portable collector made this trace: it slows the code more than the native one, "
    "and records no lines, ranges or operators."
)


class _CallFailed(Exception):
    pass


class PortableCollector:
    def __init__(self, settings: Settings, cupti: Cupti) -> None:
        self._settings, self._cupti = settings, cupti
        self._api: Any = None
        self._raw = Raw()
        self._work: dict[Stream, list[tuple[Any, ...]]] = {stream: [] for stream in _STREAMS.values()}
        self._calls: list[tuple[int, int, int, str, int, int]] = []
        self._call_names: dict[tuple[int, int], str] = {}
        self._buffers: list[None] = []
        self._first_launch = self._opened = self._closed = 0
        self._reason = CloseReason.REQUEST
        self._parting_failure: str | None = None
        self._closing, self._giving_up, self._drained = (threading.Event() for _ in range(3))
        # Keeps enabling apart from disabling.
        self._switching = threading.Lock()
        self._clock_offset = clocks.offset_of(cupti.clock() or time.CLOCK_REALTIME)

    def start(self) -> list[str]:
        try:
            self._api = import_module("cupti.cupti")
            self._call("set_thread_id_type", _SYSTEM_THREAD_IDS)
            self._call("activity_register_callbacks", self._on_buffer_wanted, self._on_records)
            if not self._settings.warmup_ns and not self._settings.opens_at_step:
                self._enable()
        except Exception as error:
            self._drained.set()
            raise Refusal(f"cupti-python failed ({error}); run `gpuprof doctor`") from None
        threading.Thread(target=self._watch, name="gpuprof-portable", daemon=True).start()
        return [_SLOWER]

    def _call(self, function: str, *arguments: object) -> None:
        try:
            getattr(self._api, function)(*arguments)
        except self._api.cuptiError as error:
            raise _CallFailed(f"cupti{function.title().replace('_', '')} returned CUPTI_{error}") from None

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        """A failed call ends the window, and is no concern of the code that is being traced."""
        try:
            yield
        except _CallFailed as failure:
            self.note(Facts(failure=str(failure)).note())
            if not self._closed:
                self._reason = CloseReason.FAILURE
            self.close()

    def _kinds(self) -> list[int]:
        names = [name for activity in self._settings.activities for name in _KINDS.get(activity, ())]
        # Version 12 refuses this kind. The driver's calls then stand for the runtime's.
        if "RUNTIME" in names and metadata.version("cupti-python").startswith("12."):
            names.remove("RUNTIME")
        return [self._api.ActivityKind[name] for name in (*names, "DRIVER")]

    def arm(self) -> None:
        with self._noting_failure():
            self._enable()

    def _enable(self) -> None:
        with self._switching:
            if self._opened or self._closing.is_set():
                return
            try:
                for kind in self._kinds():
                    self._call("activity_enable", kind)
            except _CallFailed:
                self._disable()
                raise
            self._opened = time.monotonic_ns()

    def _disable(self) -> None:
        for kind in self._kinds():
            with self._noting_failure():
                self._call("activity_disable", kind)

    def _on_buffer_wanted(self) -> tuple[int, int]:
        self._buffers.append(None)
        return _BUFFER_BYTES, 0

    def _on_records(self, records: list[Any]) -> None:
        for record in records:
            kind = self._api.ActivityKind(record.kind).name
            if stream := _STREAMS.get(kind):
                self._work[stream].append(attrgetter(*DTYPES[stream].names or ())(record))
            elif kind in ("RUNTIME", "DRIVER") and (name := self._name_if_wanted(kind, record)):
                start, end = record.start - self._clock_offset, record.end - self._clock_offset
                self._calls.append(
                    (start, end, record.correlation_id, name, record.thread_id, record.return_value)
                )
                if start < (self._first_launch or start + 1) and _LAUNCHES_WORK.search(name):
                    self._first_launch = start
        del self._buffers[-1:]

    def _name_if_wanted(self, kind: str, record: Any) -> str:
        key = (record.kind, record.cbid)
        if key not in self._call_names:
            name = self._api.get_callback_name(self._api.CallbackDomain[f"{kind}_API"], record.cbid)
            self._call_names[key] = name if _RECORDED.search(name) else ""
        return self._call_names[key]

    def _watch(self) -> None:
        try:
            with self._noting_failure():
                self._await_close()
            with self._switching:
                self._disable()
            with self._noting_failure():
                self._call("activity_flush_all", 0)
                while self._buffers and not self._giving_up.wait(_POLL_SECONDS):
                    self._call("activity_flush_all", 0)
            unfinished = bool(self._buffers)
            with self._noting_failure():
                self._call("activity_flush_all", _FORCED)
            status = (self._opened, self._closed, self._reason, 0, unfinished, 0)
            self._raw.streams[Stream.STATUS] = np.array([status], DTYPES[Stream.STATUS]).tobytes()
        finally:
            self._drained.set()

    def _await_close(self) -> None:
        settings = self._settings
        arm_at = time.monotonic_ns() + settings.warmup_ns
        while not self._closing.wait(_POLL_SECONDS):
            if time.monotonic_ns() >= arm_at and not settings.opens_at_step:
                self.arm()
            if (
                len(self._calls) + sum(map(len, self._work.values()))
            ) * _BYTES_A_RECORD > settings.max_buffer:
                self._reason = CloseReason.CAP
                self.close()
            elif settings.duration_ns and not self._first_launch:
                self._call("activity_flush_all", 0)
            elif settings.duration_ns and time.monotonic_ns() > self._first_launch + settings.duration_ns:
                self.close()

    def close(self) -> None:
        self._closed = self._closed or time.monotonic_ns()
        self._closing.set()

    drain = close

    def wait_until_closed(self, timeout_ns: int) -> bool:
        return self._closing.wait(timeout_ns / 1e9)

    def wait_until_drained(self, timeout_ns: int) -> bool:
        return self._drained.wait(timeout_ns / 1e9)

    def give_up(self) -> None:
        self._giving_up.set()

    def take(self) -> Raw:
        """The same streams as the native collector's, so that one decoder serves both."""
        raw = Raw(dict(self._raw.streams))
        self._put_work(raw)
        self._put_calls(raw)
        duration = self._settings.duration_ns
        if duration and self._first_launch and len(status := raw.records(Stream.STATUS).copy()):
            status["opened"] = self._first_launch
            if self._first_launch + duration < self._closed:
                status["closed"], status["reason"] = self._first_launch + duration, CloseReason.DURATION
            raw.streams[Stream.STATUS] = status.tobytes()
        return raw

    def _put_work(self, raw: Raw) -> None:
        for stream, rows in self._work.items():
            records = np.zeros(len(rows), DTYPES[stream])
            for field, column in zip(
                records.dtype.names or (), zip(*rows[: len(records)], strict=True), strict=False
            ):
                records[field] = _put_texts(raw, Stream.KERNEL_NAMES, column) if field == "name" else column
            for field in ("start", "end"):
                times = records[field].view(np.int64)
                times[times > 0] -= self._clock_offset
            raw.streams[stream] = records.tobytes()

    def _put_calls(self, raw: Raw) -> None:
        # A runtime call and the driver call inside it share an id. The outer one starts first.
        outer = {call[2]: call for call in sorted(self._calls, reverse=True)}
        if not outer:
            return
        start, end, correlation, names, thread, result = zip(*sorted(outer.values()), strict=True)
        calls, returns = (np.zeros(len(start), DTYPES[stream]) for stream in (Stream.CALLS, Stream.RETURNS))
        calls["start"], calls["correlation"], calls["thread"] = start, correlation, thread
        calls["name"] = _put_texts(raw, Stream.STRINGS, names)
        returns["end"], returns["call"], returns["stream"], returns["result"] = (
            end,
            range(len(end)),
            NONE,
            result,
        )
        raw.streams |= {Stream.CALLS: calls.tobytes(), Stream.RETURNS: returns.tobytes()}

    def note(self, note: bytes) -> None:
        self._raw.add_note(note)

    def _count(self, part: str) -> int:
        return len({call[2] for call in self._calls if part in call[3]})

    def _ended_early(self) -> bool:
        settings = self._settings
        return self._reason != CloseReason.REQUEST or bool(settings.duration_ns or settings.iterations)

    def may_be_capturing(self) -> bool:
        unseen = self._ended_early() or self._settings.warms_up
        return unseen or self._count("BeginCapture") > self._count("EndCapture")

    def graphs(self) -> Graphs:
        if not self._count("GraphLaunch"):
            return Graphs.NONE
        return Graphs.NEED_CUPTI if self._ended_early() else Graphs.TRACED

    def made_conditional_graph(self) -> bool:
        return self._count("ConditionalHandleCreate") > 0

    def new_callers(self) -> set[int]:
        return {call[4] for call in self._calls}

    def release(self) -> None:
        self._work.clear()

    def leave(self, waiting: Frames | None) -> bool:
        # cuptiFinalize runs without the GIL here, so a thread that only waits could wake.
        if waiting != {} or not self._drained.is_set():
            return True
        self._parting_failure = self._cupti.finalize()
        return bool(self._parting_failure)

    def wait_until_released(self, timeout_ns: int) -> bool:
        return self.wait_until_drained(timeout_ns)

    def parting_failure(self) -> str | None:
        return self._parting_failure


def _put_texts(raw: Raw, stream: Stream, texts: tuple[str, ...]) -> list[int]:
    table: dict[str, int] = {}
    indices = [table.setdefault(text, len(table)) for text in texts]
    raw.streams[stream] = "".join(f"{text}\0" for text in table).encode()
    return indices
