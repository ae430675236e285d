"""Samples of what the driver has given to this process and its children."""

from contextlib import ExitStack

from ..errors import Unavailable
from ..sampling.log import GpuLog, Log
from . import nvml
from .shares import Family


class NvmlBackend:
    name = "nvml"
    sees = (
        "all that this process and its children hold, contexts and caches included. "
        "It is sampled, so it can miss a spike shorter than the interval"
    )
    interval_ns = 10 * 10**6
    series: tuple[str, ...] = ("this process", "whole device")

    def __init__(self) -> None:
        self._family = Family()
        # Told at the end, and only for the GPUs that are shown.
        self._reasons: dict[tuple[str, str], None] = {}

    def open(self, log: Log, closing: ExitStack) -> None:
        # Hidden GPUs too: the code may yet change CUDA_VISIBLE_DEVICES, for itself or for a child.
        devices = closing.enter_context(nvml.opened(log.warnings))
        self._devices = [(device, GpuLog(device.name, device.uuid)) for device in devices]
        log.gpus = [gpu for _, gpu in self._devices]
        closing.callback(self._number, log, devices)

    def sample(self, log: Log, last: bool) -> None:
        answered = False
        for device, gpu in self._devices:
            ours = used = None
            try:
                shares = self._family.shares(device)
                ours = shares.own + sum(shares.children.values())
            except Unavailable as error:
                self._reasons[device.uuid, str(error)] = None
            try:
                gpu.total, _, used, _ = device.memory()
            except Unavailable as error:
                self._reasons[device.uuid, str(error)] = None
            for name, value in zip(self.series, (ours, used), strict=True):
                gpu.series[name].add(value)
                answered |= value is not None
        if not answered:
            raise Unavailable("NVML gives no figure for any GPU, so sampling has stopped.")

    def _number(self, log: Log, devices: list[nvml.Device]) -> None:
        used = [gpu for gpu in log.gpus if gpu.series[self.series[0]].peak]
        log.keep_visible(nvml.cuda_numbers(devices, log.warnings), also=used)
        shown = {gpu.uuid for gpu in log.gpus}
        reasons = [reason for uuid, reason in list(self._reasons) if uuid in shown]
        log.warnings[:] = dict.fromkeys(reasons + log.warnings)
