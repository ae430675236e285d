"""Telling the user's code from that of libraries."""

import functools
import linecache
import os
import re
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

from ..model.events import Frame
from ..model.source_names import cell_label, short_path

_LIBRARY = re.compile(r"[/\\](site|dist)-packages[/\\]|torchinductor_|^<(frozen|eval_with_key)")
_LIBRARY_FOLDERS = (str(Path(__file__).parents[1]) + os.sep, sysconfig.get_path("stdlib"))


@functools.lru_cache(maxsize=4096)
def is_users(file: str) -> bool:
    # Wherever IPython is installed is a folder of libraries, whatever its name. torch may be a checkout.
    homes = [
        str(Path(module.__file__).parents[depth]) + os.sep
        for name, depth in (("IPython", 1), ("torch", 0))
        if (module := sys.modules.get(name)) and module.__file__
    ]
    return not _LIBRARY.search(file) and not file.startswith((*_LIBRARY_FOLDERS, *homes))


class Place(NamedTuple):
    file: str
    line: int
    function: str

    def for_report(self) -> Frame:
        source = linecache.getline(self.file, self.line).strip()
        return Frame(cell_label(self.file) or short_path(self.file), self.line, self.function, "user", source)
