"""Invented traces of a data-parallel job, whose late arrivals and clock offsets are known."""

import numpy as np

from gpuprof_ext.formats import save
from gpuprof_ext.model.events import Events, Kind, Lane
from gpuprof_ext.model.provenance import Process

US = 1000
NAMES = ("gemm", "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)")
EPOCH_NS = 1_750_000_000 * 10**9


def generate(ranks, late=None, offsets=None, steps=20, kernels=4, group=None, jitter=10 * US, seed=0):
    """Yields each rank's events. `late` gives some ranks' extra time a step, `offsets` each host's clock.

    With `group`, each run of that many ranks has its collectives to itself.
    """
    random = np.random.default_rng(seed)
    work = 1000 * US + random.integers(0, jitter + 1, (ranks, steps))
    for rank, extra in (late or {}).items():
        work[rank] += extra
    size = group or ranks
    slowest = work.reshape(-1, size, steps).max(axis=1)
    step_ends = np.cumsum(slowest + 200 * US + random.integers(0, 10 * jitter + 1, slowest.shape), axis=1)
    for rank in range(ranks):
        ends = step_ends[rank // size]
        begins = np.append(0, ends[:-1]) + 5 * US
        edges = begins[:, None] + work[rank][:, None] * np.arange(kernels + 1) // kernels
        host = rank * len(offsets) // ranks if offsets else 0
        yield Events.of(
            start=np.append(edges[:, :-1], edges[:, -1]),
            end=np.append(edges[:, 1:], ends + random.integers(0, min(jitter, 2 * US) + 1, steps)),
            kind=np.full(steps * (kernels + 1), Kind.KERNEL),
            name=np.repeat([0, 1], [steps * kernels, steps]),
            lane=np.repeat([0, 1], [steps * kernels, steps]),
            names=NAMES,
            lanes=(Lane(0, 0, 7), Lane(0, 0, 20)),
            processes=(Process(100 + rank, f"node{host}", "train.py", rank, ranks),),
            origin_ns=EPOCH_NS + (offsets[host] if offsets else 0),
        )


def save_all(parts, folder):
    for events in parts:
        save(events, f"{folder}/rank{{rank}}.json.gz")
    return folder
