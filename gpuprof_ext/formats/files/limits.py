"""How large and how deep a file may be. Past these, it is refused before it can exhaust the machine."""

import re
import sys

import numpy as np

from ...model.units import format_memory

UNPACKED_BYTES = 32 * 2**30
# Of one event, or of what stands before or after the list of events.
VALUE_BYTES = 64 * 2**20
# Our own exports keep their tables before the list, and must always open again.
OWN_HEADER_BYTES = 2 * 2**30
MESSAGE_BYTES = 2 * 2**30  # of protobuf
# Real traces shrink up to about 30 times; only endless repetition gets near this. Small files are exempt.
PACKING_RATIO = 200
PACKING_EXEMPT_BYTES = 16 * 2**20
NESTING = 100
# Past this many, a file with more damaged places than events is not worth going through.
DAMAGED_PLACES = 10_000

_STRING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"?', re.DOTALL)
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")] = 1
_STEPS[list(b"]}")] = -1


class Unusable(Exception):
    """Why a file cannot be read, as words that follow "Cannot read FILE: "."""


def too_large() -> Unusable:
    return Unusable(
        f"it unpacks to more than {format_memory(UNPACKED_BYTES)}, the limit. Record a shorter window."
    )


def too_deep() -> Unusable:
    return Unusable(f"its JSON is nested more than {NESTING} levels deep, which no profiler writes.")


def check_nesting(text: bytes, levels_around: int = 0) -> None:
    allowed = NESTING - levels_around
    if text.count(b"[") + text.count(b"{") <= allowed:
        return
    steps = _STEPS[np.frombuffer(_STRING.sub(b"", text), np.uint8)]
    if np.cumsum(steps[steps != 0], dtype=np.int32).max(initial=0) > allowed:
        raise too_deep()


def guard_stack(text: bytes) -> None:
    """Parsers stop at the recursion limit. Where that has been raised, the C stack would overflow first."""
    if sys.getrecursionlimit() > 5000:
        check_nesting(text)
