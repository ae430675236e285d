"""Samples of one thread's Python stack, and the time of garbage collections (see native/python/watch.c)."""

import ctypes
import gc
import re
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from ctypes import PYFUNCTYPE, byref, c_int, c_uint64, c_void_p, py_object, pythonapi
from functools import lru_cache, partial
from types import CodeType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...model.beyond.run import Site
from ...model.events import Frame, own_line
from ...model.source.callees import function_label, library_function
from ...model.source.names import function_name, short_path
from ...model.source.user_code import OWN_FOLDER, is_users, without_generated
from ..cupti import library
from ..python import frames, sources
from ..settings import Settings

# Not a round number, with which a loop's steps could keep time.
_INTERVAL_US = 24_700
# Each look holds the code up for over half a millisecond.
_LOOK_US = 500_000
_MOST_REMEMBERED = 8192
_POSITION = np.dtype({"names": ["code", "offset"], "formats": ["<u8", "<i4"], "itemsize": 16})
_COPY = np.dtype([("time", "<u8"), ("thread", "<u4"), ("depth", "<u4"), ("positions", _POSITION, 256)])
# By the paths of a stack's frames in libraries. The first that fits counts.
_ACTIVITIES = {
    "compiling": r"_dynamo/convert_frame|_inductor/compile_fx|(triton|jax/_src|cupy/cuda)/compiler",
    "saving": r"torch/serialization|distributed/checkpoint|safetensors|orbax",
    "loading": r"torch/utils/data/|datasets/|webdataset|grain/",
    "waiting": r"torch/(distributed|cuda|autograd)/|jax/_src/array",
    "launching": r"torch/(nn|optim|_dynamo|_inductor)/|jax/",
}

_line_at = PYFUNCTYPE(c_int, py_object, c_int)(("PyCode_Addr2Line", pythonapi))
_thread_state = PYFUNCTYPE(c_void_p)(("PyGILState_GetThisThreadState", pythonapi))


class Host:
    """Without the native collector, or on an unknown Python, it sees nothing."""

    def __init__(self, settings: Settings, cell_file: str | None, undo: ExitStack) -> None:
        self._layout = frames.interpreter(settings) if library.is_built() else None
        self._with_source, self._followed = settings.source, c_void_p()
        self._labels: dict[str, str] = {}
        self._samples = bool(self._layout and settings.lines)
        if cell_file:
            sources.label_of(cell_file, self._labels)
        if not self._layout:
            return
        native = library.load()
        self._memory = undo.enter_context(open("/proc/self/mem", "rb", buffering=0))  # noqa: SIM115
        self._copies = np.zeros(2 * _LOOK_US // _INTERVAL_US, _COPY)
        # A code object that is held here keeps its address to itself.
        self._frames: dict[tuple[int, int], tuple[CodeType, Frame | None]] = {}
        self._sites: dict[bytes, Site | None] = {}
        # Stacks that differ only in the lines of libraries are one, and telling its site is the dear part.
        self._site_of = lru_cache(_MOST_REMEMBERED)(_site_of)
        arguments = (c_int, c_void_p, c_void_p, c_int, c_void_p, py_object)
        self._code_at = PYFUNCTYPE(py_object, *arguments)(("gp_copied_code", native))
        self._collecting_ns = PYFUNCTYPE(c_uint64)(("gp_collecting_ns", native))
        timing = PYFUNCTYPE(None, c_void_p, py_object, py_object)(("gp_time_collection", native))
        gc.callbacks.append(callback := partial(timing, byref(self._layout)))
        undo.callback(_remove, callback)

    def follow_this_thread(self) -> None:
        self._followed.value = _thread_state()

    def let_go(self) -> None:
        """Ends a `look` at once."""
        self._followed.value = None

    def collecting_ns(self) -> int:
        """A total that only grows."""
        return int(self._collecting_ns()) if self._layout else 0

    def look(self, stopping: threading.Event) -> list[tuple[int, Site]]:
        """Takes about half a second, nearly all of it without the GIL.

        It ends by the wall clock, so that a job's ranks see a slowdown at the same step.
        """
        length_us = 1.25 * _LOOK_US - (time.time_ns() / 1000 + _LOOK_US / 4) % _LOOK_US
        if not (self._samples and self._layout):
            stopping.wait(length_us / 1e6)
            return []
        where = self._memory.fileno(), byref(self._layout), byref(self._followed)
        count = library.load().gp_watch_thread(
            *where, _INTERVAL_US, self._copies.ctypes.data, round(length_us / _INTERVAL_US)
        )
        for remembered in (self._frames, self._sites):
            if len(remembered) > _MOST_REMEMBERED:
                remembered.clear()
                self._sites.clear()
        copies = self._copies[:count]
        seen = zip(copies["time"].tolist(), copies["depth"].tolist(), copies["positions"], strict=True)
        return [(at, site) for at, depth, stack in seen if depth and (site := self._site(stack[:depth]))]

    def _site(self, positions: NDArray[Any]) -> Site | None:
        key = positions["code"].tobytes() + positions["offset"].tobytes()
        if key not in self._sites:
            self._sites[key] = self._site_of(tuple(self._outwards(positions.tolist()))[::-1])
        return self._sites[key]

    def _outwards(self, positions: list[tuple[int, int]]) -> Iterator[Frame]:
        """Up to the shell's own frames, or those of the magic."""
        for position in positions:
            if position not in self._frames:
                assert self._layout
                where = self._memory.fileno(), byref(self._layout), *position
                if (code := self._code_at(*where, ctypes.cast(pythonapi.Py_IncRef, c_void_p), None)) is None:
                    continue
                self._frames[position] = code, self._frame(code, position[1])
            if not (frame := self._frames[position][1]):
                return
            yield frame

    def _frame(self, code: CodeType, offset: int) -> Frame | None:
        path, name = code.co_filename, function_name(code.co_name)
        if name == "run_code" and (path.startswith(OWN_FOLDER) or path.endswith("interactiveshell.py")):
            return None
        if path.startswith(OWN_FOLDER):
            return Frame("", 0, name, "mark")
        if not is_users(path, name, alone=True):
            return Frame(short_path(path), 0, name, "library")
        line = max(_line_at(code, offset), code.co_firstlineno)
        source = sources.text_of(path, line) if self._with_source else ""
        return Frame(sources.label_of(path, self._labels), line, name, "user", source)


def _site_of(stack: tuple[Frame, ...]) -> Site | None:
    """None while a window is being opened or closed."""
    if any(frame.role == "mark" and frame.function in ("_between_steps", "_make_calls") for frame in stack):
        return None
    line = own_line(stack := without_generated(stack)) or Frame("", 0, "")
    function = library_function(stack)
    paths = [frame.file for frame in stack if frame.role == "library"]
    # A dataset's own code is loading too. But the user's code in a model's forward is not launching.
    below = [frame.file for frame in stack[stack.index(line) + 1 :]] if line.line else paths
    found = (
        name
        for name, sign in _ACTIVITIES.items()
        if re.search(sign, " ".join(below if name in ("waiting", "launching") else paths))
    )
    return Site(
        line.file, line.line, line.source, function_label(function) if function else "", next(found, "")
    )


def _remove(callback: object) -> None:
    with suppress(ValueError):
        gc.callbacks.remove(callback)  # type: ignore[arg-type]
