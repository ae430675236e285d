"""A recording that outgrows its buffer: the older part is handed on and forgotten, again and again."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import numpy as np

from ...model.events import GPU_KINDS, UNKNOWN, Events
from ..cupti import library
from ..cupti.native_collector import Collector
from ..decode.raw import DTYPES, CloseReason, Raw, Stream
from .backlog import Backlog

# Takes a piece. Returns the time since the epoch before which it is done with it, or None.
Fold = Callable[[Events], int | None]
# Of the buffer. Four of these are what a collector would keep before it closed its window.
_PIECE, _PIECES_KEPT = 7 / 32, 4
# Records go on coming while a piece is folded, which takes a while however small that is.
_LEAST_ROOM = 32 * 10**6
_WAIT_NS = 10**9


class Source(Protocol):
    """Its times are the monotonic clock's."""

    epoch_offset: int

    def decode_piece(self, raw: Raw, horizon: int) -> Events: ...
    def forget_before(self, cut: int) -> None: ...


def room_for(max_buffer: int) -> int:
    return max(max_buffer, _LEAST_ROOM)


class Pieces:
    """With the native collector. If folding cannot keep up, the window closes at the cap."""

    def __init__(self, collector: Collector, max_buffer: int, source: Source, fold: Fold) -> None:
        self._collector, self._source, self._fold = collector, source, fold
        self._piece_bytes, self._room = int(_PIECE * max_buffer), room_for(max_buffer)
        self._backlog = Backlog()
        # What comes after the backlog, each with the time until which its calls' work was there.
        self._waiting: deque[tuple[Raw, int]] = deque()
        self.cut = 0  # until something is folded
        self.turns: list[tuple[int, int]] = []  # when this thread was at work, since the cut
        self._lost: Counter[str] = Counter()
        self._warnings: list[str] = []
        self._thread = threading.Thread(target=self._run, name="gpuprof-fold", daemon=True)
        self._thread.start()

    def join(self) -> None:
        """Once the window has closed."""
        self._thread.join()

    def rest(self) -> Raw:
        """All that was not folded."""
        backlog, self._backlog = self._backlog, Backlog()
        while self._waiting:
            backlog.add(self._waiting.popleft()[0])
        backlog.add(self._collector.take())
        return backlog.raw()

    def with_losses(self, events: Events) -> Events:
        """Those among the folded records too."""
        if not (lost := +self._lost):
            return events.warn(*self._warnings)
        counts = {name: count + (getattr(events.losses, name) or 0) for name, count in lost.items()}
        told = ", ".join(f"{count:,} {name.replace('_', ' a ')}" for name, count in lost.items())
        events = replace(events, losses=replace(events.losses, **counts))
        return events.warn(f"Among the records that were folded into totals: {told}.", *self._warnings)

    def _run(self) -> None:
        native = library.load()
        try:
            while not self._collector.wait_until_closed(0) and self._backlog.size <= self._room:
                if native.gp_await_records(self._piece_bytes, _WAIT_NS):
                    settled = native.gp_settled_until()
                    self._waiting.append((self._collector.take(), settled))
                    self._make_room()
        except Exception as error:
            self._warnings.append(f"Older records could not be folded into totals: {error!r}.")
        native.gp_close_at_cap()

    def _make_room(self) -> None:
        def waiting_bytes() -> int:
            return sum(raw.size for raw, _ in self._waiting)

        while self._waiting and self._backlog.size + waiting_bytes() >= _PIECES_KEPT * self._piece_bytes:
            began = time.monotonic_ns()
            self._backlog.add(self._waiting[0][0])
            settled = self._waiting.popleft()[1]
            self._fold_before(self._backlog.horizon(settled, max(self._piece_bytes - waiting_bytes(), 0)))
            self.turns = [*(turn for turn in self.turns if turn[1] > self.cut), (began, time.monotonic_ns())]

    def _fold_before(self, horizon: int) -> None:
        opened = self.cut or library.load().gp_opened()
        if horizon <= opened:
            return
        raw = self._backlog.piece(horizon)
        status = np.array([(opened, horizon, CloseReason.REQUEST, 0, 0, 0)], DTYPES[Stream.STATUS])
        raw.streams[Stream.STATUS] = status.tobytes()
        piece = self._source.decode_piece(raw, horizon)
        if (cut := self._fold(piece)) is None:
            return
        # A file of all the records would fill the disk instead.
        library.load().gp_stop_spilling()
        self.cut = cut - self._source.epoch_offset
        self._source.forget_before(self.cut)
        self._count_losses(piece, cut - piece.origin_ns, self._backlog.drop_before(self.cut))

    def _count_losses(self, piece: Events, cut: int, dropped: int) -> None:
        work = np.flatnonzero(piece.is_kind(*GPU_KINDS))
        launch = piece.launch[work]
        launched = int(((launch != UNKNOWN) & (piece.start[launch] < cut)).sum())
        self._lost["without_time"] += min(dropped - launched, piece.losses.without_time or 0)
        self._lost["without_launch"] += int(((launch == UNKNOWN) & (piece.start[work] < cut)).sum())
        self._lost["without_kernel"] += piece.losses.without_kernel or 0
