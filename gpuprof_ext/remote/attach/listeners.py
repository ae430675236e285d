"""Asking the listening processes of this host for a window or a dump. Every wait has a deadline."""

import json
import math
import os
import selectors
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ...api.options import without_export
from ...api.recording import settings_for
from ...capture.settings import Settings
from ...model.events import GPU_KINDS, Events
from ...model.provenance import Process
from ...model.units import format_duration
from ..handover import collect, notice
from ..pulse import BEAT_SECONDS, Pulses, is_stopped, why_silent
from ..spawn.inbox import SAVING_SECONDS, Inbox
from . import sockets
from .flags import Selection
from .requests import LEAD_NS
from .sockets import RESULTS_PREFIX, Channel, Message, ProtocolError

# Once one process is ready, the others delay the common start by no more than this.
_STRAGGLING_SECONDS = 5
_UNDER_WAY = ("asked", "ready", "recording")
_IDENTITY = ("pid", "host", "name", "rank", "world_size")


@dataclass(frozen=True)
class Answer:
    """What came of asking one process."""

    process: Process
    # traced, dumped, unused, busy, silent, ended, refused, failed, skipped or absent
    state: str
    detail: str = ""


class _Peer:
    def __init__(self, card: Message) -> None:
        self.card = card
        self.channel: Channel | None = None
        self.state, self.detail = "asked", ""
        self.has_recorded = False

    def process(self) -> Process:
        return Process(**{key: self.card[key] for key in _IDENTITY if key in self.card})


class Listeners:
    """One request to the chosen processes: `dump`, or `prepare`, `begin` and `finish`. Then `close`."""

    def __init__(self, chosen: Selection, options: Mapping[str, Any]) -> None:
        self._chosen = chosen
        self._options = without_export(options)
        self._settings = settings_for(options)
        self._timeout = self._settings.timeout_ns / 1e9
        self._home = sockets.private_folder()
        self._folder: Path | None = None
        self._inbox: Inbox | None = None
        self._peers: list[_Peer] = []
        self._selector = selectors.DefaultSelector()
        self._go: Message | None = None
        self._pulses = Pulses()
        self._asked_at = self._answer_by = self._window_ends = 0.0

    def dump(self) -> list[tuple[int, bytes]]:
        """Each rank's flight recorder."""
        folder = self._ask(verb="dump")
        self._wait(lambda: self._answer_by)
        self._give_up()
        dumps = []
        for peer in self._in("done"):
            peer.state = "dumped"
            dumps.append((peer.card["rank"], (folder / f"{peer.card['pid']}.dump").read_bytes()))
        return dumps

    def prepare(self, follows: bool) -> None:
        """`follows`: the windows are to hold what the caller does next, so CUDA may yet be started."""
        folder = self._ask(verb="trace", options=self._options, follows=follows)
        if follows and not self._chosen.pids and not self._chosen.limit:
            self._inbox = Inbox(self._options, folder)
            invitation = json.dumps([self._chosen.job_id, self._chosen.ray_node])
            (self._inbox.folder / sockets.INVITATION).write_text(invitation)
        self._wait(lambda: 0 if self._in("ready") or not self._in("asked") else self._answer_by)
        others_by = min(time.monotonic() + (math.inf if follows else _STRAGGLING_SECONDS), self._answer_by)
        self._wait(lambda: others_by if self._in("asked") else 0)

    def begin(self, start_ns: int | None) -> None:
        """Open the windows at this time since the epoch. With None: now, and wait until they are open."""
        self._go = {"verb": "go", "start_ns": start_ns}
        for peer in self._in("ready"):
            self._tell(peer, self._go)
        if start_ns is None:
            deadline = time.monotonic() + self._timeout
            self._wait(lambda: deadline if self._in("ready") else 0)
            return
        self._window_ends = time.monotonic() + seconds_until_closed(self._settings, start_ns) + self._timeout

    def finish(self) -> Iterator[Events]:
        """Wait for windows that close by themselves, close the others, and give each process's events."""
        self._wait(lambda: self._windows_closed() if self._in("ready", "recording") else self._answer_by)
        late = self._in("recording") if self._window_ends and self._settings.counts_steps else []
        for peer in self._in("ready", "recording"):
            self._tell(peer, {"verb": "stop"})
        self._go = None
        saved_by = time.monotonic() + self._timeout + SAVING_SECONDS
        self._wait(lambda: min(saved_by, self._all_silent_at("recording")))
        for peer in self._in("recording") if time.monotonic() < saved_by else ():
            self._end(peer, "silent", f"it fell silent during the window; {why_silent(peer.card['pid'])}")
        self._give_up()
        if late:
            yield notice(f"The steps took longer than {self._patience()}: give a longer --timeout.")
        for peer in self._in("done", "ended", "silent"):
            pid = peer.card["pid"]
            silent = {pid: why_silent(pid)} if peer.state == "silent" and peer.has_recorded else {}
            parts = list(collect(self._folder, pid, silent)) if self._folder else []
            if peer.state == "done":
                worked = any(part.is_kind(*GPU_KINDS).any() for part in parts)
                peer.state, peer.detail = ("traced", "") if worked else ("unused", "it gave the GPU no work")
            yield from parts
        for part in self._inbox.results(self._settings.timeout_ns) if self._inbox else ():
            if len(part):
                self._peers.append(newcomer := _Peer(asdict(part.processes[0])))
                newcomer.state = "traced"
            yield part

    def answers(self) -> list[Answer]:
        found = [Answer(peer.process(), peer.state, peer.detail) for peer in self._peers]
        absent = set(self._chosen.pids) - {answer.process.pid for answer in found}
        unknown = Process(host=socket.gethostname())
        return found + [Answer(replace(unknown, pid=pid), "absent", "it is not listening") for pid in absent]

    def close(self) -> None:
        """A process that is still recording stops when its connection closes."""
        for peer in self._peers:
            self._hang_up(peer)
        self._selector.close()
        if self._inbox:
            self._inbox.close()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _ask(self, **request: Any) -> Path:
        _clear_abandoned_results(self._home)
        prefix = f"{RESULTS_PREFIX}{os.getpid()}_"
        folder = self._folder = Path(tempfile.mkdtemp(prefix=prefix, dir=self._home))
        self._asked_at = time.monotonic()
        self._answer_by = self._asked_at + self._timeout
        for card in _cards(self._home):
            peer = _Peer(card)
            # Connecting is also what clears a stale socket, so it comes before the choice.
            if not self._connect(peer) or not self._chosen.matches(card):
                self._hang_up(peer)
                continue
            if self._chosen.limit is not None and len(self._peers) >= self._chosen.limit:
                self._end(peer, "skipped", "--process-limit was reached")
            self._peers.append(peer)
            self._tell(peer, {"protocol": sockets.PROTOCOL, "folder": folder.name, **request})
        return folder

    def _connect(self, peer: _Peer) -> bool:
        """False if the process is gone."""
        connection = socket.socket(socket.AF_UNIX)
        connection.setblocking(False)
        try:
            connection.connect(str(sockets.socket_path(self._home, peer.card["pid"])))
        except OSError as error:
            connection.close()
            if isinstance(error, ConnectionRefusedError | FileNotFoundError):
                sockets.forget(self._home, peer.card["pid"])
                return False
            self._end(peer, "silent", f"its socket takes no connection ({error.strerror})")
            return True
        peer.channel = Channel(connection)
        self._selector.register(connection, selectors.EVENT_READ, peer)
        if not peer.channel.is_same_user():
            self._end(peer, "refused", "it belongs to another user")
        return True

    def _in(self, *states: str) -> list[_Peer]:
        return [peer for peer in self._peers if peer.state in states]

    def _all_silent_at(self, *states: str) -> float:
        assert self._folder
        files = [self._folder / f"{peer.card['pid']}.pulse" for peer in self._in(*states)]
        return max(map(self._pulses.silent_at, files), default=0)

    def _windows_closed(self) -> float:
        """A window that the clock has closed needs no --timeout in a process that cannot say so."""
        if self._settings.counts_steps or self._in("ready"):
            return self._window_ends
        by_the_clock = self._window_ends - self._timeout + LEAD_NS / 1e9
        return min(self._window_ends, max(by_the_clock, self._all_silent_at("recording")))

    def _wait(self, deadline: Callable[[], float]) -> None:
        while self._in(*_UNDER_WAY):
            left = deadline() - time.monotonic()
            for key, _ in self._selector.select(min(max(left, 0), BEAT_SECONDS)):
                self._hear(key.data)
            waited = time.monotonic() - self._asked_at
            for peer in self._in("asked", "ready") if waited > _STRAGGLING_SECONDS else ():
                if is_stopped(peer.card["pid"]):
                    self._end(peer, "silent", "it is stopped")
            if left <= 0:
                return

    def _hear(self, peer: _Peer) -> None:
        try:
            while peer.channel and (message := peer.channel.receive(0)):
                peer.card |= {key: message[key] for key in _IDENTITY if key in message}
                peer.state, peer.detail = str(message.get("state")), str(message.get("detail", ""))
                peer.has_recorded |= peer.state == "recording"
                if peer.state not in _UNDER_WAY:
                    self._hang_up(peer)
                elif peer.state == "ready" and self._go:
                    self._tell(peer, self._go)
        except EOFError:
            self._end(peer, "ended", "it exited before it had finished")
        except ProtocolError as error:
            self._end(peer, "failed", str(error))

    def _give_up(self) -> None:
        for peer in self._in(*_UNDER_WAY):
            self._end(peer, "silent", f"no answer within {self._patience()}; {why_silent(peer.card['pid'])}")

    def _patience(self) -> str:
        return format_duration(self._settings.timeout_ns)

    def _tell(self, peer: _Peer, message: Message) -> None:
        if peer.channel:
            peer.channel.send(**message)

    def _end(self, peer: _Peer, state: str, detail: str) -> None:
        peer.state, peer.detail = state, detail
        self._hang_up(peer)

    def _hang_up(self, peer: _Peer) -> None:
        if peer.channel:
            self._selector.unregister(peer.channel.socket)
            peer.channel.close()
            peer.channel = None


def seconds_until_closed(settings: Settings, start_ns: int) -> float:
    """As far as the clock decides it."""
    return (max(start_ns - time.time_ns(), 0) + settings.warmup_ns + (settings.duration_ns or 0)) / 1e9


def _clear_abandoned_results(home: Path) -> None:
    """Those of an attach that was killed."""
    for folder in home.glob(f"{RESULTS_PREFIX}*_*"):
        if not Path("/proc", folder.name.removeprefix(RESULTS_PREFIX).partition("_")[0]).exists():
            shutil.rmtree(folder, ignore_errors=True)


def _cards(folder: Path) -> list[Message]:
    """Those of the other processes, lowest rank first."""
    cards = []
    for path in folder.glob("*.sock"):
        if path.stem.isdecimal() and (pid := int(path.stem)) != os.getpid():
            card = {}
            with suppress(OSError, ValueError):
                card = json.loads(sockets.card_path(folder, pid).read_text())
            cards.append({**card, "pid": pid})
    return sorted(cards, key=lambda card: (card.get("rank") is None, card.get("rank") or 0, card["pid"]))


def listening_jobs() -> list[str]:
    return sorted({job for card in _cards(sockets.private_folder()) for job in card.get("jobs", ())})
