"""Samples of whole devices, read from `dcgmi dmon`."""

import os
import re
import select
import shutil
import signal
import subprocess
import time
from contextlib import ExitStack, suppress

from ..errors import Unavailable
from ..sampling.log import GpuLog, Log
from . import cuda, nvml

# Total, free, used and reserved frame buffer, in MiB.
_FIELDS = "250,251,252,253"
# DCGM writes "no value" as this number or a larger one. dcgmi turns only the 64-bit ones into N/A.
_FIRST_BLANK = 0x7FFFFFF0
_LONGEST_DELAY_MS = 100
_PATIENCE_S = 5.0
_FIX = "Start DCGM with `sudo systemctl start nvidia-dcgm`, or use --backend nvml."
_ROW = re.compile(r"\s*(?:GPU\s+)?([0-9]+)\s+(\S+)\s+\S+\s+(\S+)\s+\S+\s*")
_LISTED = re.compile(
    r"^\|\s*([0-9]+)\s*\|\s*Name:\s*(.*?)\s*\|\s*$(?:\n\|.*)*?\n\|.*Device UUID:\s*([\w-]+)", re.MULTILINE
)


class DcgmBackend:
    name = "dcgm"
    sees = (
        "the whole device, with every process on it, in whole MiB. "
        "It is sampled, so it can miss a spike shorter than the interval"
    )
    interval_ns = 10 * 10**6
    series: tuple[str, ...] = ("whole device",)

    def __init__(self, interval_ns: int | None) -> None:
        # The last sample waits for fresh rows, so they must come often whatever the interval.
        self._delay_ms = min(max((interval_ns or self.interval_ns) // 10**6, 1), _LONGEST_DELAY_MS)
        self._rows: dict[int, int] = {}  # how many have come, by DCGM's id
        self._unfinished = self._last_line = ""

    def open(self, log: Log, closing: ExitStack) -> None:
        if not (dcgmi := shutil.which("dcgmi")):
            raise Unavailable("dcgmi is not on PATH: install NVIDIA's DCGM, or use --backend nvml.")
        self._gpus = _discover(dcgmi)
        log.gpus = list(self._gpus.values())
        closing.callback(_number, log)
        self._dmon = subprocess.Popen(
            [dcgmi, "dmon", "-e", _FIELDS, "-d", str(self._delay_ms)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # out of reach of the kernel's interrupts
        )
        closing.callback(self._end_dmon)
        self._await_rows(log)

    def sample(self, log: Log, last: bool) -> None:
        self._read(log, wait_s=0)
        if last:
            self._await_rows(log)

    def _await_rows(self, log: Log) -> None:
        """Two for each GPU, since the first may repeat what DCGM read a period ago."""
        self._rows = dict.fromkeys(self._gpus, 0)
        deadline = time.monotonic() + _PATIENCE_S
        while min(self._rows.values()) < 2:
            if time.monotonic() > deadline:
                raise Unavailable(f"dcgmi dmon gave no reading within {_PATIENCE_S:g} s. {_FIX}")
            self._read(log, wait_s=0.1)

    def _read(self, log: Log, wait_s: float) -> None:
        assert self._dmon.stdout
        if not select.select([self._dmon.stdout], [], [], wait_s)[0]:
            return
        chunk = os.read(self._dmon.stdout.fileno(), 1 << 20)
        if not chunk:
            raise Unavailable(f"dcgmi dmon ended early ({self._unfinished or self._last_line}). {_FIX}")
        *lines, self._unfinished = (self._unfinished + chunk.decode(errors="replace")).split("\n")
        for line in filter(str.strip, lines):
            self._last_line = " ".join(line.split())
            if (row := _ROW.fullmatch(line)) and (gpu := self._gpus.get(int(row[1]))):
                self._rows[int(row[1])] += 1
                gpu.total, used = _bytes(row[2]), _bytes(row[3])
                if gpu.series or self._rows[int(row[1])] > 1:
                    gpu.series[self.series[0]].add(used)
                    if used is None:
                        log.warn(f"DCGM has no value for the memory of its GPU {row[1]}: try --backend nvml.")

    def _end_dmon(self) -> None:
        with self._dmon:
            try:
                # On this signal dmon removes its watches from the host engine.
                self._dmon.send_signal(signal.SIGINT)
                with suppress(subprocess.TimeoutExpired):
                    self._dmon.communicate(timeout=1)
            finally:
                self._dmon.kill()


def _bytes(mebibytes: str) -> int | None:
    known = re.fullmatch("[0-9]{1,10}", mebibytes) and int(mebibytes) < _FIRST_BLANK
    return int(mebibytes) * 2**20 if known else None


def _discover(dcgmi: str) -> dict[int, GpuLog]:
    command = [dcgmi, "discovery", "-l"]
    try:
        run = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_PATIENCE_S)
    except subprocess.TimeoutExpired:
        raise Unavailable(f"dcgmi discovery gave no answer within {_PATIENCE_S:g} s. {_FIX}") from None
    gpus = {
        int(number): GpuLog(name, cuda.bare_uuid(uuid)) for number, name, uuid in _LISTED.findall(run.stdout)
    }
    if not gpus:
        said = (run.stderr + run.stdout).strip().partition("\n")[0]
        raise Unavailable(f"dcgmi discovery lists no GPU ({said}). {_FIX}")
    return gpus


def _number(log: Log) -> None:
    """Where no UUID matches, as under MIG or without NVML, all of DCGM's GPUs are shown without a number."""
    with suppress(Unavailable), nvml.opened([]) as devices:
        numbers = nvml.cuda_numbers(devices, log.warnings)
        if any(gpu.uuid in numbers for gpu in log.gpus):
            log.keep_visible(numbers, also=[])
