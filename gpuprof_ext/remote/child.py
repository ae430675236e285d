"""Recording into an inbox, until the window closes, the inbox closes, or this process exits."""

import atexit
import fcntl
import json
import multiprocessing.util
import os
import threading
from contextlib import suppress
from pathlib import Path

from ..jobs.cuda_state import has_started_cuda
from .handover import Guest, own_file
from .inbox import OPTIONS_FILE

_FORKED = (
    "Not traced: it was forked from a traced process, and then started CUDA. "
    'Use multiprocessing\'s start method "spawn".'
)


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
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._pid = os.getpid()
        self._had_cuda = False
        self._parents_lock = open(folder / OPTIONS_FILE)  # noqa: SIM115
        self._guest = Guest(json.load(self._parents_lock), folder, self._finish_soon)
        self._own_lock = open(own_file(folder, ".busy"), "w")  # noqa: SIM115

    def start(self) -> None:
        # The lock is free if the inbox has closed, or its owner has died.
        with suppress(BlockingIOError, PermissionError):
            fcntl.lockf(self._parents_lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return
        fcntl.lockf(self._own_lock, fcntl.LOCK_EX)
        if refusal := self._guest.start():
            own_file(self._folder, ".refused").write_text(refusal)
            self._own_lock.close()
            return
        atexit.register(self._finish)
        os.register_at_fork(before=self._before_fork)
        multiprocessing.util.register_after_fork(self, _Child._after_fork)
        threading.Thread(target=self._follow_parent, name="gpuprof-parent", daemon=True).start()

    def _before_fork(self) -> None:
        self._had_cuda = self._had_cuda or has_started_cuda()

    def _after_fork(self) -> None:
        """CUPTI does not survive a fork, so all that can be done for such a process is to name it."""
        if not self._had_cuda:
            multiprocessing.util.Finalize(None, self._own_up, exitpriority=0)

    def _own_up(self) -> None:
        if has_started_cuda() and not own_file(self._folder, ".raw").exists():
            with suppress(OSError):
                own_file(self._folder, ".refused").write_text(_FORKED)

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
