"""What a listening process does when asked.

    trace:  request ->  <- ready    go ->  <- recording    (stop ->)  <- done
    dump:   request ->  <- done

Any other state ends the exchange. A request holds options and the name of a folder, and nothing that is run.
"""

import os
import re
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...capture import identity
from ...capture.driver import has_started_cuda
from ...capture.settings import Refusal
from ..pulse import beating
from . import sockets
from .sockets import RESULTS_PREFIX, Channel, Message, ProtocolError

# CUPTI is attached this long before the window may open, so that all processes open theirs together.
LEAD_NS = 250 * 10**6
_POLL_SECONDS = 0.05
_FOREVER = 10**7

_turn = threading.Lock()


def serve(channel: Channel, request: Message) -> None:
    if request.get("protocol") != sockets.PROTOCOL:
        raise ProtocolError("it runs another version of gpuprof_ext")
    name, options = request.get("folder"), request.get("options", {})
    if not isinstance(name, str) or not re.fullmatch(rf"{RESULTS_PREFIX}\w+", name):
        raise ProtocolError("the request names no folder for the results")
    if request.get("verb") not in ("trace", "dump") or not isinstance(options, dict):
        raise ProtocolError("the request is neither for a trace nor for a dump")
    folder = sockets.private_folder() / name
    # A process that was stopped, or held the GIL, finds requests whose time is long up.
    if not folder.is_dir():
        return
    if request["verb"] == "dump":
        _reply(channel, *_dump(folder))
    elif not request.get("follows") and not has_started_cuda():
        _reply(channel, "unused", "it has not started CUDA")
    elif _turn.acquire(blocking=False):
        try:
            with beating(folder / f"{os.getpid()}.pulse"):
                last_word = _trace(channel, folder, options)
        finally:
            _turn.release()
        _reply(channel, *last_word)
    else:
        _reply(channel, "busy", "another attach is tracing it")


def _reply(channel: Channel, state: str, detail: str = "") -> None:
    channel.send(state=state, detail=detail, **identity.process_facts().known())


def _dump(folder: Path) -> tuple[str, str]:
    from .dumping import write_dump

    try:
        write_dump(folder)
    except Refusal as refusal:
        return "unused", str(refusal)
    return "done", ""


def _trace(channel: Channel, folder: Path, options: Mapping[str, Any]) -> tuple[str, str]:
    from ...api.recording import settings_for
    from ...capture.cupti.state import state
    from ..handover import RequestedRecording

    settings = settings_for(options)
    if state.session:
        return "busy", "it is already being traced"
    _reply(channel, "ready")
    go = channel.receive(_FOREVER) or {}
    start_ns = go.get("start_ns")
    if go.get("verb") != "go" or not isinstance(start_ns, int | None):
        return "failed", "it was not told when to start"
    ends = None
    if start_ns is not None:
        if channel.receive(max(start_ns - LEAD_NS - time.time_ns(), 0) / 1e9):
            return "done", ""
        if not settings.warmup_steps:
            # Never zero: a warm-up also makes --iterations wait for the start of a step.
            warmup_ns = max(start_ns - time.time_ns(), 1) + settings.warmup_ns
            options = {**options, "warmup": f"{warmup_ns}ns"}
            if settings.duration_ns and not settings.iterations:
                ends = (warmup_ns + settings.duration_ns + LEAD_NS) / 1e9
    closed = threading.Event()
    recording = RequestedRecording(options, folder, closed.set)
    try:
        if refusal := recording.start():
            return "refused", refusal
        _reply(channel, "recording")
        # A window opens only at a GPU call, so that of an idle process never closes by itself.
        deadline = time.monotonic() + (ends or _FOREVER)
        while not closed.is_set() and time.monotonic() < deadline and not channel.receive(_POLL_SECONDS):
            pass
    finally:
        recording.finish()
    return "done", ""


def _forget_in_child() -> None:
    global _turn
    _turn = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
