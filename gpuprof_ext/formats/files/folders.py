"""The files of a job: those in a folder, or those that a name with {rank} or * stands for."""

import os
import re
from typing import NamedTuple

from ...model.errors import TraceFileError
from . import storage

_PATTERN = re.compile(r"\{(rank|pid|host)\}|\*")
_ARCHIVE = re.compile(r"\.(?:(zip)|tar|tar\.(?:gz|bz2|xz)|tgz)$", re.IGNORECASE)
_DEEPEST = 6


class File(NamedTuple):
    path: str
    size: int

    @property
    def name(self) -> str:
        return re.split(r"[/\\]", storage.innermost(self.path))[-1]


def is_pattern(path: str) -> bool:
    return bool(_PATTERN.search(path)) and not os.path.exists(path)


def _inside(path: str) -> str:
    """An archive stands for the folder at its top."""
    archive = _ARCHIVE.search(storage.innermost(path))
    if not archive or is_pattern(path) or os.path.isdir(path):
        return path
    return f"{'zip' if archive[1] else 'tar'}://::{path if storage.is_url(path) else os.path.abspath(path)}"


def is_folder(path: str) -> bool:
    if _inside(path) != path:
        return True
    if not storage.is_url(path):
        return os.path.isdir(path)
    # Spares the server a question, and a web server has no folders to speak of.
    link = storage.innermost(path)
    if link.lower().endswith((".json", ".gz", ".sqlite", ".pb")) or link.startswith(("http://", "https://")):
        return False
    try:
        filesystem, inner = storage.filesystem_of(path)
        return not inner or bool(filesystem.isdir(inner))
    except Exception:  # reading it as a file will name the cause
        return False


def subfolder(folder: str, name: str) -> str | None:
    folder = _inside(folder)
    link = storage.innermost(folder)
    path = folder.replace(link, link + "/" * (not link.endswith("/")) + name, 1)
    return path if is_folder(path) else None


def files_in(location: storage.Location, wanted: re.Pattern[str] | None = None) -> list[File]:
    """A pattern's files, or the wanted files of a folder. If it has none, those of its nearest subfolders."""
    path = _inside(storage.locate(location))
    try:
        filesystem, inner = storage.filesystem_of(path)
        # The job may have written more since fsspec last looked.
        filesystem.invalidate_cache()
        if is_pattern(path):
            listings = iter([filesystem.glob(_PATTERN.sub("*", inner), detail=True)])
            wanted = None
        else:
            listings = (filesystem.find(inner, depth, detail=True) for depth in range(1, _DEEPEST + 1))
        files: list[File] = []
        for listing in listings:
            files = [
                File(storage.beside(path, inner, name), about.get("size") or 0)
                for name, about in listing.items()
                if about["type"] != "directory" and not _is_hidden(name, inner)
            ]
            if chosen := [file for file in files if not wanted or wanted.search(file.name)]:
                return sorted(chosen, key=lambda file: (len(file.path), file.path))
    except TraceFileError:
        raise
    except Exception as error:  # back ends raise all kinds
        raise TraceFileError(f"Cannot list {os.fspath(location)}: {error}.") from None
    if not files:
        raise TraceFileError(
            f"Cannot read {os.fspath(location)}: no file is there. Give the folder that the ranks wrote to."
        )
    return []


def _is_hidden(name: str, folder: str) -> bool:
    """Also within a hidden subfolder, such as Jupyter's checkpoints."""
    *folders, file = name.split("/")
    below = folders[len(folder.rstrip("/").split("/")) if folder else 0 :]
    return any(part.startswith(".") and part != "." for part in (*below, file))
