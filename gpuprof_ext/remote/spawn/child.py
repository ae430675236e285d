"""Recording into an inbox, until the window closes, the inbox closes, or this process exits."""

import atexit
import fcntl
import json
import multiprocessing.util
import os
import threading
from contextlib import suppress
from pathlib import Path

from ...capture import forks
from ...capture.cupti import library
from ...capture.driver import has_started_cuda
from ..handover import RequestedRecording, own_file
from ..pulse import beat
from .inbox import OPTIONS_FILE


def record(folder: str) -> None:
    """Never raises: the child must run as it would untraced."""
    try:
        # The injected collector was first if CUDA started before any library that we know was imported.
        if not own_file(Path(folder), ".raw").exists():
            _Child(Path(folder)).start()
    except Exception as error:
        with suppress(OSError):
            own_file(Path(folder), ".refused").write_text(f"Not traced: {error}")


class ForkedWorkers:
    """While this exists, each worker that multiprocessing forks records itself, if it can use CUDA at all.

    Other forks are left to the injected collector: most of them only run a command.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        forks.watch()
        multiprocessing.util.register_after_fork(self, ForkedWorkers._record)

    def _record(self) -> None:
        if not forks.inherited_cuda():
            record(str(self._folder))


class _Child:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._pid = os.getpid()
        self._done = threading.Event()
        self._parents_lock = open(folder / OPTIONS_FILE)  # noqa: SIM115
        self._recording = RequestedRecording(json.load(self._parents_lock), folder, self._finish_soon)
        self._own_lock = open(own_file(folder, ".busy"), "w")  # noqa: SIM115

    def start(self) -> None:
        # The lock is free if the inbox has closed, or its owner has died.
        with suppress(BlockingIOError, PermissionError):
            fcntl.lockf(self._parents_lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return
        fcntl.lockf(self._own_lock, fcntl.LOCK_EX)
        if refusal := self._recording.start():
            own_file(self._folder, ".refused").write_text(refusal)
            self._own_lock.close()
            return
        if os.environ.get("GPUPROF_INJECT_FOLDER") == str(self._folder) and not has_started_cuda():
            own_file(self._folder, ".idle").touch()
        atexit.register(self._finish)
        # A forked worker runs no exit functions but these.
        multiprocessing.util.Finalize(None, self._finish, exitpriority=0)
        self._workers = ForkedWorkers(self._folder)
        if library.is_built():
            library.load().gp_close_with_parent(self._parents_lock.fileno())
        threading.Thread(target=self._follow_parent, name="gpuprof-parent", daemon=True).start()

    def _follow_parent(self) -> None:
        fcntl.lockf(self._parents_lock, fcntl.LOCK_SH)
        if not self._done.is_set():
            self._finish_soon()
            beat(own_file(self._folder, ".busy"), self._done)

    def _finish_soon(self) -> None:
        # Not on the recording's own thread, for which a `_finish` at exit would be waiting.
        with suppress(RuntimeError):
            threading.Thread(target=self._finish, name="gpuprof-finish", daemon=True).start()

    def _finish(self) -> None:
        if os.getpid() == self._pid:
            try:
                self._recording.finish()
            finally:
                self._own_lock.close()
                self._done.set()
