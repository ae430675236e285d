"""The notebook that runs this process, if any, and what it calls its cells."""

import linecache
import re
import sys
from pathlib import Path
from typing import Any

_MARIMO_FILE = re.compile(r"__marimo__cell_(.+?)_[^/]*\.py$")
_MARIMO_CELL = re.compile(r"^(?:@app\.|with app\.setup|app\._unparsable_cell)", re.MULTILINE)


def running_shell() -> Any:
    """IPython's, or None."""
    shells = getattr(sys.modules.get("IPython.core.interactiveshell"), "InteractiveShell", None)
    return shells.instance() if shells and shells.initialized() else None


def running_marimo() -> Any:
    """The module if this is one of its notebooks, or None."""
    marimo = sys.modules.get("marimo")
    return marimo if marimo and marimo.running_in_notebook() else None


def cell_label(file: str) -> str | None:
    """For the name under which a cell was compiled."""
    if cell := _MARIMO_FILE.search(file):
        return f"cell-{_place_in_marimo(file) or cell[1]}"
    if not (shell := running_shell()):
        return None
    if not hasattr(shell.compile, "format_code_name"):
        number = _number_in_history(shell, file)
    elif label := shell.compile.format_code_name(file):
        number = label[1].strip("In []")
    else:
        return None
    return number and f"Cell In[{number}]"


def _number_in_history(shell: Any, file: str) -> str | None:
    """IPython 7, as on Colab, keeps no file's number: it is that of the latest input with the file's code."""
    if not (entry := vars(linecache)["_ipython_cache"].get(file)):
        return None
    code, history = "".join(entry[2]).strip(), shell.history_manager
    inputs = list(zip(history.input_hist_parsed, history.input_hist_raw, strict=True))
    typed = [raw for parsed, raw in inputs if parsed.strip() == code]
    typed = typed or [raw for _, raw in inputs if code in raw]  # a line magic's statement
    # After %reset, an input's place in the history is no longer its number.
    numbers = (n for n in range(shell.execution_count, 0, -1) if shell.user_ns.get(f"_i{n}") in typed)
    return str(next(numbers, shell.execution_count))


def _place_in_marimo(file: str) -> str | None:
    """marimo shows cells by their places, but tells its kernel only ids. The saved notebook has the order."""
    code = "".join("".join(linecache.getlines(file)).split())
    try:
        saved = Path(sys.modules["__main__"].__file__ or "").read_text(encoding="utf-8")
    except (AttributeError, OSError):
        return None
    cells = _MARIMO_CELL.split(saved)[1:]
    places = [place for place, cell in enumerate(cells) if code in "".join(cell.split())]
    return str(places[0]) if len(places) == 1 else None
