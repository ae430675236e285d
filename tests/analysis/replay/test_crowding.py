"""Streams that compete for one GPU."""

import random
from pathlib import Path

import pytest

import gpuprof_ext as gp
from tests.analysis.programs import GEMM, NCCL, Program
from tests.support.synthetic import MS, US

CELL = "void at::native::vectorized_elementwise_kernel<4, at::native::tanh_kernel_cuda>(int)"


def faster(trace, name, speedup):
    return trace.what_if(next(row for row in trace.kernels() if row.name == name), speedup=speedup).after_ns


def test_an_lstms_streams_gain_as_was_measured():
    """Three steps of benchmarks/loops' float32_lstm. With TF32 each took 8.56 ms on the same H200."""
    trace = gp.load(Path(__file__).with_name("float32_lstm.json.gz"))
    assert trace.what_if(*trace.findings()).after_ns == pytest.approx(3 * 8.56 * MS, rel=0.15)


@pytest.mark.parametrize(
    ("beside", "name", "grid", "after_ms"),
    [(GEMM, CELL, 512, 2), (GEMM, CELL, 4096, 9), (GEMM, "persistent", 512, 9), (NCCL, CELL, 512, 9)],
)
def test_a_kernel_was_held_up_only_if_the_same_work_ran_faster(beside, name, grid, after_ms):
    program = Program().kernel(MS, name, grid=(512, 1, 1)).sync()
    program.kernel(8 * MS, beside, stream=8).kernel(8 * MS, name, grid=(grid, 1, 1))
    after = faster(gp.Trace(program.trace.events()), beside, float("inf"))
    assert after == pytest.approx(after_ms * MS, rel=0.02)


@pytest.mark.parametrize("seed", range(10))
def test_a_faster_kernel_never_slows_its_neighbours(seed):
    chance, program = random.Random(seed), Program()
    for _ in range(100):
        stream = chance.choice((7, 8, 9))
        program.free_at[stream] = program.free_at.get(stream, 0) + chance.choice((0, 0, 90 * US))
        program.kernel(chance.randint(5, 400) * US, chance.choice((GEMM, CELL)), stream)
    trace = gp.Trace(program.trace.events())
    for name in GEMM, CELL:
        times = [faster(trace, name, speedup) for speedup in (0.5, 1, 1.01, 2, float("inf"))]
        assert times == sorted(times, reverse=True)
        assert times[1] == trace.summary().span_ns
