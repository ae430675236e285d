"""How listening processes are found and spoken to: Unix sockets in a private folder, and lines of JSON.

A listening process imports this at its start, so it needs only the standard library.
"""

import json
import os
import socket
import stat
import struct
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...model.errors import GpuprofError

PROTOCOL = 1
_FOLDER_VARIABLE = "GPUPROF_SOCKETS"
_LONGEST_MESSAGE = 2**16
RESULTS_PREFIX = "results-"
# In an inbox, it names the processes that should record themselves if they begin to listen meanwhile.
INVITATION = "invitation"
_LONGEST_FOLDER = 90  # a socket's whole path must fit in 107 bytes

Message = dict[str, Any]


class ProtocolError(GpuprofError):
    """The other end sent something that is not a message."""


def private_folder() -> Path:
    """Made if need be. Not under TMPDIR, which differs between a batch job and a login shell."""
    if sys.platform != "linux":
        raise GpuprofError("Listening and attaching need Linux.")
    folder = Path(os.path.abspath(os.environ.get(_FOLDER_VARIABLE) or f"/tmp/gpuprof-{os.geteuid()}"))
    remedy = f"Set {_FOLDER_VARIABLE} to another folder, for the job and for the attach."
    if len(os.fsencode(folder)) > _LONGEST_FOLDER:
        raise GpuprofError(f"The path {folder} is too long for sockets. {remedy}")
    try:
        with suppress(FileExistsError):
            folder.mkdir(0o700)
        found = folder.lstat()
    except OSError as error:
        raise GpuprofError(f"Cannot make {folder}: {error.strerror}. {remedy}") from None
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
        raise GpuprofError(f"{folder} is not a folder that belongs to you. {remedy}")
    if found.st_mode & 0o077:
        raise GpuprofError(f"Other users can enter {folder}: run `chmod 700` on it.")
    return folder


def socket_path(folder: Path, pid: int) -> Path:
    return folder / f"{pid}.sock"


def card_path(folder: Path, pid: int) -> Path:
    """A card says who listens, so that even a process that cannot answer is matched and named."""
    return folder / f"{pid}.json"


def forget(folder: Path, pid: int) -> None:
    for path in (socket_path(folder, pid), card_path(folder, pid)):
        with suppress(OSError):
            path.unlink()


def matches(card: Message, job_id: str | None, ray_node: str | None) -> bool:
    return job_id in (None, *card.get("jobs", ())) and ray_node in (None, card.get("ray_node"))


class Channel:
    """One end of a connection. A message is a JSON object on a line."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._unread = b""

    def is_same_user(self) -> bool:
        credentials = self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
        return bool(struct.unpack("iII", credentials)[1] == os.geteuid())

    def close(self) -> None:
        # A process forked in the meantime would otherwise hold the connection open.
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()

    def send(self, **message: Any) -> None:
        """Never waits. That the other end has gone shows at the next `receive`."""
        with suppress(OSError):
            self.socket.settimeout(0)
            self.socket.sendall(json.dumps(message).encode() + b"\n", socket.MSG_NOSIGNAL)

    def receive(self, seconds: float) -> Message | None:
        """None if no whole message came in time. Raises EOFError once the other end has gone."""
        deadline = time.monotonic() + seconds
        while b"\n" not in self._unread[:_LONGEST_MESSAGE]:
            if len(self._unread) >= _LONGEST_MESSAGE:
                raise ProtocolError(f"a message may hold at most {_LONGEST_MESSAGE:,} bytes")
            try:
                self.socket.settimeout(max(deadline - time.monotonic(), 0))
                received = self.socket.recv(_LONGEST_MESSAGE)
            except (TimeoutError, BlockingIOError):
                return None
            except OSError:
                received = b""
            if not received:
                raise EOFError
            self._unread += received
        line, _, self._unread = self._unread.partition(b"\n")
        with suppress(ValueError, RecursionError):
            if isinstance(message := json.loads(line), dict):
                return message
        raise ProtocolError("a message must be a JSON object")
