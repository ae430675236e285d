"""How much tracing slows the four workloads, beside torch.profiler. Needs a GPU to itself.

    python -m benchmarks.overhead [ROUNDS]

The ways take turns, with CUPTI detached in between. Each timed run is divided by the mean of the untraced
runs on either side of it, which cancels the drift of a shared machine. Figures are medians.

Targets: at most 0.5 of the time that torch.profiler adds, and 1.0 of it with --ops.
At most 1.02 times the untraced time for gemm, and for a run just after a trace.
"""

import ctypes
import gc
import sys
import time
from collections import defaultdict
from contextlib import contextmanager, nullcontext
from statistics import median

import torch
from torch.profiler import ProfilerActivity, profile

import gpuprof_ext as gp
from benchmarks.loops import workloads
from gpuprof_ext.capture.cupti import libcupti

HOST_BOUND = ("launch", "resnet", "gpt")
_KINDS = (10, 1, 2)
# More than a round fills, so that none is lent twice at once.
_spare = [ctypes.create_string_buffer(2**20) for _ in range(16)]


@contextmanager
def torch_profiler(*activities):
    with profile(activities=activities):
        yield
    # It stays attached, which would slow the next untraced run.
    libcupti.load(libcupti.find()).finalize()


@contextmanager
def floor():
    """What any tracer on CUPTI pays: records of kernels, copies and memsets, thrown away, and no callback."""
    found = libcupti.load(libcupti.find())
    library = ctypes.CDLL(found.path)
    library.cuptiActivityRegisterCallbacks(_lend, _take_back)
    for kind in _KINDS:
        library.cuptiActivityEnable(kind)
    yield
    for kind in _KINDS:
        library.cuptiActivityDisable(kind)
    library.cuptiActivityFlushAll(1)
    found.finalize()


@ctypes.CFUNCTYPE(None, *[ctypes.POINTER(ctypes.c_size_t)] * 3)
def _lend(buffer, size, most_records):
    _spare.append(_spare.pop(0))
    buffer[0], size[0], most_records[0] = ctypes.addressof(_spare[-1]), len(_spare[-1]), 0


_take_back = ctypes.CFUNCTYPE(None)(lambda: None)
WAYS = {
    "CUPTI's floor": floor,
    "gpuprof": gp.record,
    "torch.profiler": lambda: torch_profiler(ProfilerActivity.CUDA),
    "driver calls only": lambda: gp.record(activities="kernel,memcpy,memset,driver,nvtx"),
    "--ops": lambda: gp.record(ops=True),
    "torch.profiler + CPU": lambda: torch_profiler(ProfilerActivity.CPU, ProfilerActivity.CUDA),
}
PEERS = dict.fromkeys(("CUPTI's floor", "gpuprof"), "torch.profiler")
PEERS |= {"driver calls only": "torch.profiler", "--ops": "torch.profiler + CPU"}
SLOW_WAYS = ("--ops", "torch.profiler + CPU")


def seconds(run, way=nullcontext):
    with way():
        began = time.perf_counter()
        run()
        torch.cuda.synchronize()
        return time.perf_counter() - began


def measure(run, ways, rounds):
    """The untraced time, and each way's ratio to it."""
    for _ in range(3):
        seconds(run)
    gc.collect()
    gc.freeze()
    untraced, ratios = [seconds(run)], defaultdict(list)
    for turn in range(rounds):
        for name, way in ways.items():
            if name in SLOW_WAYS and turn % 3:
                continue
            traced = seconds(run, way)
            untraced.append(seconds(run))
            ratios[name].append(2 * traced / sum(untraced[-2:]))
            if name == "gpuprof":
                ratios["afterwards"].append(untraced[-1] / untraced[-2])
    return median(untraced), {name: median(each) for name, each in ratios.items()}


def print_ratios(results, rounds):
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {rounds} rounds")
    print(f"{'':26}", *(f"{name:>8}" for name in results), "  added ms")
    print(f"{'untraced ms':26}", *(f"{1000 * untraced:8.1f}" for untraced, _ in results.values()))
    ways = results["launch"][1]
    added = {way: sum(results[name][0] * (results[name][1][way] - 1) for name in HOST_BOUND) for way in ways}
    for way in ways:
        ratios = (f"{ratios[way]:8.3f}" for _, ratios in results.values())
        share = f"= {added[way] / added[PEERS[way]]:.2f} of {PEERS[way]}" if way in PEERS else ""
        print(f"{way:26}", *ratios, f"{1000 * added[way]:9.1f}", share)


def main(rounds):
    results = {name: measure(getattr(workloads, name)(), WAYS, rounds) for name in HOST_BOUND}
    # The GPU's clock wanders with its power draw, by more than what is measured here.
    results["gemm"] = measure(workloads.gemm(), WAYS, 4 * rounds)
    print_ratios(results, rounds)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 9)
