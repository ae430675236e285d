"""The native collector's shared library. %load_ext imports this, so it needs nothing heavy."""

import ctypes
import os
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

PATH = str(Path(__file__).with_name("libgpuprof.so"))
NVTX_VARIABLE = "NVTX_INJECTION64_PATH"
DETACHED, ATTACHED, SUBSCRIBED = range(3)


class Config(ctypes.Structure):
    _fields_ = (
        ("cupti", c_char_p),
        ("file", c_char_p),
        *((name, c_uint64) for name in ("warmup_ns", "duration_ns", "max_bytes")),
        *((name, c_uint32) for name in ("kernels", "copies", "memsets", "runtime_calls", "ranges")),
        ("drains_on_request", c_uint32),
    )


# Each function's result, then its arguments.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "gp_start": (c_char_p, POINTER(Config)),
    "gp_arm": (None,),
    "gp_close": (None,),
    "gp_drain": (None,),
    "gp_records_stay_on": (c_int, c_uint64),
    "gp_step_aside": (None,),
    "gp_come_back": (None,),
    "gp_decline_injection": (None,),
    "gp_give_up": (None,),
    "gp_wait": (c_int, c_int, c_uint64),
    "gp_note": (None, c_char_p),
    "gp_take": (c_size_t, c_int, c_void_p, c_size_t),
    "gp_await_records": (c_int, c_uint64, c_uint64),
    "gp_settled_until": (c_uint64,),
    "gp_opened": (c_uint64,),
    "gp_stop_spilling": (None,),
    "gp_close_at_cap": (None,),
    "gp_release": (None, c_uint64),
    "gp_captures_open": (c_int,),
    "gp_made_condition": (c_int,),
    "gp_graph_state": (c_int,),
    "gp_next_caller": (c_uint32,),
    "gp_bond": (c_int,),
    "gp_want_hold": (c_int, c_int),
    "gp_stand_still": (c_int,),
    "gp_await_hold": (c_int, c_uint64),
    "gp_parting_failure": (c_char_p,),
    "gp_read_frames": (None, c_void_p),
    "gp_torch_storage": (c_void_p, POINTER(c_size_t)),
    "gp_read_autograd": (None, c_void_p),
    "gp_sample": (c_int, c_int, c_uint64),
    "gp_watch_thread": (c_size_t, c_int, c_void_p, c_void_p, c_uint32, c_void_p, c_size_t),
    "gp_range_start": (c_uint64, c_char_p),
    "gp_range_end": (None, c_uint64),
    "gp_backward_begins": (None,),
    "gp_backward_ends": (None,),
    "gp_nvtx_pushes": (c_uint64,),
    "gp_pump": (None, c_void_p),
}


def is_built() -> bool:
    return os.path.exists(PATH)


@cache
def load() -> ctypes.CDLL:
    library = ctypes.CDLL(PATH)
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def is_attached() -> bool:
    return is_built() and load().gp_bond() != DETACHED


def is_subscribed() -> bool:
    return is_built() and load().gp_bond() == SUBSCRIBED


@cache
def with_the_gil(name: str) -> Callable[[int], object]:
    """A function of one number that keeps the GIL, so that no Python thread runs meanwhile."""
    return ctypes.PYFUNCTYPE(None, c_int)((name, load()))


def offer_to_nvtx() -> None:
    """Each library looks for an NVTX tool only once, at its first NVTX call, so this cannot be too early."""
    if is_built() and not os.environ.get(NVTX_VARIABLE):
        os.environ[NVTX_VARIABLE] = PATH


def withdraw_from_nvtx() -> None:
    if os.environ.get(NVTX_VARIABLE) == PATH:
        del os.environ[NVTX_VARIABLE]
