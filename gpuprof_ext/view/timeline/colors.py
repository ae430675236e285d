"""The colour of each event. A name has the same colour in every trace."""

import zlib

import numpy as np
from numpy.typing import NDArray

from ...analysis.tables.breakdown import KINDS
from ...model.calls import blocking_calls
from ...model.events import CALL_KINDS, DIRECTIONS, Events, Kind
from ...model.kernel_names import short_name

# Okabe and Ito's colours for GPU work, and Paul Tol's light ones for scopes: both were made for
# colour-blind readers. What must be told apart, such as the direction of a copy, also has its own row.
_WORK = ("#0072b2", "#56b4e9", "#009e73", "#e69f00", "#cc79a7", "#d55e00")
_SCOPES = ("#77aadd", "#99ddff", "#44bb99", "#bbcc33", "#eedd88", "#ffaabb")
PALETTE = (*_WORK, *_SCOPES, "#9aa5b5")
BLUE, _, _GREEN, _ORANGE, _PURPLE, _VERMILION = range(len(_WORK))
_GREY = len(PALETTE) - 1
OF_KINDS = dict(zip(KINDS, (*_WORK[:5], _SCOPES[3], _WORK[5], _SCOPES[4], PALETTE[_GREY]), strict=True))
_STEP = "ProfilerStep#"
_COPIES = {"HtoD": _GREEN, "DtoH": _PURPLE}


def labels(events: Events) -> list[str]:
    """For each name, what to write on its events: kernels go by their short names."""
    texts = [name.replace(_STEP, "Step ") if name.startswith(_STEP) else name for name in events.names]
    for name in np.flatnonzero(np.bincount(events.name[events.kind == Kind.KERNEL])):
        texts[name] = short_name(texts[name])
    return texts


def colors(events: Events, texts: list[str]) -> NDArray[np.uint8]:
    """Indices into PALETTE."""
    hashes = np.array([zlib.crc32(text.encode(errors="replace")) for text in texts], np.uint32)
    by_kind = np.empty((len(Kind), len(texts)), np.uint8)
    by_kind[:] = len(_WORK) + hashes % len(_SCOPES)
    by_kind[Kind.KERNEL] = hashes % len(_WORK)
    by_kind[[*CALL_KINDS, Kind.MEMSET, Kind.SYNC, Kind.STEP, Kind.OTHER, Kind.SAMPLE]] = _GREY
    by_kind[Kind.GPU_RANGE, np.array([name.startswith(_STEP) for name in events.names], bool)] = _GREY
    chosen: NDArray[np.uint8] = by_kind[events.kind, events.name]
    copies = np.flatnonzero(events.kind == Kind.MEMCPY)
    by_direction = np.array([_COPIES.get(direction, _ORANGE) for direction in DIRECTIONS])
    chosen[copies] = by_direction[events.detail_of("direction", copies)]
    chosen[blocking_calls(events)] = _VERMILION
    return chosen


def ink(color: int) -> str:
    """The colour of text on an event."""
    return "#ffffff" if color in (BLUE, _GREEN, _VERMILION) else "#111418"
