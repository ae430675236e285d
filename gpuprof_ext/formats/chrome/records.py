"""The events of a Chrome trace as they are decoded. Values stay raw JSON until they are needed."""

from decimal import Decimal
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw
from numpy.typing import NDArray

from ...model.events import UNKNOWN
from ...model.intervals import Times

NULL = Raw(b"null")
NO_TIME = np.iinfo(np.int64).min

# These go into Events.arg_sets. Ids that differ for every event, such as "External id", do not.
KEPT_ARGS = (
    "Input Dims",
    "Input type",
    "Input Strides",
    "Collective name",
    "In msg nelems",
    "Out msg nelems",
    "In split size",
    "Out split size",
    "Group size",
    "dtype",
    "Process Group Name",
    "Process Group Description",
    "Process Group Ranks",
    "Seq",
    "Src Rank",
    "Dst Rank",
    "cuda_sync_kind",
    "wait_on_stream",
    "wait_on_cuda_event_id",
    "wait_on_cuda_event_record_corr_id",
    "hlo_module",
    "hlo_op",
)
# These go into other columns.
_READ_ARGS = (
    *("device", "stream", "grid", "block", "registers per thread", "shared memory"),
    *("graph id", "bytes", "fromDevice", "toDevice", "Input dims", "name", "Fwd thread id"),
    *("copy kind", "src kind", "dst kind", "memory kind"),
    *("kernel_details", "memcpy_details", "memset_details", "cuda_graph_id", "step_num"),
)
# These differ from event to event, so they are decoded at once.
_NUMBERS = (
    *("correlation", "correlation_id", "Sequence number"),
    *("Device Type", "Device Id", "Total Allocated", "Total Reserved"),
)
_KEYS = {key.replace(" ", "_"): key for key in (*_NUMBERS, *_READ_ARGS, *KEPT_ARGS)}
_FIELDS = [(field, Any, None) if key in _NUMBERS else (field, Raw, NULL) for field, key in _KEYS.items()]
Args: Any = msgspec.defstruct("Args", _FIELDS, rename=_KEYS, omit_defaults=True, gc=False)
NO_ARGS = Args()


class Record(msgspec.Struct, gc=False):
    """An event of anybody's trace."""

    ph: str = ""
    cat: Raw = NULL
    name: Raw = NULL
    pid: Raw = NULL
    tid: Raw = NULL
    ts: Raw = NULL
    dur: Raw = NULL
    id: Any = None
    args: Args | None = None


class Sample(msgspec.Struct, gc=False):
    """An event as a counter's sample, whose arguments may have any names."""

    ph: str = ""
    args: dict[str, Raw] | None = None


class _OwnArgs(msgspec.Struct, gc=False):
    correlation: Any = UNKNOWN
    link: Any = 0
    bytes: Raw = NULL
    value: Raw = NULL


class ExportRecord(msgspec.Struct, gc=False):
    """An event of our own export, which keeps everything else in tables."""

    ph: str = ""
    gp: Any = UNKNOWN
    ts: Raw = NULL
    dur: Raw = NULL
    args: _OwnArgs = msgspec.field(default_factory=_OwnArgs)


_encode = msgspec.json.Encoder().encode
_decode_floats = msgspec.json.Decoder(list[float | None], strict=False).decode
_EXACT_US = 2.0**43  # below this, a double holds microseconds to the nanosecond
_LATEST_US = 2.0**62 / 1000


def floats(values: list[Raw]) -> NDArray[np.float64]:
    """All at once, unless one is no number: that then counts as NaN."""
    try:
        return np.fromiter(_decode_floats(_encode(values)), np.float64, len(values))
    except (msgspec.DecodeError, UnicodeDecodeError):
        return np.concatenate([floats([each]) for each in values]) if len(values) > 1 else np.array([np.nan])


def whole_numbers(values: list[Any]) -> NDArray[np.int64]:
    """From decoded values. UNKNOWN for whatever is no such number."""
    try:
        return np.fromiter(msgspec.convert(values, list[int], strict=False), np.int64, len(values))
    except (msgspec.ValidationError, OverflowError):
        return np.array([integer(value, UNKNOWN) for value in values], np.int64)


def nanoseconds(values: list[Raw]) -> Times:
    """Exact times from microseconds, or NO_TIME."""
    micro = floats(values)
    if np.abs(micro).max(initial=0) < _EXACT_US / 4:  # then even the product is exact
        return np.rint(micro * 1000).astype(np.int64)
    unknown = ~(np.abs(micro) < _LATEST_US)
    micro[unknown] = 0
    whole = np.floor(micro)
    times = whole.astype(np.int64) * 1000 + np.rint((micro - whole) * 1000).astype(np.int64)
    if (is_coarse := np.abs(micro) >= _EXACT_US).any() and b"." in _encode(values):
        coarse = np.flatnonzero(is_coarse).tolist()
        times[coarse] = [round(Decimal(_digits(values[index])) * 1000) for index in coarse]
    times[unknown] = NO_TIME
    return times


def _digits(number: Raw) -> str:
    text = bytes(number).decode()
    return msgspec.json.decode(text, type=str) if text[0] == '"' else text


def integer(value: Any, unknown: Any = None, bits: int = 63) -> Any:
    """A decoded value as a whole number of at most so many bits, however it was written."""
    if value is None:
        return unknown
    if isinstance(value, float) and value.is_integer():
        value = int(value)  # msgspec refuses those from 2**53 up, such as a time since the epoch
    try:
        number = msgspec.convert(value, int, strict=False)
    except msgspec.ValidationError:
        return unknown
    return number if number.bit_length() <= bits else unknown
