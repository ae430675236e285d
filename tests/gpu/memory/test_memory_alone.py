"""Figures of the whole device, and the benchmark."""

import gc
import os
import subprocess
import sys
import time

import psutil
import pytest

import gpuprof_ext as gp
from tests.support.memory.shell import GIB, MIB, fail, run

pytestmark = pytest.mark.gpu

# The driver alone starts faster than torch. It holds 10 GiB from the first line of input to the end of input.
HOLD = """
import ctypes, os, sys
if sys.argv[1] == "stranger" and os.fork():
    os._exit(0)
cuda, context, pointer = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
sys.stdin.readline()
assert not cuda.cuInit(0) and not cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
assert not cuda.cuCtxSetCurrent(context)
assert not cuda.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(10 * 2**30))
print(os.getpid(), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def torch():
    import torch

    torch.zeros(1, device="cuda")
    return torch


class Holding:
    def __init__(self, relation):
        command = [sys.executable, "-c", HOLD, relation]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def __enter__(self):
        print(file=self._process.stdin, flush=True)
        self.pid = int(self._process.stdout.readline())
        return self

    def __exit__(self, *error):
        holder = psutil.Process(self.pid)
        self._process.communicate()
        psutil.wait_procs([holder], timeout=1)


def smi(query):
    text = subprocess.check_output(["nvidia-smi", query, "--format=csv,noheader,nounits"], text=True)
    return [[int(number) for number in line.split(",")] for line in text.splitlines()]


def test_nvml_agrees_with_nvidia_smi(shell, torch):
    kept = torch.empty(GIB, dtype=torch.uint8, device="cuda")
    with gp.measure_memory(backend="nvml") as memory:
        used, free, total = (
            size * MIB for size in smi("--query-gpu=memory.used,memory.free,memory.total")[0]
        )
        processes = {pid: size * MIB for pid, size in smi("--query-compute-apps=pid,used_memory")}
    own = processes.pop(os.getpid())
    (gpu,) = run(shell, "%gpumem -o result").gpus
    print(memory, own, used, memory.peak_bytes, memory.gpus[0].peak_device_bytes, sep="\n")
    assert abs(memory.peak_bytes - own) <= 2 * MIB
    assert abs(memory.gpus[0].peak_device_bytes - used) <= 2 * MIB
    assert abs(gpu.free_bytes - free) <= 2 * MIB
    assert gpu.tensor_bytes >= kept.numel()
    parts = (
        gpu.tensor_bytes,
        gpu.cache_bytes,
        gpu.rest_bytes,
        gpu.other_bytes,
        gpu.driver_bytes,
        gpu.free_bytes,
    )
    assert abs(sum(parts) - total) <= 2 * MIB
    assert abs(gpu.other_bytes - sum(processes.values())) <= 2 * MIB


def test_another_process_does_not_move_the_figure(shell, torch):
    total = torch.cuda.get_device_properties(0).total_memory
    gc.collect()
    torch.cuda.empty_cache()
    with (
        gp.measure_memory() as exact,
        gp.measure_memory(backend="nvml") as sampled,
        Holding("stranger") as other,
    ):
        (gpu,) = run(shell, "%gpumem -o result").gpus
        # More than is free, so it fails without taking anything.
        request = f"torch.empty({total - 5 * GIB}, dtype=torch.uint8, device='cuda')"
        fail(shell, f"import torch\n%gpumem -o memory {request}")
    print(exact, sampled, sep="\n")
    assert exact.peak_bytes == exact.start_bytes
    assert sampled.peak_bytes == sampled.start_bytes
    assert sampled.gpus[0].peak_device_bytes > sampled.peak_bytes + 10 * GIB
    assert gpu.other_bytes > 10 * GIB
    assert str(other.pid) in gpu.processes[0][0]
    assert shell.user_ns["memory"].out_of_memory.cause == "other processes"


def test_a_child_counts_on_nvml(torch):
    with gp.measure_memory(backend="nvml") as memory, Holding("child"):
        time.sleep(0.1)
    print(memory)
    assert memory.peak_bytes > memory.start_bytes + 10 * GIB
