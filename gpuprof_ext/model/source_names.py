"""What reports call the files in a Python stack."""

import os
import re
import sys

_INSTALLED = re.compile(r".*/(?:site-packages|dist-packages|lib/python3\.\d+)/")


def cell_label(filename: str) -> str | None:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    label = shell and shell.compile.format_code_name(filename)
    return " ".join(label) if label else None


def short_path(path: str) -> str:
    """People publish traces, so a path says no more than it must."""
    if installed := _INSTALLED.match(path):
        return path[installed.end() :]
    for folder, stand_in in ((os.path.realpath(os.curdir), ""), (os.path.expanduser("~"), "~/")):
        if path.startswith(f"{folder}/"):
            return stand_in + path[len(folder) + 1 :]
    return path
