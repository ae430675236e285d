"""The formats that are read. A file's content chooses among them, never its name."""

import re
from collections.abc import Callable
from typing import NamedTuple

from ..model.errors import MemoryFileError, TraceFileError
from ..model.events import Events
from . import json_trace, memory_files
from .chrome.hip import with_grids_in_blocks
from .files import limits
from .files.unpack import Source, opened
from .finishing import finish
from .nsight import reader as nsight
from .xplane import reader as xplane


class Format(NamedTuple):
    suffix: str  # by which its files are found in a folder, with or without .gz
    recognises: Callable[[bytes], object]  # is given Source.head
    read: Callable[[Source], Events]  # refuses by raising Unusable
    finish: Callable[[Events], Events] = finish


# The first that recognises a file reads it. The last two finish their events themselves.
FORMATS = [
    Format(".sqlite", nsight.is_export, nsight.read_export),
    Format(".nsys-rep", nsight.is_report, nsight.read_report),
    Format(".xplane.pb", xplane.recognises, xplane.read, with_grids_in_blocks),
    Format(".json", json_trace.recognises, json_trace.read, with_grids_in_blocks),
]
_OTHER_FILES = {
    rb"(\xef\xbb\xbf)?\s*<": "it is a web page, not a trace. A download may have led to a sign-in page.",
    rb"version https://git-lfs": "it is a Git LFS pointer, not a trace. Run `git lfs pull`.",
    rb"PK\x03\x04|BZh|\xfd7zXZ|\(\xb5/\xfd|.{257}ustar *\0": (
        "it is an archive. Unpack it: only gzip is read."
    ),
    rb"NVR\0": "it is a report of Nsight Compute, which has no timeline. Record with `nsys profile`.",
    rb"": "it is not JSON, nor another trace. Give a .json, .sqlite, .nsys-rep or .xplane.pb file.",
}
_MEMORY_FILES = {
    rb"\x80[\x02-\x05]": (
        "it is a pickle, not a trace. For flight-recorder dumps, use `gpuprof hang`, and for torch's memory "
        "snapshots `gpuprof memory` or %gpumem --open."
    ),
    memory_files.START: "it is a measurement of memory. Use `gpuprof memory` or %gpumem --open.",
}


def read_file(path: str) -> Events:
    try:
        with opened(path) as source:
            for sign, reason in _MEMORY_FILES.items():
                if re.match(sign, source.head):
                    raise MemoryFileError(f"Cannot read {path}: {reason}")
            chosen = _format_of(source.head)
            return chosen.finish(chosen.read(source).warn(*dict.fromkeys(source.warnings)))
    except limits.Unusable as cause:
        raise TraceFileError(f"Cannot read {path}: {cause}") from None
    except OSError as error:  # as when a temporary copy fills the disk
        raise TraceFileError(f"Cannot read {path}: {error.strerror or error}.") from None
    except RecursionError:
        raise TraceFileError(f"Cannot read {path}: {limits.too_deep()}") from None
    except MemoryError:
        raise TraceFileError(f"Cannot read {path}: there is not enough memory for it.") from None


def _format_of(head: bytes) -> Format:
    for each in FORMATS:
        if each.recognises(head):
            return each
    raise limits.Unusable(next(cause for sign, cause in _OTHER_FILES.items() if re.match(sign, head, re.S)))
