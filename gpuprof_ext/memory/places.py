"""Telling the user's code from that of libraries."""

import functools
import linecache
import os
import re
import sys
import sysconfig
from pathlib import Path
from types import CodeType
from typing import NamedTuple

from ..model.events import Frame
from ..model.source_names import cell_label, short_path

_LIBRARY = re.compile(r"[/\\](site|dist)-packages[/\\]|torchinductor_|^<(frozen|eval_with_key)")
_STANDARD = sysconfig.get_path("stdlib")


def is_users(code: CodeType) -> bool:
    # The methods of every dataclass and named tuple are made from a string.
    is_generated = code.co_filename == "<string>" and code.co_name != "<module>"
    return not is_generated and _is_users_file(code.co_filename)


@functools.lru_cache(maxsize=4096)
def _is_users_file(file: str) -> bool:
    # Wherever IPython is installed is a folder of libraries, whatever its name. torch may be a checkout.
    homes = [
        _folder_of(module.__file__, depth)
        for name, depth in (("IPython", 1), ("torch", 0))
        if (module := sys.modules.get(name)) and module.__file__
    ]
    return not _LIBRARY.search(file) and not file.startswith((_folder_of(__file__, 1), _STANDARD, *homes))


@functools.cache
def _folder_of(file: str, depth: int) -> str:
    return str(Path(file).parents[depth]) + os.sep


class Place(NamedTuple):
    file: str
    line: int
    function: str

    def for_report(self) -> Frame:
        source = linecache.getline(self.file, self.line).strip()
        return Frame(cell_label(self.file) or short_path(self.file), self.line, self.function, "user", source)
