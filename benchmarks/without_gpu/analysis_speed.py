"""The kernel table and the replayed findings of 200,000 kernels, and how the findings scale.

python -m benchmarks.without_gpu.analysis_speed
"""

import resource
from collections.abc import Callable
from multiprocessing import get_context

import numpy as np

from gpuprof_ext.analysis.findings import find
from gpuprof_ext.analysis.tables.kernels import kernel_rows
from gpuprof_ext.analysis.tables.summary import summarize
from gpuprof_ext.model.events import Events, Frame, Kind, Lane, blank_details
from gpuprof_ext.model.provenance import Gpu, Process

ROUNDS = 7
LAUNCHES = 210_527  # with one copy in twenty, 200,000 kernels
KERNEL_NAMES = [f"void kernel_{number}<float>(float*)" for number in range(300)]
NAMES = (*KERNEL_NAMES, "ncclDevKernel_AllReduce", "Memcpy HtoD", "cudaLaunchKernel", "cudaMemcpyAsync")
NCCL, COPY, LAUNCH, COPY_CALL, SYNC = range(len(KERNEL_NAMES), len(NAMES) + 1)


def training_run(launches: int) -> Events:
    """A launch-bound job with collectives, small copies and waits, so that the rules have work to do."""
    random = np.random.default_rng(0)
    turn = np.arange(launches)
    copies, collectives = turn % 20 == 0, turn % 100 == 1
    called = np.cumsum(random.integers(8_000, 16_000, launches))
    began = called + 5_000
    ended = began + random.integers(1_000, 8_000, launches) + collectives * 40_000
    waits = called[copies] + 3_500
    stack = random.integers(1, 100, launches)
    details = blank_details(3)
    details["grid"][1] = 512, 1, 1
    details[["bytes", "direction", "source", "destination"]][2] = 4096, 1, 1, 3

    def column(calls: object, work: object, syncs: object) -> np.ndarray:
        parts = (calls, launches), (work, launches), (syncs, len(waits))
        return np.concatenate([np.broadcast_to(np.asarray(values), count) for values, count in parts])

    kernel = np.where(collectives, NCCL, random.integers(0, len(KERNEL_NAMES), launches))
    return Events.of(
        start=column(called, began, waits),
        end=column(called + 3_000, ended, waits + 4_000),
        kind=column(Kind.RUNTIME, np.where(copies, Kind.MEMCPY, Kind.KERNEL), Kind.RUNTIME),
        name=column(np.where(copies, COPY_CALL, LAUNCH), np.where(copies, COPY, kernel), SYNC),
        lane=column(0, 1 + collectives, 0),
        correlation=column(turn, turn, launches + np.arange(len(waits))),
        detail=column(0, 1 + copies, 0),
        stack=column(stack, stack, stack[copies]),
        names=(*NAMES, "cudaStreamSynchronize"),
        lanes=(Lane(0, None, 1), Lane(0, 0, 7), Lane(0, 0, 8)),
        details=details,
        stacks=((), *((Frame("train.py", line, "step"),) for line in range(1, 100))),
        processes=(Process(gpus=(Gpu(0, multiprocessors=132, compute_capability=(9, 0)),)),),
    )


def tables(events: Events) -> object:
    return summarize(events), kernel_rows(events)


def copy_columns(events: Events) -> object:
    """Plainly linear, so it shows what the machine's caches and page faults add to any work of this size."""
    return [column.copy() for column in (events.start, events.end, events.correlation) * 8]


def seconds(analysis: Callable[[Events], object], launches: int) -> np.ndarray:
    """Processor time: in all, and without the system's page faults."""
    analysis(training_run(2_000))  # what only a first call pays would flatter the ratio
    events = training_run(launches)
    began = np.array(resource.getrusage(resource.RUSAGE_SELF)[:2])
    analysis(events)
    user, system = resource.getrusage(resource.RUSAGE_SELF)[:2] - began
    return np.array((user + system, user))


def at_both_sizes(analysis: Callable[[Events], object]) -> np.ndarray:
    """Medians of runs that take turns. Each has its own process, since only small ones would reuse memory."""
    runs = [(analysis, launches) for launches in (LAUNCHES, 10 * LAUNCHES) * ROUNDS]
    with get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        return np.median(np.reshape(pool.starmap(seconds, runs, chunksize=1), (ROUNDS, 2, 2)), axis=0)


if __name__ == "__main__":
    print("Targets for find: under 1 s, and at most 12 times as long.")
    for analysis in (tables, find, copy_columns):
        (small, small_own), (large, large_own) = at_both_sizes(analysis)
        print(
            f"{analysis.__name__}: 200,000 kernels take {small:.3f} s, and ten times as many "
            f"{large / small:.1f} times as long; {large_own / small_own:.1f} without page faults"
        )
