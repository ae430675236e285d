"""Invented traces for the viewer's tests and benchmark."""

import numpy as np

from gpuprof_ext.model.events import Counter, Events, Kind, Lane, Listing
from tests.support.synthetic import MS, US, Builder, line

GEMM = "void cutlass::Kernel2<cutlass_80_gemm_tn>(Params)"
RELU = "void relu_kernel<float>(float*, int)"
MARKUP = ("<img src=x onerror=alert(1)>", "</script><b>k<float></b>", "$a$ &amp; \x1b[31m")
CELL = ("for batch in batches:", "    x = batch.cuda()", "    loss = model(x)", "    loss.item()")


def training(steps=4):
    """Steps of 10 ms, with something of everything. The last step's product is the slowest."""
    trace = Builder(thread_names={1: "MainThread"})
    upload, forward, wait = (line(number, CELL[number - 1]) for number in (2, 3, 4))
    product = forward + line(12, "y = x @ self.w", "/project/model.py", "forward")
    activation = forward + line(13, "return y.relu()", "/project/model.py", "forward")
    for step in range(steps):
        at = step * 10 * MS
        trace.step(step, at, 10 * MS if step < steps - 1 else 11 * MS)
        trace.copy("HtoD", at + 100 * US, MS, bytes=12_000_000, launch=at, call_ns=50 * US, stack=upload)
        trace.scope(Kind.RANGE, "forward", at + MS, MS)
        shapes = {"Input Dims": [[4096, 4096], [4096, 4096]]}
        trace.scope(Kind.OPERATOR, "aten::mm", at + 1100 * US, 400 * US, args=shapes)
        trace.kernel(
            GEMM,
            at + 2 * MS,
            3 * MS + step * 100 * US,
            grid=(32, 16, 1),
            registers=168,
            shared_bytes=49152,
            launch=at + 1200 * US,
            call_ns=200 * US,
            stack=product,
        )
        trace.scope(Kind.OPERATOR, "aten::relu", at + 1600 * US, 200 * US)
        trace.kernel(RELU, at + 6 * MS, MS, launch=at + 1700 * US, stack=activation)
        trace.kernel("side_kernel", at + 4 * MS, 500 * US, stream=13, launch=at + 2100 * US)
        trace.copy("DtoH", at + 7 * MS, 2 * US, bytes=4, launch=at + 3 * MS, call_ns=4010 * US, stack=wait)
    times = np.arange(0, steps * 10 * MS, MS)
    memory = Counter("allocated", 0, 0, times, (1 + times // MS % 10) * 2**28)
    return trace.events(listing=Listing("Cell In[1]", CELL), counters=(memory,))


def kernels(*spans, names=("k",), streams=1):
    """Kernels from pairs of start and duration. Names and streams are taken in turn."""
    trace = Builder()
    for number, (start, duration) in enumerate(spans):
        trace.kernel(names[number % len(names)], start, duration, stream=7 + number % streams)
    return trace.events()


def markup():
    trace = Builder(thread_names={1: MARKUP[0]})
    for number, name in enumerate(MARKUP):
        at = number * 10 * US
        trace.scope(Kind.RANGE, name, at, 9 * US)
        trace.kernel(name, at + 3 * US, 6 * US, launch=at, stack=line(number + 1, name, name, name))
    memory = Counter(MARKUP[0], 0, 0, np.array([0, 29 * US]), np.array([1, 2]))
    return trace.events(warnings=MARKUP, counters=(memory,))


def crowd(count, streams=7):
    """So many events: half are kernels of 200 names, in bursts, and half are their launches."""
    random, half = np.random.default_rng(0), count // 2
    pause = np.where(random.random(half) < 2e-4, 20 * MS, 0)
    launched = np.cumsum(4 * US + random.integers(0, 2 * US, half) + pause)
    begun = launched + 8 * US
    return Events.of(
        start=np.concatenate([begun, launched]),
        end=np.concatenate([begun + random.integers(US, 4 * US * streams, half), launched + 3 * US]),
        kind=np.repeat([Kind.KERNEL, Kind.RUNTIME], half),
        name=np.concatenate([random.integers(0, 200, half), np.full(half, 200)]),
        lane=np.concatenate([np.arange(half) % streams, np.full(half, streams)]),
        correlation=np.tile(np.arange(half), 2),
        names=(*(f"kernel_{number}" for number in range(200)), "cudaLaunchKernel"),
        lanes=(*(Lane(0, 0, 7 + stream) for stream in range(streams)), Lane(0, None, 1)),
    )
