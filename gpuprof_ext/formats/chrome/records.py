"""The events of a Chrome trace as they are decoded. Values stay raw JSON until they are needed."""

from collections.abc import Callable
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
    *("correlation", "device", "stream", "grid", "block", "registers per thread", "shared memory"),
    *("graph id", "bytes", "fromDevice", "toDevice", "Input dims", "name"),
    *("Sequence number", "Fwd thread id"),
    *("copy kind", "src kind", "dst kind", "memory kind"),
    *("Device Type", "Device Id", "Total Allocated", "Total Reserved"),
    *("correlation_id", "kernel_details", "memcpy_details", "memset_details", "cuda_graph_id", "step_num"),
)
_KEYS = {key.replace(" ", "_"): key for key in (*_READ_ARGS, *KEPT_ARGS)}
Args: Any = msgspec.defstruct(
    "Args", [(field, Raw, NULL) for field in _KEYS], rename=_KEYS, omit_defaults=True, gc=False
)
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
    id: Raw = NULL
    args: Args | None = None


class Sample(msgspec.Struct, gc=False):
    """An event as a counter's sample, whose arguments may have any names."""

    ph: str = ""
    args: dict[str, Raw] | None = None


class _OwnArgs(msgspec.Struct, gc=False):
    correlation: Raw = NULL
    link: Raw = NULL
    bytes: Raw = NULL
    value: Raw = NULL


class ExportRecord(msgspec.Struct, gc=False):
    """An event of our own export, which keeps everything else in tables."""

    ph: str = ""
    gp: Raw = NULL
    ts: Raw = NULL
    dur: Raw = NULL
    args: _OwnArgs = msgspec.field(default_factory=_OwnArgs)


_encode = msgspec.json.Encoder().encode
_decode_floats = msgspec.json.Decoder(list[float | None], strict=False).decode
_decode_integers = msgspec.json.Decoder(list[int | None], strict=False).decode
_EXACT_US = 2.0**43  # below this, a double holds microseconds to the nanosecond
_LATEST_US = 2.0**62 / 1000


def _numbers(values: list[Raw], convert: Callable[[bytes], NDArray[Any]]) -> NDArray[Any]:
    """All at once, unless one is no such number: that then counts as null."""
    try:
        return convert(_encode(values))
    except (msgspec.DecodeError, UnicodeDecodeError, OverflowError):
        singles = [[NULL]] if len(values) == 1 else [[value] for value in values]
        return np.concatenate([_numbers(single, convert) for single in singles])


def floats(values: list[Raw]) -> NDArray[np.float64]:
    """NaN for whatever is not a number."""
    return _numbers(values, lambda text: np.array(_decode_floats(text), np.float64))


def whole_numbers(values: list[Raw]) -> NDArray[np.int64]:
    return _numbers(
        values, lambda text: np.array([UNKNOWN if n is None else n for n in _decode_integers(text)], np.int64)
    )


def nanoseconds(values: list[Raw]) -> Times:
    """Exact times from microseconds, or NO_TIME."""
    micro = floats(values)
    known = np.abs(micro) < _LATEST_US
    micro[~known] = 0
    whole = np.floor(micro)
    times = whole.astype(np.int64) * 1000 + np.rint((micro - whole) * 1000).astype(np.int64)
    if (is_coarse := np.abs(micro) >= _EXACT_US).any() and b"." in _encode(values):
        coarse = np.flatnonzero(is_coarse).tolist()
        times[coarse] = [round(Decimal(_digits(values[index])) * 1000) for index in coarse]
    times[~known] = NO_TIME
    return times


def _digits(number: Raw) -> str:
    text = bytes(number).decode()
    return msgspec.json.decode(text, type=str) if text[0] == '"' else text


def integer(value: Any, unknown: Any = None, bits: int = 63) -> Any:
    """A decoded value as a whole number of at most so many bits, however it was written."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)  # msgspec refuses those from 2**53 up, such as a time since the epoch
    try:
        number = msgspec.convert(value, int, strict=False)
    except msgspec.ValidationError:
        return unknown
    return number if number.bit_length() <= bits else unknown
