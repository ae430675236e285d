"""Which files of a Python stack are the user's, and what reports call them."""

import os
import re
import sys
import sysconfig
from typing import Any

# How the line of one of our cell magics begins, once it has been rewritten.
CELL_HEADER = "get_ipython().gpuprof("

_INSTALLED = re.compile(r".*/(?:site-packages|dist-packages|lib/python3\.\d+)/")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
# Code that torch generates, and frameworks that are installed in place, are libraries too.
_LIBRARY_PARTS = ("/site-packages/", "/dist-packages/", "<frozen ", "<eval_with_key>", "/torchinductor_")
_FRAMEWORKS = ("torch", "triton", "jax", "cupy", "numba", "IPython")


def running_shell() -> Any:
    """IPython's, or None."""
    shells = getattr(sys.modules.get("IPython.core.interactiveshell"), "InteractiveShell", None)
    return shells.instance() if shells and shells.initialized() else None


def library_paths() -> list[str]:
    """A file is a library's if its path holds one of these."""
    files = (getattr(sys.modules.get(name), "__file__", None) for name in _FRAMEWORKS)
    folders = [os.path.dirname(file) for file in files if file]
    # Wherever IPython is installed is a folder of libraries, unless the user works in it.
    homes = (os.path.dirname(folder) for folder in folders if folder.endswith("IPython"))
    folders += [home for home in homes if not _working_folder().startswith(home)]
    folders += filter(None, (_STANDARD_LIBRARY, os.environ.get("TORCHINDUCTOR_CACHE_DIR")))
    return [*(part.replace("/", os.sep) for part in _LIBRARY_PARTS), *(path + os.sep for path in folders)]


def cell_label(filename: str) -> str | None:
    shell = running_shell()
    label = shell and shell.compile.format_code_name(filename)
    return " ".join(label) if label else None


def short_path(path: str) -> str:
    """People publish traces, so a path says no more than it must."""
    if installed := _INSTALLED.match(path):
        return path[installed.end() :]
    if path.startswith(folder := f"{_working_folder()}/"):
        return path.removeprefix(folder)
    if path.startswith(home := os.path.expanduser("~") + "/"):
        return f"~/{path.removeprefix(home)}"
    return path


def _working_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:  # it has been deleted, so nothing is in it
        return os.devnull
