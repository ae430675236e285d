"""The one gate to NVML: its devices, their CUDA numbers, and their memory."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import pynvml

from ..errors import Unavailable
from . import cuda

_NO_DRIVER = "Install NVIDIA's driver, or start the container with --gpus all."
_REMEDIES = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: _NO_DRIVER,
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: _NO_DRIVER,
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "The driver was updated while it was loaded: reboot.",
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND: "Update NVIDIA's driver to version 510 or later.",
    pynvml.NVML_ERROR_GPU_IS_LOST: "The GPU has fallen off the bus: reset it, or reboot.",
    pynvml.NVML_ERROR_NO_PERMISSION: (
        "The parent of MIG instances is closed to most users: name an instance in CUDA_VISIBLE_DEVICES."
    ),
    pynvml.NVML_ERROR_NOT_SUPPORTED: (
        "NVML has no such figure under WSL or with unified memory: use --backend torch."
    ),
}


def _call(function: str, *arguments: Any) -> Any:
    try:
        return getattr(pynvml, function)(*arguments)
    except pynvml.NVMLError as error:
        remedy = _REMEDIES.get(error.value, "Check that nvidia-smi works, or use --backend torch.")
        raise Unavailable(f"NVML's {function} failed ({error}). {remedy}") from None


class DeviceMemory(NamedTuple):
    total: int
    driver: int
    used: int  # without the driver's reserve, as nvidia-smi counts it
    free: int


@dataclass(frozen=True)
class Device:
    """A whole GPU or a MIG instance. It works only inside `opened`."""

    handle: Any
    uuid: str
    name: str
    board: int  # NVML's number for the GPU, which its MIG instances share

    def memory(self) -> DeviceMemory:
        info = _call("nvmlDeviceGetMemoryInfo", self.handle, pynvml.nvmlMemory_v2)
        return DeviceMemory(info.total, info.reserved, info.used, info.free)

    def processes(self) -> dict[int, int | None]:
        """Bytes by pid. None where the driver does not count them."""
        listed = _call("nvmlDeviceGetComputeRunningProcesses", self.handle)
        return {process.pid: process.usedGpuMemory for process in listed}


@contextmanager
def opened(warnings: list[str]) -> Iterator[list[Device]]:
    """Every device that answers. The others get a warning each."""
    _call("nvmlInit")
    try:
        devices = []
        for board in range(_call("nvmlDeviceGetCount")):
            try:
                handle = _call("nvmlDeviceGetHandleByIndex", board)
                parts = _mig_instances(handle) or [handle]
                devices += [Device(p, _uuid(p), _call("nvmlDeviceGetName", p), board) for p in parts]
            except Unavailable as error:
                warnings.append(f"nvidia-smi's GPU {board} is left out. {error}")
        yield devices
    finally:
        with suppress(Unavailable):
            _call("nvmlShutdown")


def _uuid(handle: Any) -> str:
    return cuda.bare_uuid(_call("nvmlDeviceGetUUID", handle))


def _mig_instances(handle: Any) -> list[Any]:
    instances = []
    # Most GPUs refuse the question, and a slot without an instance refuses too.
    with suppress(Unavailable):
        if _call("nvmlDeviceGetMigMode", handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
            for slot in range(_call("nvmlDeviceGetMaxMigDeviceCount", handle)):
                with suppress(Unavailable):
                    instances.append(_call("nvmlDeviceGetMigDeviceHandleByIndex", handle, slot))
    return instances


def cuda_numbers(devices: list[Device], warnings: list[str]) -> dict[str, int]:
    """CUDA's number for each UUID that this process can use."""
    uuids = cuda.visible_uuids()
    if uuids is None:
        uuids = _visible_once_started(devices)
        mixed = len({device.name for device in devices}) > 1
        if mixed and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
            warnings.append(
                "CUDA has not started, and will put the fastest GPU first, so these numbers may change. "
                "Set CUDA_DEVICE_ORDER=PCI_BUS_ID to keep them."
            )
    return {uuid: number for number, uuid in enumerate(uuids)}


def _visible_once_started(devices: list[Device]) -> list[str]:
    """CUDA reads CUDA_VISIBLE_DEVICES up to its first entry that names no single device."""
    entries = os.environ.get("CUDA_VISIBLE_DEVICES")
    boards = {device.board: device.uuid for device in reversed(devices)}
    if entries is None:
        return [boards[board] for board in sorted(boards)]
    visible = []
    for entry in map(str.strip, entries.split(",")):
        if re.fullmatch("[0-9]{1,9}", entry):
            matches = [boards[int(entry)]] if int(entry) in boards else []
        elif entry.startswith("MIG-GPU-"):
            matches = [_uuid(_call("nvmlDeviceGetHandleByUUID", entry))]
        elif entry.startswith(("GPU-", "MIG-")):
            matches = [device.uuid for device in devices if device.uuid.startswith(cuda.bare_uuid(entry))]
        else:
            break
        if len(matches) != 1:
            break
        visible += matches
    return visible
