"""Tells the collector where this build of torch keeps autograd's numbers (see native/python/autograd.c)."""

import ctypes
import os
import sys
import threading
import weakref
from contextlib import ExitStack, suppress
from ctypes import c_uint64, c_void_p
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..cupti import library
from ..cupti.libcupti import loaded_libraries
from .torch_hooks import replace_attribute

_FUNCTIONS = ("_ZN2at15sequence_number4peekEv", "_ZN2at14RecordFunction15currentThreadIdEv")
_TELLTALE = 0x5EED_0F_A_90DE
_NODE_WORDS = 16


class _Torch(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("next_number", "thread_number")),
        *((name, c_uint64) for name in ("node_slot", "number", "thread")),
    )


@cache
def _found() -> _Torch:
    """Filled in as it becomes known."""
    with suppress(IndexError, OSError, AttributeError):
        torch = ctypes.CDLL(loaded_libraries("libtorch_cpu")[0])
        return _Torch(*(ctypes.cast(getattr(torch, name), c_void_p) for name in _FUNCTIONS))
    return _Torch()


def is_understood() -> bool:
    return bool(_found().number)


def prepare() -> None:
    """Before a recording, so that the survey is no stall in it. Only where the engine has run anyway."""
    if not _survey_once.cache_info().currsize and "torch" in sys.modules:
        with suppress(OSError):
            if any(
                path.read_bytes().startswith(b"pt_autograd")
                for path in Path("/proc/self/task").glob("*/comm")
            ):
                _survey_once()


def follow_backward(undo: ExitStack, torch: Any) -> None:
    """Autograd's threads have no Python stack, so each call of backward() is recorded with its own."""
    library.load().gp_read_autograd(ctypes.byref(_found()))
    replace_attribute(
        undo,
        torch.autograd.graph,
        "Variable",
        lambda variable: SimpleNamespace(_execution_engine=_MarkingEngine(variable._execution_engine)),
    )


class _MarkingEngine:
    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        if name != "run_backward" or threading.current_thread().name == __name__:
            return getattr(self._engine, name)
        _survey_once()
        # The callable dies when its call returns. A wrapper would show in tracebacks, and to torch.compile.
        run = partial(self._engine.run_backward)
        library.load().gp_backward_begins()
        weakref.finalize(run, library.load().gp_backward_ends)
        return run


@cache
def _survey_once() -> None:
    """Never before the code's own backward(): the engine's first run starts threads that forbid a fork.

    A new thread is under none of the modes and hooks that the code has set.
    """
    compiles_backward = getattr(
        sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", 0
    )
    if _found().next_number and not compiles_backward:
        surveyor = threading.Thread(target=_survey, name=__name__, daemon=True)
        surveyor.start()
        surveyor.join(5)


def _survey() -> None:
    """Runs a node with a known number, and looks for the one thread-local word that leads to it meanwhile."""
    torch, found = sys.modules["torch"], _found()
    places: list[tuple[int, list[int]]] = []
    # Through this file a wrong address is an error, and not a crash.
    with suppress(Exception), open("/proc/self/mem", "rb", buffering=0) as memory:

        def words(address: int, count: int) -> list[int]:
            with suppress(OSError, OverflowError):
                return list(np.frombuffer(os.pread(memory.fileno(), 8 * count, address), np.uint64).tolist())
            return []

        def storage() -> list[int]:
            size = ctypes.c_size_t()
            return words(library.load().gp_torch_storage(ctypes.byref(size)) or 0, size.value // 8)

        def look(_: object) -> None:
            nodes = ((slot, words(word, _NODE_WORDS)) for slot, word in enumerate(storage()) if word)
            places.extend((slot, node) for slot, node in nodes if _TELLTALE in node)

        thread = ctypes.CFUNCTYPE(c_uint64)(found.thread_number)()
        copy = torch.ones((), device="cpu", requires_grad=True).clone()
        copy.grad_fn._set_sequence_nr(_TELLTALE)
        copy.grad_fn.register_prehook(look)
        copy.backward()
        [(slot, node)] = [(slot, node) for slot, node in places if not storage()[slot]]
        # After the number come the node's depth, a flag and the thread.
        if node[(number := node.index(_TELLTALE)) + 3] == thread:
            found.node_slot, found.number, found.thread = 8 * slot, 8 * number, 8 * (number + 3)
            library.load().gp_read_autograd(ctypes.byref(found))
