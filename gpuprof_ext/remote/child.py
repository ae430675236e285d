"""A Python child's side of `children`: record until the window closes, the parent's trace ends, or exit."""

import atexit
import fcntl
import json
import os
import threading
from contextlib import suppress
from pathlib import Path

from .children import OPTIONS_FILE
from .handover import Guest, own_file


def record(folder: str) -> None:
    """Never raises: the child must run as it would untraced."""
    try:
        # The injected collector was first if CUDA started before any library that we know was imported.
        if not own_file(Path(folder), ".raw").exists():
            _Child(Path(folder)).start()
    except Exception as error:
        with suppress(OSError):
            own_file(Path(folder), ".refused").write_text(f"Not traced: {error}")


class _Child:
    """File locks tell each side when the other is done. The system frees them even after a kill."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._pid = os.getpid()
        self._parents_lock = open(folder / OPTIONS_FILE)  # noqa: SIM115
        self._guest = Guest(json.load(self._parents_lock), folder, self._finish_soon)
        self._own_lock = open(own_file(folder, ".busy"), "w")  # noqa: SIM115

    def start(self) -> None:
        fcntl.lockf(self._own_lock, fcntl.LOCK_EX)
        if refusal := self._guest.start():
            own_file(self._folder, ".refused").write_text(refusal)
            self._own_lock.close()
            return
        atexit.register(self._finish)
        threading.Thread(target=self._follow_parent, name="gpuprof-parent", daemon=True).start()

    def _follow_parent(self) -> None:
        fcntl.lockf(self._parents_lock, fcntl.LOCK_SH)
        self._finish()

    def _finish_soon(self) -> None:
        # Not on the recording's own thread, for which a `_finish` at exit would be waiting.
        with suppress(RuntimeError):
            threading.Thread(target=self._finish, name="gpuprof-finish", daemon=True).start()

    def _finish(self) -> None:
        if os.getpid() == self._pid:
            try:
                self._guest.finish()
            finally:
                self._own_lock.close()
