"""Telling the user's code from that of libraries."""

import functools
import linecache
import os
from pathlib import Path
from types import CodeType, FrameType

from ..model.events import Frame
from ..model.masking import source_line
from ..model.source_names import CELL_HEADER, cell_label, library_paths, short_path

# A file, a line and a function. A plain tuple, since one is made for each line that runs.
Place = tuple[str, int, str]

_OWN_FOLDER = str(Path(__file__).parents[1]) + os.sep


def is_users(code: CodeType) -> bool:
    # The methods of every dataclass and named tuple are made from a string.
    return _is_users_file(code.co_filename) and (code.co_filename != "<string>" or code.co_name == "<module>")


@functools.lru_cache(maxsize=4096)
def is_cell(file: str) -> bool:
    return bool(cell_label(file))


@functools.lru_cache(maxsize=4096)
def _is_users_file(file: str) -> bool:
    return is_cell(file) or not any(part in file for part in (_OWN_FOLDER, *library_paths()))


def is_header(frame: FrameType) -> bool:
    """Whether the frame stands on the line of one of our cell magics."""
    file = frame.f_code.co_filename
    return is_cell(file) and linecache.getline(file, frame.f_lineno).startswith(CELL_HEADER)


def for_report(place: Place) -> Frame:
    file, line, function = place
    source = source_line(file, line).strip()
    return Frame(cell_label(file) or short_path(file), line, function, "user", source)
