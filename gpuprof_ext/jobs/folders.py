"""The files of a job: those in a folder, or those that a name with {rank} or * stands for."""

import os
import re
from typing import NamedTuple

from ..formats import storage
from ..model.errors import TraceFileError

_PATTERN = re.compile(r"\{(rank|pid|host)\}|\*")


class File(NamedTuple):
    path: str
    size: int

    @property
    def name(self) -> str:
        return re.split(r"[/\\]", self.path)[-1]


def is_pattern(path: str) -> bool:
    return bool(_PATTERN.search(path)) and not os.path.exists(path)


def is_folder(path: str) -> bool:
    if not storage.is_url(path):
        return os.path.isdir(path)
    # Spares the server a question, and a web server has no folders to speak of.
    if path.lower().endswith((".json", ".gz")) or path.startswith(("http://", "https://")):
        return False
    filesystem, inner = storage.filesystem_of(path)
    try:
        return bool(filesystem.isdir(inner))
    except Exception:  # reading it as a file will name the cause
        return False


def files_in(location: storage.Location) -> list[File]:
    """A folder's own files or, if it has none, those of its subfolders. Hidden ones are left out."""
    path = storage.locate(location)
    filesystem, inner = storage.filesystem_of(path)
    try:
        # The job may have written more since fsspec last looked.
        filesystem.invalidate_cache()
        if is_pattern(path):
            found = filesystem.glob(_PATTERN.sub("*", inner), detail=True)
        else:
            found = filesystem.find(inner, 1, detail=True) or filesystem.find(inner, 2, detail=True)
    except Exception as error:  # back ends raise all kinds
        raise TraceFileError(f"Cannot list {path}: {error}.") from None
    files = [
        File(filesystem.unstrip_protocol(name) if storage.is_url(path) else name, about.get("size") or 0)
        for name, about in found.items()
        if about["type"] != "directory"
    ]
    if not (files := [file for file in files if not file.name.startswith(".")]):
        raise TraceFileError(
            f"Cannot read {path}: no file is there. Give the folder that the ranks wrote to."
        )
    return sorted(files, key=lambda file: (len(file.path), file.path))
