"""How much tracing slows the four workloads, beside torch.profiler. Needs a GPU to itself.

    python -m benchmarks.overhead [ROUNDS]

The ways take turns within each round, and CUPTI is detached between them. Figures are medians.
"""

import gc
import sys
import time
from contextlib import contextmanager, nullcontext
from statistics import median

import torch
from torch.profiler import ProfilerActivity, profile

import gpuprof_ext as gp
from benchmarks import workloads
from gpuprof_ext.capture import cupti

HOST_BOUND = ("launch", "resnet", "gpt")


@contextmanager
def torch_profiler(*activities):
    with profile(activities=activities):
        yield
    # It stays attached, which would slow the next untraced round.
    cupti.load(cupti.find()).finalize()


WAYS = {
    "untraced": nullcontext,
    "gpuprof": gp.record,
    "afterwards": nullcontext,
    "no lines": lambda: gp.record(lines=False),
    "driver calls only": lambda: gp.record(activities="kernel,memcpy,memset,driver,nvtx"),
    "--ops": lambda: gp.record(ops=True),
    "torch.profiler": lambda: torch_profiler(ProfilerActivity.CUDA),
    "torch.profiler + CPU": lambda: torch_profiler(ProfilerActivity.CPU, ProfilerActivity.CUDA),
}
PEERS = {"gpuprof": "torch.profiler", "no lines": "torch.profiler", "driver calls only": "torch.profiler"}
PEERS["--ops"] = "torch.profiler + CPU"


def seconds(run, way):
    with way():
        began = time.perf_counter()
        run()
        torch.cuda.synchronize()
        return time.perf_counter() - began


def measure(run, rounds):
    for _ in range(3):
        run()
    gc.collect()
    gc.freeze()
    times = {name: [] for name in WAYS}
    for _ in range(rounds):
        for name, way in WAYS.items():
            # Stopping a tracer leaves the GPU idle and the caches cold, for the next way to pay for.
            seconds(run, nullcontext)
            times[name].append(seconds(run, way))
    return {name: median(each) for name, each in times.items()}


def main(rounds):
    times = {name: measure(getattr(workloads, name)(), rounds) for name in (*HOST_BOUND, "gemm")}
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {rounds} rounds")
    print(f"{'':22}", *(f"{name:>8}" for name in times), "  added ms")
    print(f"{'untraced ms':22}", *(f"{1000 * each['untraced']:8.1f}" for each in times.values()))
    added = {way: sum(times[name][way] - times[name]["untraced"] for name in HOST_BOUND) for way in WAYS}
    for way in list(WAYS)[1:]:
        ratios = (f"{each[way] / each['untraced']:8.3f}" for each in times.values())
        share = f"= {added[way] / added[PEERS[way]]:.2f} of {PEERS[way]}" if way in PEERS else ""
        print(f"{way:22}", *ratios, f"{1000 * added[way]:9.1f}", share)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 7)
