"""A folder into which processes record themselves for as long as it is open.

Their side is `child`, and capture/native/inject.c. The owner locks the options until it closes. A process
writes HOST-PID.raw and then .npz, and locks .busy meanwhile, which it keeps touching while it hands over. It
has .idle until it starts CUDA, or says in .refused why it is not traced.
"""

import json
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..pulse import Pulses, why_silent

if TYPE_CHECKING:
    from ...model.events import Events

OPTIONS_FILE = "options"
# On top of the time that a process may wait for the GPU.
SAVING_SECONDS = 5


class Inbox:
    """Raises OSError. File locks tell each side when the other is done, or dead."""

    def __init__(self, options: Mapping[str, Any], within: Path | None = None) -> None:
        import fcntl

        self.folder = Path(tempfile.mkdtemp(prefix="gpuprof-", dir=within))
        try:
            (self.folder / OPTIONS_FILE).write_text(json.dumps(options, default=str))
            self._lock = open(self.folder / OPTIONS_FILE, "a")  # noqa: SIM115
            fcntl.lockf(self._lock, fcntl.LOCK_EX)
        except OSError:
            shutil.rmtree(self.folder, ignore_errors=True)
            raise

    def close(self) -> None:
        """Ends the recordings of the processes that are still running."""
        self._lock.close()

    def results(self, timeout_ns: int) -> Iterator["Events"]:
        from ..handover import collect, notice, pid_of

        self.close()
        deadline = time.monotonic() + timeout_ns / 1e9 + SAVING_SECONDS
        pulses, busy = Pulses(), list(self.folder.glob("*.busy"))
        silent: dict[int, str] = {}
        while busy := [path for path in busy if pid_of(path) not in silent and _is_locked(path)]:
            for path in busy:
                if time.monotonic() > pulses.silent_at(path):
                    silent[pid_of(path)] = why_silent(pid_of(path))
                elif time.monotonic() > deadline:
                    silent[pid_of(path)] = "it needs a longer --timeout"
            time.sleep(0.01)
        yield from collect(self.folder, silent=silent)
        for refusal in sorted({path.read_text() for path in self.folder.glob("*.refused")}):
            yield notice(f"In another process: {refusal}")

    def remove(self) -> None:
        self.close()
        shutil.rmtree(self.folder, ignore_errors=True)


def _is_locked(path: Path) -> bool:
    import fcntl

    with open(path) as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:
            return True
    return False
