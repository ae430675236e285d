"""Looking at the allocator between the lines of the user's code, so that a peak has its exact line.

A look takes up to 0.1 ms, so loops are spared: a line that has run since the peak last rose is passed over,
unless it is the one that raised it. The watch also has a budget. Once over it, it leaves the function that
cost most, whose lines then count as the line that called it. When that is the outermost, the watch ends.
"""

import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import NoReturn

from ...model.source.names import function_name
from ..places import Place, is_cell, is_header, is_users
from .line_hooks import Monitoring, Tracing

_ALLOWANCE_S = 0.02
_SHARE_OF_TIME = 0.01
# Calls, and lines that are passed over, are too cheap to time. They are charged in bulk.
_COST_OF_AN_EVENT_S = 0.5e-6
_EVENTS_PER_CHARGE = 997  # a prime, so that the charges go round a loop


def users_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """From the innermost outwards."""
    while frame:
        if is_users(frame.f_code):
            yield frame
        frame = frame.f_back


def _frames_in_this_cell() -> list[FrameType]:
    frames = []
    for frame in users_frames(sys._getframe(1)):
        frames.append(frame)
        if function_name(frame.f_code.co_name) == "<module>" and is_cell(frame.f_code.co_filename):
            break
    return frames


def place_of(frame: FrameType | None) -> Place | None:
    return (frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name) if frame else None


class LineWatch:
    """Follows the thread that made it. Measurements that nest share one."""

    def __init__(self) -> None:
        self.active = False
        self.place: Place | None = None  # the line that is running
        self.skips = 0  # how often it has changed without a look
        self._quiet: set[Place | None] = set()
        self._suspect: Place | None = None
        self._header: Place | None = None  # a cell magic's own line, on which nothing is allocated
        self.thread = threading.get_ident()
        self._looks: list[Callable[[], None]] = []
        self._hooks = Monitoring(self) if hasattr(sys, "monitoring") else Tracing(self)
        # By the id of their code, which is kept so that the id stays its own.
        self._followed: dict[int, CodeType] = {}
        self._left: dict[int, CodeType] = {}
        self._outermost: set[int] = set()
        self._costs: defaultdict[int, float] = defaultdict(float)
        self._spent = 0.0
        self._calls = 0
        self._interrupted: CodeType | None = None  # it gets its KeyboardInterrupt at its next line
        self._began = time.perf_counter()

    def join(self, look: Callable[[], None]) -> None:
        first = not self._looks
        self._looks.append(look)
        if first and (running := _frames_in_this_cell()):
            self._followed = {id(frame.f_code): frame.f_code for frame in running}
            self._outermost = set(self._followed)
            self.place = place_of(running[0])
            self._header = self.place if is_header(running[0]) else None
            self.active = self._hooks.install(running)

    def leave(self, look: Callable[[], None]) -> None:
        self._looks = [other for other in self._looks if other != look]
        if not self._looks:
            self._end()
        if self._interrupted:
            self._pass_on_interrupt()

    def follows(self, frame: FrameType) -> bool:
        """Whether to hear of the lines of a frame that has just begun."""
        if threading.get_ident() != self.thread:
            return False
        self._calls += 1
        if self._calls % _EVENTS_PER_CHARGE == 0:
            self._charge(0, _EVENTS_PER_CHARGE * _COST_OF_AN_EVENT_S)
        code = frame.f_code
        if not is_users(code) or id(code) in self._left:
            return False
        if id(code) not in self._followed:
            (self._left if _is_compiled(frame) else self._followed)[id(code)] = code
        return self.active and id(code) in self._followed

    def moved(self, code: CodeType, line: int) -> None:
        if threading.get_ident() != self.thread:
            return
        before, place = self.place, (code.co_filename, line, code.co_name)
        try:
            if not self._interrupted:
                self._reach(place, code)
            elif self._interrupted is code:
                self._pass_on_interrupt()
        except KeyboardInterrupt:
            # A `with` block ends by going back to its first line. An error there would skip its __exit__.
            if not before or before[::2] != place[::2] or line >= before[1]:
                raise
            self._interrupted, self.place = code, place

    def returned(self, frame: FrameType) -> None:
        if threading.get_ident() != self.thread:
            return
        if not self._interrupted:
            self._reach(self._innermost_followed(frame.f_back), frame.f_code)
        elif self._interrupted is frame.f_code:
            self._pass_on_interrupt()

    def _pass_on_interrupt(self) -> NoReturn:
        self._interrupted = None
        raise KeyboardInterrupt

    def _reach(self, place: Place | None, code: CodeType) -> None:
        before = self.place
        if self._header and self._header in (before, place):
            self.place = before if place == self._header else place
            return
        is_news = before not in self._quiet or place not in self._quiet
        if not is_news and (self._suspect not in (before, place) or self._spent > self._budget() / 2):
            self.place = place
            self.skips += 1
            if self.skips % _EVENTS_PER_CHARGE == 0:
                self._charge(id(code), _EVENTS_PER_CHARGE * _COST_OF_AN_EVENT_S)
            return
        began = time.perf_counter()
        self._quiet.add(before)
        try:
            for look in self._looks:
                look()
        except RuntimeError:  # the sampler meets the same failure, and reports it
            self._end()
            return
        self.place = place
        self._charge(id(code), time.perf_counter() - began)

    def peak_rose(self) -> None:
        self._quiet.clear()
        self._suspect = self.place

    def _budget(self) -> float:
        return _ALLOWANCE_S + _SHARE_OF_TIME * (time.perf_counter() - self._began)

    def _charge(self, key: int, seconds: float) -> None:
        self._costs[key] += seconds
        self._spent += seconds
        if self._spent <= _ALLOWANCE_S or self._spent <= self._budget():
            return
        costliest = max(self._costs, key=self._costs.__getitem__)
        if costliest in self._outermost or costliest not in self._followed:
            self._end()
            return
        self._hooks.drop(self._left.setdefault(costliest, self._followed.pop(costliest)))
        # Half is forgiven, which leaves room to follow the other functions.
        self._spent -= self._costs.pop(costliest) / 2
        self.place = self._innermost_followed(sys._getframe())

    def _innermost_followed(self, start: FrameType | None) -> Place | None:
        return place_of(
            next((frame for frame in users_frames(start) if id(frame.f_code) in self._followed), None)
        )

    def _end(self) -> None:
        self.active = False
        self._hooks.remove()


def _is_compiled(frame: FrameType | None) -> bool:
    """Under torch.compile the lines are not the ones that run, and a hook could itself be compiled."""
    while frame and "_dynamo" not in frame.f_code.co_filename:
        frame = frame.f_back
    return frame is not None


_local = threading.local()


def this_threads_watch() -> LineWatch:
    watch: LineWatch | None = getattr(_local, "watch", None)
    if not watch or not watch._looks:
        watch = _local.watch = LineWatch()
    return watch


def _end_in_child() -> None:
    """A forked worker would look under a lock that the sampler may have held at the fork."""
    if watch := getattr(_local, "watch", None):
        watch._end()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_end_in_child)
