"""What reports call the files of a Python stack."""

import os
import re
import sys
from typing import Any

# How the line of one of our cell magics begins, once it has been rewritten.
CELL_HEADER = "get_ipython().gpuprof("

_INSTALLED = re.compile(r".*/(?:site-packages|dist-packages|lib/python3\.\d+)/")


def running_shell() -> Any:
    """IPython's, or None."""
    shells = getattr(sys.modules.get("IPython.core.interactiveshell"), "InteractiveShell", None)
    return shells.instance() if shells and shells.initialized() else None


def cell_label(filename: str) -> str | None:
    shell = running_shell()
    label = shell and shell.compile.format_code_name(filename)
    return " ".join(label) if label else None


def short_path(path: str) -> str:
    """People publish traces, so a path says no more than it must."""
    if installed := _INSTALLED.match(path):
        return path[installed.end() :]
    if path.startswith(folder := f"{working_folder()}/"):
        return path.removeprefix(folder)
    if path.startswith(home := os.path.expanduser("~") + "/"):
        return f"~/{path.removeprefix(home)}"
    return path


def working_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:  # it has been deleted, so nothing is in it
        return os.devnull
