"""Stand-ins for NVML, torch's CUDA allocator and dcgmi."""

import ctypes
import functools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest

from gpuprof_ext.memory.backends import cuda
from gpuprof_ext.memory.holders import arrays
from gpuprof_ext.memory.ledger import library
from tests.support.memory.shell import GIB, MIB

RESERVE = 500 * MIB
OVERHEAD = 9 * MIB


class Board(SimpleNamespace):
    def __init__(self, uuid, name="Stand-in GPU", total=80 * GIB, instances=()):
        super().__init__(uuid=uuid, name=name, total=total, instances=instances, processes={})


class Nvml:
    """Two GPUs, behind pynvml's functions. `failing` maps a function's name to an error code."""

    def __init__(self, monkeypatch):
        self.boards = [Board("GPU-aaaa0000-0000"), Board("GPU-bbbb1111-1111")]
        self.failing = {}
        self.users = 0
        # The boards in CUDA's order once it has started, and the numbers of those with a context.
        self.started = None
        self.contexts = set()
        functions = {
            "nvmlInit": lambda: self._count(1),
            "nvmlShutdown": lambda: self._count(-1),
            "nvmlDeviceGetCount": lambda: len(self.boards),
            "nvmlDeviceGetHandleByIndex": lambda index: self.boards[index],
            "nvmlDeviceGetUUID": lambda board: board.uuid,
            "nvmlDeviceGetName": lambda board: board.name,
            "nvmlDeviceGetMigMode": lambda board: [int(bool(board.instances))] * 2,
            "nvmlDeviceGetMaxMigDeviceCount": lambda board: 7,
            "nvmlDeviceGetMigDeviceHandleByIndex": self._instance,
            "nvmlDeviceGetMemoryInfo": self._memory,
            "nvmlDeviceGetComputeRunningProcesses": self._processes,
        }
        self.functions = list(functions)
        for name, function in functions.items():
            monkeypatch.setattr(pynvml, name, self._may_fail(name, function))
        monkeypatch.setattr(
            cuda, "visible_uuids", lambda: self.started and [b.uuid[4:] for b in self.started]
        )
        monkeypatch.setattr(cuda, "has_context", self.contexts.__contains__)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def hold(self, size, board=0, pid=None):
        self.boards[board].processes[pid or os.getpid()] = size

    def _may_fail(self, name, function):
        def call(*arguments):
            if name in self.failing:
                raise pynvml.NVMLError(self.failing[name])
            return function(*arguments)

        return call

    def _count(self, change):
        self.users += change

    def _instance(self, board, slot):
        if slot >= len(board.instances):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return board.instances[slot]

    def _memory(self, board, version):
        used = sum((size or 0) + OVERHEAD for size in list(board.processes.values()))
        return SimpleNamespace(
            total=board.total, reserved=RESERVE, used=used, free=board.total - RESERVE - used
        )

    def _processes(self, board):
        return [SimpleNamespace(pid=pid, usedGpuMemory=size) for pid, size in list(board.processes.items())]


class Allocator:
    """Statistics for two devices, behind the private functions that torch's public ones call."""

    TOTALS = (
        "allocated_bytes",
        "active_bytes",
        "reserved_bytes",
        "requested_bytes",
        "inactive_split_bytes",
        "segment",
    )

    def __init__(self, monkeypatch, nvml):
        torch = pytest.importorskip("torch")

        from gpuprof_ext.memory.backends import pools, torch_peaks

        pools.torch_gpu.cache_clear()
        self.current = [dict.fromkeys(self.TOTALS, 0) for _ in nvml.boards]
        self.peak = [dict.fromkeys(self.TOTALS, 0) for _ in nvml.boards]
        self.retries = self.reads = 0
        self.initialized = True
        self._nvml = nvml
        nvml.started = nvml.boards
        for name, value in (("_originals", {}), ("_earlier", {})):
            monkeypatch.setattr(torch_peaks, name, value)
        for name in ("_accelerator_getDeviceStats", "_accelerator_resetPeakStats"):
            monkeypatch.setattr(torch._C, name, getattr(torch._C, name, None), raising=False)
        monkeypatch.setattr(torch._C, "_cuda_memoryStats", self.stats, raising=False)
        monkeypatch.setattr(torch._C, "_cuda_resetPeakMemoryStats", self.reset, raising=False)
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
        for module in (torch.cuda, torch.cuda.memory):
            monkeypatch.setattr(module, "is_initialized", lambda: self.initialized)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(nvml.boards))
        monkeypatch.setattr(torch.cuda, "get_device_properties", self._properties)
        monkeypatch.setattr(torch.cuda, "empty_cache", self.empty_cache)

    def add(self, size, device=0):
        """A negative size frees."""
        current = self.current[device]
        for name in ("allocated_bytes", "active_bytes", "requested_bytes"):
            current[name] += size
        self._reserve(device, max(current["reserved_bytes"], current["allocated_bytes"]))

    def spike(self, size, device=0):
        self.add(size, device)
        self.add(-size, device)

    def empty_cache(self):
        for device, current in enumerate(self.current):
            self._reserve(device, current["allocated_bytes"])

    def await_reads(self, count):
        enough = self.reads + count
        while self.reads < enough:
            time.sleep(0.002)

    def stats(self, device):
        self.reads += 1
        current, peak = dict(self.current[device]), self.peak[device]
        stats = {
            name: {"all": {"current": now, "peak": max(peak[name], now)}} for name, now in current.items()
        }
        return {"num_alloc_retries": self.retries, **stats}

    def reset(self, device):
        self.peak[device] = dict(self.current[device])

    def _reserve(self, device, size):
        current = self.current[device]
        current |= {"reserved_bytes": size, "segment": int(size > 0)}
        self.peak[device] = {name: max(peak, current[name]) for name, peak in self.peak[device].items()}
        if size:
            self._nvml.hold(size + 600 * MIB, device)

    def _properties(self, device):
        board = self._nvml.boards[device]
        return SimpleNamespace(name=board.name, uuid=board.uuid[4:], total_memory=board.total - RESERVE)


def install_dcgmi(monkeypatch, folder, behaviour):
    """Returns the file that holds the MiB in use on the GPU that NVML calls 0, and DCGM 1."""
    script, used = folder / "dcgmi", folder / "used"
    script.write_text(f"#!{sys.executable} -S\n" + Path(__file__).with_name("dcgmi.py").read_text())
    script.chmod(0o755)
    used.write_text("1000")
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("DCGMI_BEHAVIOUR", behaviour)
    return used


class RealBlocks(Allocator):
    """CPU tensors count as the one GPU's, and are reported block by block as its allocator would."""

    def __init__(self, monkeypatch, nvml):
        del nvml.boards[1:]
        super().__init__(monkeypatch, nvml)
        torch = sys.modules["torch"]
        self.library = _allocator_library()
        self._total, self._peak = (ctypes.c_size_t.in_dll(self.library, name) for name in ("total", "peak"))
        self.limit = GIB
        monkeypatch.setattr(arrays, "DEVICE_TYPE", "cpu")
        monkeypatch.setattr(torch._C, "_cuda_getAllocatorBackend", lambda: "native", raising=False)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (self.limit - self._peak.value, self.limit))
        monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0, raising=False)
        # Or torch's own code would take the stand-in for a GPU.
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        # On some processors its bfloat16 products take a float32 copy of their result, which a GPU's do not.
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
        assert self.library.begin()

    def stats(self, device):
        total, peak = self._total.value, self._peak.value
        self.current[0] |= dict.fromkeys(self.TOTALS[:4], total) | {"reserved_bytes": peak, "segment": 1}
        self.peak[0] = self.current[0] | dict.fromkeys(self.TOTALS[:4], peak)
        return super().stats(device)

    def reset(self, device):
        self._peak.value = self._total.value

    def run_out(self, size):
        self.library.refuse(ctypes.c_size_t(size))
        raise RuntimeError(
            f"CUDA out of memory. Tried to allocate {size} bytes. GPU 0 has a total capacity of 79.51 GiB "
            f"of which 0 bytes is free. Of the allocated memory {self._total.value} bytes is allocated by "
            "PyTorch, and 0 bytes is reserved by PyTorch but unallocated."
        )


@functools.cache
def _allocator_library():
    if sys.platform != "linux" or not library.PATH.exists():
        pytest.skip("needs the native ledger")
    torch = sys.modules["torch"]
    if torch.version.cuda:
        pytest.skip("the stand-in cannot share a process with torch's real allocator")
    source, folder = Path(__file__).with_name("allocator.c"), Path(torch.__file__).with_name("lib")
    with tempfile.TemporaryDirectory() as build:
        built = f"{build}/libc10_cuda.so"
        flags = ["-O1", "-shared", "-fPIC", "-fvisibility=hidden", f"-L{folder}", "-lc10", "-ldl"]
        subprocess.run(["cc", source, "-o", built, *flags], check=True)
        return ctypes.CDLL(built)
