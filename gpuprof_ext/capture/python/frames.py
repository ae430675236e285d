"""Tells the native collector how to read this interpreter's frames (see native/python/stacks.c)."""

import ctypes
import os
import sys
import sysconfig
from ctypes import c_char_p, c_uint64, c_void_p
from functools import cache
from types import CodeType, FrameType
from typing import NamedTuple

from ...model.source.user_code import OWN_FOLDER, library_paths
from ..settings import Settings

ABSENT = 2**64 - 1


class Offsets(NamedTuple):
    """Of the fields that are read, in CPython's thread state, frames, code objects and strings."""

    top: int
    top_indirection: int
    previous: int
    code: int
    instruction: int
    locals: int
    owner: int
    bytecode: int
    filename: int
    name: int
    line_table: int
    first_line: int
    version: int
    ascii_text: int
    wide_text: int


OFFSETS = {
    (3, 10): Offsets(24, ABSENT, 24, 32, 96, 352, ABSENT, ABSENT, 104, 112, 120, 40, ABSENT, 48, 72),
    (3, 11): Offsets(56, 8, 48, 32, 56, 72, 69, 184, 112, 120, 136, 72, ABSENT, 48, 72),
    (3, 12): Offsets(56, 0, 8, 0, 56, 72, 70, 192, 112, 120, 136, 68, 92, 40, 56),
    (3, 13): Offsets(72, ABSENT, 8, 0, 56, 72, 70, 200, 112, 120, 136, 68, 92, 40, 56),
    (3, 14): Offsets(72, ABSENT, 8, 0, 56, 80, 74, 208, 112, 120, 136, 68, 92, 40, 56),
    (3, 15): Offsets(72, ABSENT, 8, 0, 56, 80, 74, 208, 112, 120, 136, 68, 92, 40, 56),
}


class Interpreter(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("thread_state", "line_at", "code_type", "dict_type")),
        *((name, c_uint64) for name in (*Offsets._fields, "keep_libraries")),
        *((name, c_char_p) for name in ("own_paths", "library_paths")),
    )


def are_wanted(settings: Settings) -> bool:
    return settings.lines or settings.stacks or settings.ops


def interpreter(settings: Settings) -> Interpreter | None:
    """None if this Python's frames cannot be read safely."""
    if not (offsets := verified_offsets()):
        return None
    return Interpreter(
        ctypes.cast(ctypes.pythonapi.PyGILState_GetThisThreadState, c_void_p),
        ctypes.cast(ctypes.pythonapi.PyCode_Addr2Line, c_void_p),
        id(CodeType),
        id(dict),
        *offsets,
        settings.stacks,
        _run_of(OWN_FOLDER),
        _run_of(*library_paths()),
    )


def _run_of(*parts: str) -> bytes:
    return b"".join(os.fsencode(part) + b"\0" for part in parts)


@cache
def verified_offsets() -> Offsets | None:
    """The table's row, if following it leads to what Python itself reports."""
    offsets = OFFSETS.get(sys.version_info[:2])
    if not offsets or sys.implementation.name != "cpython" or sysconfig.get_config_var("Py_GIL_DISABLED"):
        return None
    try:
        # Through this file a wrong address is an error, and not a crash.
        with open("/proc/self/mem", "rb", buffering=0) as memory:
            return offsets if _leads_here(_Memory(memory.fileno()), offsets) else None
    except (OSError, OverflowError):
        return None


class _Memory(NamedTuple):
    file: int

    def number(self, address: int, size: int = 8) -> int:
        return int.from_bytes(os.pread(self.file, size, address), sys.byteorder)

    def holds_text(self, text: str, offset: int, width: int, is_ascii: bool) -> bool:
        state = self.number(id(text) + 32, 1) & 0x7C
        first = self.number(id(text) + offset, width)
        return state == width << 2 | 0x20 | is_ascii << 6 and first == ord(text[0])


def _leads_here(memory: _Memory, offsets: Offsets) -> bool:
    thread_state = ctypes.PYFUNCTYPE(c_void_p)(("PyGILState_GetThisThreadState", ctypes.pythonapi))()
    # The innermost frame is that of the reading call itself, so it is read from this one.
    frame = int.from_bytes(os.pread(memory.file, 8, thread_state + offsets.top), sys.byteorder)
    if offsets.top_indirection != ABSENT:
        frame = int.from_bytes(os.pread(memory.file, 8, frame + offsets.top_indirection), sys.byteorder)
    return (
        memory.number(frame + offsets.locals) & ~3 == id(memory)
        and _is_frame(memory, offsets, memory.number(frame + offsets.previous), sys._getframe(1))
        and (offsets.version == ABSENT or _numbers_code(memory, offsets.version))
        and memory.holds_text("ascii", offsets.ascii_text, 1, True)
        and memory.holds_text("→", offsets.wide_text, 2, False)
    )


def _numbers_code(memory: _Memory, offset: int) -> bool:
    copies = [_numbers_code.__code__.replace() for _ in range(3)]
    first, second, third = (memory.number(id(code) + offset, 4) for code in copies)
    return first < second < third < first + 1000


def _is_frame(memory: _Memory, offsets: Offsets, address: int, frame: FrameType) -> bool:
    # Under a debugger or torch.compile, a frame that belongs to C can lie in between.
    while offsets.owner != ABSENT and memory.number(address + offsets.owner, 1) >= 3:
        address = memory.number(address + offsets.previous)
    code = frame.f_code
    if offsets.bytecode == ABSENT:
        instruction = 2 * memory.number(address + offsets.instruction, 4)
    else:
        instruction = memory.number(address + offsets.instruction) - id(code) - offsets.bytecode
    return (
        memory.number(address + offsets.code) & ~3 == id(code)
        and instruction == frame.f_lasti
        and memory.number(id(code) + offsets.filename) == id(code.co_filename)
        and memory.number(id(code) + offsets.name) == id(code.co_name)
        and memory.number(id(code) + offsets.line_table) == id(code.co_linetable)
        and memory.number(id(code) + offsets.first_line, 4) == code.co_firstlineno
    )
