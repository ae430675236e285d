"""gp.listen(): one thread that sleeps in accept(). Nothing heavy is imported until a request comes."""

import atexit
import json
import os
import socket
import threading
from contextlib import suppress
from pathlib import Path

from ...capture import identity
from ...capture.cupti import library
from ...model.errors import GpuprofError
from . import sockets

_JOB_VARIABLES = ("SLURM_JOB_ID", "SLURM_JOBID", "TORCHELASTIC_RUN_ID")
# Ray gives it to every worker of a node.
RAY_NODE_VARIABLE = "RAY_RAYLET_PID"

_starting = threading.Lock()
_server: socket.socket | None = None


def listen() -> None:
    """Let ``gpuprof attach`` and ``%gputrace --attach`` trace this process. It costs nothing until they do.

    Only the same user on the same host can ask. A second call only brings the process's rank up to date.
    """
    global _server
    folder, pid = sockets.private_folder(), os.getpid()
    with _starting:
        if _server and sockets.socket_path(folder, pid).exists():
            _write_card()
            return
        server = socket.socket(socket.AF_UNIX)
        server.settimeout(None)
        # It gets its name only once it listens, or an attach could clear it away as stale.
        unnamed = folder / f"{pid}.new"
        try:
            unnamed.unlink(missing_ok=True)
            server.bind(str(unnamed))
            server.listen()
            card = _write_card()
            unnamed.rename(sockets.socket_path(folder, pid))
        except OSError as error:
            server.close()
            raise GpuprofError(f"Cannot listen in {folder}: {error.strerror}.") from None
        _server = server
    library.offer_to_nvtx()
    atexit.register(_leave, folder, pid)
    threading.Thread(target=_accept, args=(server,), name="gpuprof-listener", daemon=True).start()
    _join_trace_under_way(folder, card)


def _leave(folder: Path, pid: int) -> None:
    # A forked child runs its parent's exit functions too.
    if os.getpid() == pid:
        sockets.forget(folder, pid)


def _write_card() -> sockets.Message:
    card = identity.process_facts().known() | {
        "jobs": [os.environ[name] for name in _JOB_VARIABLES if name in os.environ],
        "ray_node": os.environ.get(RAY_NODE_VARIABLE, ""),
    }
    path = sockets.card_path(sockets.private_folder(), os.getpid())
    path.with_suffix(".draft").write_text(json.dumps(card))
    path.with_suffix(".draft").rename(path)
    return card


def _join_trace_under_way(folder: Path, card: sockets.Message) -> None:
    """Ray starts a new worker for each GPU task, in the middle of the cell that is being traced."""
    for invitation in folder.glob(f"{sockets.RESULTS_PREFIX}*/*/{sockets.INVITATION}"):
        with suppress(OSError, ValueError):
            if sockets.matches(card, *json.loads(invitation.read_text())):
                from ..spawn.child import record

                record(str(invitation.parent))


def _accept(server: socket.socket) -> None:
    while True:
        try:
            connection, _ = server.accept()
        except OSError:
            # Out of file descriptors, perhaps, unless the socket has been closed.
            if server.fileno() < 0:
                return
            threading.Event().wait(1)
            continue
        # No thread can start once the interpreter is exiting.
        with suppress(RuntimeError):
            threading.Thread(target=_answer, args=(connection,), name="gpuprof-request", daemon=True).start()


def _answer(connection: socket.socket) -> None:
    channel = sockets.Channel(connection)
    try:
        if not channel.is_same_user():
            channel.send(state="refused", detail="it belongs to another user")
        elif request := channel.receive(10):
            from .requests import serve

            serve(channel, request)
    except EOFError:
        pass
    except Exception as error:
        # Whatever goes wrong is the asker's news, and not the job's.
        channel.send(state="failed", detail=str(error)[:2000] or type(error).__name__)
    finally:
        channel.close()


def _stop_in_child() -> None:
    """A forked child has no thread to answer with, and must not keep its parent's socket alive."""
    global _server, _starting
    if _server:
        _server.close()
    _server, _starting = None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_in_child)
