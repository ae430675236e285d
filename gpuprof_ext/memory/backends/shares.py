"""Which of the processes that NVML lists are this one and its children."""

import os
from typing import NamedTuple

import psutil

from ..errors import Unavailable
from . import cuda
from .nvml import Device

_HOST_PIDS = (
    "This process's share is unknown: NVML does not list it under its own pid, as happens in containers and "
    "under MPS. Start the container with --pid=host, or use --backend torch."
)
_UNCOUNTED = (
    "This process's share is unknown: the driver does not count memory by process, as under WSL and on "
    "Windows. Use --backend torch."
)


class Shares(NamedTuple):
    own: int
    children: dict[int, int]
    others: dict[int, int | None]


class Family:
    """Remembers which pids descend from this process, since a sampler asks again and again."""

    def __init__(self) -> None:
        self._descends: dict[int, bool] = {}

    def shares(self, device: Device) -> Shares:
        try:
            return self._shares(device)
        except Unavailable:
            # A context that was just made, or a process that just ended, looks like a container at first.
            return self._shares(device)

    def _shares(self, device: Device) -> Shares:
        others = device.processes()
        if os.getpid() not in others and self._may_be_disguised(device, others):
            raise Unavailable(_HOST_PIDS)
        own = _counted(others.pop(os.getpid(), 0))
        children = {pid: _counted(others.pop(pid)) for pid in list(others) if self._is_child(pid)}
        return Shares(own, children, others)

    def _may_be_disguised(self, device: Device, listed: dict[int, int | None]) -> bool:
        started = cuda.visible_uuids() or []
        if device.uuid in started and cuda.has_context(started.index(device.uuid)):
            return True
        strangers = any(pid not in self._descends and not psutil.pid_exists(pid) for pid in listed)
        return strangers and (device.uuid in started or bool(psutil.Process().children()))

    def _is_child(self, pid: int) -> bool:
        if pid not in self._descends:
            try:
                self._descends[pid] = any(
                    parent.pid == os.getpid() for parent in psutil.Process(pid).parents()
                )
            except psutil.Error:
                return False
        return self._descends[pid]


def _counted(size: int | None) -> int:
    if size is None:
        raise Unavailable(_UNCOUNTED)
    return size


def process_name(pid: int) -> str:
    try:
        return f"{psutil.Process(pid).name()} (pid {pid})"
    except psutil.Error:
        return f"pid {pid}"
