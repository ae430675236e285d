"""What a recording borrows from torch while it lasts. Each hook registers its own undoing."""

import gc
import sys
import threading
import timeit
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from .threads import as_pending_call


def imported_torch() -> Any:
    """torch if the user has imported it, and None while that import is still running."""
    torch = sys.modules.get("torch")
    return None if not torch or getattr(torch.__spec__, "_initializing", False) else torch


def torch_is_profiling() -> bool:
    """emit_nvtx counts as torch's profiler too, but it leaves CUPTI alone."""
    if not (torch := imported_torch()):
        return False
    if torch._C._autograd._profiler_enabled():
        return bool(torch._C._autograd._profiler_type().name != "NVTX")
    # It may be running on another thread.
    return bool(torch.autograd.profiler._is_profiler_enabled)


def torch_has_profiled() -> bool:
    torch = imported_torch()
    return bool(torch and getattr(torch.autograd.profiler.KinetoStepTracker, "_step_dict", True))


def torch_has_graphs() -> bool:
    graph = imported_torch().cuda.CUDAGraph
    return any(type(each) is graph for each in gc.get_objects())


def replace_attribute(undo: ExitStack, owner: Any, name: str, make: Callable[[Any], Any]) -> None:
    """These names are private to torch, so one that has gone is left alone."""
    if original := getattr(owner, name, None):
        undo.callback(setattr, owner, name, original)
        setattr(owner, name, make(original))


def before_profiler_starts(undo: ExitStack, torch: Any, give_way: Callable[[], None]) -> None:
    """torch.profiler would take CUPTI's buffers in the middle of a trace, and spoil both results."""

    def giving_way_first(prepare: Callable[..., Any]) -> Callable[..., Any]:
        def prepare_profiler(*args: Any, **kwargs: Any) -> Any:
            give_way()
            return prepare(*args, **kwargs)

        return prepare_profiler

    replace_attribute(undo, torch.autograd.profiler, "_prepare_profiler", giving_way_first)


def after_optimizer_steps(undo: ExitStack, count: Callable[[], None]) -> None:
    """Only the first optimizer that steps is counted: an iteration may use several."""
    first: list[weakref.ref[Any]] = []

    def hook(optimizer: Any, *_: Any) -> None:
        if not first or first[0]() is None:
            first[:] = [weakref.ref(optimizer)]
        if first[0]() is optimizer:
            count()

    undo.callback(sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(hook).remove)


def operator_cost(torch: Any, shapes: bool) -> int:
    """What `emit_operators` adds to an operator here, in nanoseconds. Nothing may be recording."""
    tensor = torch.zeros(1, 1, 1, device="cpu")

    def nanoseconds() -> float:
        return min(timeit.repeat(partial(tensor.add_, tensor), number=50, repeat=5)) / 50 * 1e9

    plain = nanoseconds()
    with ExitStack() as undo:
        emit_operators(undo, torch, shapes)
        return max(round(nanoseconds() - plain), 0)


def emit_operators(undo: ExitStack, torch: Any, shapes: bool) -> Callable[[], object]:
    """As emit_nvtx does, without its synchronising. Both ends must run on the same thread.

    Any thread can call the result, to silence the main thread's operators before that end.
    """
    profiler = torch.autograd.profiler
    if torch._C._autograd._profiler_enabled():
        return lambda: None
    off = [False] * 4
    config = profiler.ProfilerConfig(
        profiler.ProfilerState.NVTX, shapes, *off, profiler._ExperimentalConfig()
    )
    profiler._enable_profiler(config, set())
    undo.callback(profiler._disable_profiler)
    if threading.current_thread() is not threading.main_thread():
        return lambda: None
    # Ending the profiler is safe only outside torch's own scopes, but this switch is safe anywhere.
    switch, positions = torch.autograd._enable_record_function, [False]
    undo.callback(switch, True)
    undo.callback(positions.clear)
    return as_pending_call(partial(sum, map(bool, map(switch, positions))))
