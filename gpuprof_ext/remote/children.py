"""Tracing the processes that this one starts, through their environment."""

import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..capture import library

if TYPE_CHECKING:
    from ..model.events import Events

OPTIONS_FILE = "options"
_STARTUP = str(Path(__file__).with_name("startup"))
# On top of the time that a child may wait for the GPU.
_SAVING_SECONDS = 10


def _python_path() -> str:
    return os.pathsep.join(filter(None, (_STARTUP, os.environ.get("PYTHONPATH"))))


def listening_environment() -> dict[str, str]:
    """The variables that make every Python process listen."""
    variables = {"PYTHONPATH": _python_path(), "GPUPROF_LISTEN": "1"}
    library.offer_to_nvtx()
    return {**os.environ, **variables}


class Children:
    """Each process that is started between `start` and `stop` records itself. The options are unparsed."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        from ..recording import settings_for

        self._options = {name: value for name, value in options.items() if name != "export"}
        self._settings = settings_for(options)
        self._undo = ExitStack()
        self._folder: Path | None = None

    def start(self) -> None:
        import fcntl

        from ..capture import injection

        try:
            folder = self._folder = Path(tempfile.mkdtemp(prefix="gpuprof-"))
            lock = self._undo.enter_context(open(folder / OPTIONS_FILE, "w"))  # noqa: SIM115
            json.dump(self._options, lock, default=str)
            lock.flush()
            # A child that is still running ends its recording when this lock is freed.
            fcntl.lockf(lock, fcntl.LOCK_EX)
        except OSError:
            # With nowhere to write, this process can still be traced.
            self._remove()
            return
        variables = {"PYTHONPATH": _python_path(), "GPUPROF_PARENT": str(folder)}
        for name, value in (variables | injection.environment(self._settings, folder)).items():
            self._undo.callback(_restore, name, os.environ.get(name), value)
            os.environ[name] = value
        self._pid = os.getpid()

    def stop(self) -> list["Events"]:
        return list(self.results())

    def results(self) -> Iterator["Events"]:
        """As `stop`, but with one process in memory at a time."""
        from .handover import collect, notice

        if not (folder := self._folder):
            yield notice("Child processes were not traced: no temporary file can be made. Set TMPDIR.")
            return
        if os.getpid() != self._pid:
            return
        try:
            self._undo.close()
            deadline = time.monotonic() + self._settings.timeout_ns / 1e9 + _SAVING_SECONDS
            for busy in folder.glob("*.busy"):
                _wait_for_lock(busy, deadline)
            yield from collect(folder)
            for refusal in sorted({path.read_text() for path in folder.glob("*.refused")}):
                yield notice(f"In a child process: {refusal}")
        finally:
            self._remove()

    def _remove(self) -> None:
        with suppress(OSError):
            self._undo.close()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._folder = None


def _restore(name: str, before: str | None, ours: str) -> None:
    """What the traced code itself has set stays."""
    now = os.environ.get(name)
    if now == ours and before is None:
        del os.environ[name]
    elif now == ours and before is not None:
        os.environ[name] = before
    elif now and name == "PYTHONPATH":
        os.environ[name] = os.pathsep.join(entry for entry in now.split(os.pathsep) if entry != _STARTUP)


def _wait_for_lock(path: Path, deadline: float) -> None:
    import fcntl

    with open(path) as file:
        while time.monotonic() < deadline:
            try:
                fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                return
            except OSError:
                time.sleep(0.01)
