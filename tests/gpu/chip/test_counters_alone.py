"""Hardware counters: their figures for kernels of known character, and their end on every path."""

import csv
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest

import gpuprof_ext as gp
from gpuprof_ext.analysis.tables.groups import in_order, of_kind
from gpuprof_ext.capture.counters import gauge, tracks
from gpuprof_ext.capture.cupti.state import state
from gpuprof_ext.model import chip
from gpuprof_ext.model.events import Kind
from tests.support.notebooks import results_folder
from tests.support.traces import run_script, traced

pytestmark = pytest.mark.gpu
torch = pytest.importorskip("torch")
pytest.importorskip("triton")
pytest.importorskip("cupy")
from benchmarks.loops import own_kernels as own  # noqa: E402

FIVE = """
import torch
from torch.nn.functional import layer_norm, scaled_dot_product_attention
half = {"device": "cuda", "dtype": torch.bfloat16}
square, rows = torch.randn(8192, 8192, **half), torch.randn(65536, 2048, **half)
heads, long = torch.randn(16, 16, 2048, 64, **half), torch.randn(2**28, device="cuda")
kernels = {
    "product": lambda: square @ square,
    "attention": lambda: scaled_dot_product_attention(heads, heads, heads),
    "add": lambda: long + 1,
    "norm": lambda: layer_norm(rows, (2048,)),
    "transpose": lambda: square.t().contiguous(),
}
def run():
    for launch in kernels.values():
        launch()
    torch.cuda.synchronize()
run()
"""


def in_torch():
    a, b, _ = own.matrices(8192)
    x, y, total = own.vectors()
    return (
        lambda: a @ b,
        lambda: torch.add(x, y, out=total),
        lambda: torch.cuda._sleep(2 * 10**6),
    )


def in_triton():
    return own.triton_product(size=8192), own.triton_add(), own.triton_spin()


def in_cupy():
    import cupy

    a, b = (cupy.asarray(each.half()) for each in own.matrices(8192)[:2])
    return lambda: a @ b, own.cupy_add(), own.cupy_spin()


def repeated(launch, count):
    def run():
        for _ in range(count):
            launch()

    return run


def counted(action, **options):
    action()
    torch.cuda.synchronize()
    trace = traced(action, counters=True, **options)
    print("The host's pace:", gauge.Gauge.paces_ns, "Intervals:", counter(trace, chip.INTERVAL))
    assert trace.summary().warnings == []
    return trace


def counter(trace, measure):
    return next(each for each in trace._events.counters if each.name == measure.name)


@pytest.mark.parametrize("written", [in_torch, in_triton, in_cupy])
def test_three_kinds_of_kernel_alone_and_in_turn(written):
    product, add, spin = written()

    def in_turn():
        for _ in range(10):
            with gp.annotate("product"):
                product()
            with gp.annotate("add"):
                add()
            with gp.annotate("spin"):
                spin()

    def check(product, add, spin):
        print(*((row.tensor_share, row.dram_share, row.bound) for row in (product, add, spin)))
        assert [row.bound for row in (product, add, spin)] == ["compute", "memory", "latency"]
        assert product.tensor_share > 0.8
        assert add.dram_share > 0.75

    trace = counted(in_turn)
    trace.save(results_folder() / f"three-{written.__name__}.json.gz")
    trace.show()
    ranges = {row.name: row for row in trace.ranges()}
    check(ranges["product"], ranges["add"], ranges["spin"])
    lines = [row.bound for row in trace.lines() if row.gpu_ns > 10**6]
    assert sorted(lines) == ["compute", "latency", "memory"]
    assert sorted(row.bound for row in trace.kernels()[:3]) == ["compute", "latency", "memory"]
    check(*(counted(each).kernels()[0] for each in (product, add, spin)))


def test_a_product_and_an_add_in_jax():
    jax = pytest.importorskip("jax")
    square, long = jax.numpy.ones((8192, 8192), "bfloat16"), jax.numpy.ones(2**28)
    product, add = jax.jit(lambda x: x @ x), jax.jit(lambda x: x + 1)
    trace = counted(lambda: jax.block_until_ready([(product(square), add(long)) for _ in range(5)]))
    trace.show()
    assert [row.bound for row in trace.kernels()[:2]] == ["compute", "memory"]


@pytest.mark.skipif(not shutil.which("ncu"), reason="needs Nsight Compute")
def test_shares_are_those_of_nsight_compute():
    metrics = [
        f"{name}.avg.pct_of_peak_sustained_elapsed"
        for name in ("sm__pipe_tensor_cycles_active", "dram__throughput")
    ]
    options = f"--clock-control none --profile-from-start off --csv --page raw --metrics {','.join(metrics)}"
    script = f"{FIVE}\ntorch.cuda.profiler.start()\nrun()"
    shown = subprocess.check_output(["ncu", *options.split(), sys.executable, "-c", script], text=True)
    _units, *rows = csv.DictReader(line for line in shown.splitlines() if line.startswith('"'))
    exec(FIVE, scope := {})
    trace = counted(scope["run"])
    events = trace._events
    names = [events.names[events.name[at]] for at in in_order(events, of_kind(events, Kind.KERNEL))]
    ours = {row.name: row for row in trace.kernels()}
    compared = 0
    for name, theirs in zip(names, rows, strict=True):
        if (row := ours[name]).mean_ns >= 200_000:
            expected = [float(theirs[metric]) / 100 for metric in metrics]
            print(
                f"{row.short_name[:50]:50} {row.mean_ns:9} ns",
                row.tensor_share,
                row.dram_share,
                "ncu",
                *expected,
            )
            assert [row.tensor_share, row.dram_share] == pytest.approx(expected, abs=0.1)
            compared += 1
    assert compared == 5


def test_copies_show_on_pcie_and_the_clock_is_plausible():
    host = torch.empty(2**26).pin_memory()
    trace = counted(lambda: host.cuda(non_blocking=True))
    inward, outward = (np.median(counter(trace, each).value) for each in (chip.PCIE_IN, chip.PCIE_OUT))
    assert inward == pytest.approx(trace.copies()[0].bandwidth, rel=0.25)
    assert outward < inward / 3
    assert 2e8 < np.median(counter(trace, chip.CLOCK).value) < 3.5e9


def test_a_long_window_is_coarser_at_first_and_stays_covered(monkeypatch):
    monkeypatch.setattr(tracks, "FINE_SAMPLES", 2000)
    product = in_torch()[0]
    trace = traced(repeated(product, 1500), counters=True)
    trace.save(results_folder() / "long.json.gz")
    interval = counter(trace, chip.INTERVAL)
    print(trace, interval.time, interval.value, gauge.Gauge.paces_ns)
    assert interval.value[0] >= 2 * interval.value[-2] > 0
    assert (trace.summary().warnings, trace.kernels()[0].bound) == ([], "compute")


@pytest.mark.parametrize("size", ["1MB", "16MB"])
def test_a_small_buffer_samples_slowly(size):
    add = in_torch()[1]
    trace = counted(repeated(add, 200), max_buffer=size)
    print(counter(trace, chip.INTERVAL).value)
    assert counter(trace, chip.INTERVAL).value[0] > 200_000
    assert trace.kernels()[0].bound == "memory"


def test_after_an_overflow_it_goes_on_more_slowly(monkeypatch):
    monkeypatch.setattr(gauge, "_BUFFER", 0.02)
    product = in_torch()[0]
    trace = traced(repeated(product, 1500), counters=True)
    print(trace.summary().warnings, counter(trace, chip.INTERVAL).time, counter(trace, chip.INTERVAL).value)
    assert "sampled during only" in trace.summary().warnings[0]
    assert counter(trace, chip.INTERVAL).value.max() > 100_000


@pytest.mark.parametrize("counters", [False, True])
def test_three_configurations_of_one_kernel(counters):
    launches = [
        own.triton_product(),
        own.triton_product(warps=4, stages=2),
        own.triton_product(32, 32, 1, depth=32),
    ]
    compiled = [launch() for launch in launches]
    trace = traced(lambda: [launch() for launch in launches * 3], counters=counters)
    trace.save(results_folder() / f"configurations-{counters}.json.gz")
    trace.show()
    (row,) = trace.kernels()
    found = {each.block[0]: (each.registers, each.local_bytes) for each in row.configurations}
    assert found == {32 * each.metadata.num_warps: (each.n_regs, 4 * each.n_spills) for each in compiled}
    assert {finding.rule for finding in trace.findings()} == {"register-spills", "low-occupancy"}


def test_local_memory_is_known_for_the_kernels_of_torch_and_cublas():
    product, add, _ = in_torch()
    rows = traced(lambda: [product(), add()]).kernels()
    assert [row.configurations[0].local_bytes for row in rows] == [0, 0]


def test_a_window_after_a_warm_up_and_a_pause_with_a_graph_and_beside_torchs_profiler():
    product, add, _ = in_torch()
    product()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        product()
        add()

    def steps():
        for _ in range(150):
            graph.replay()
            torch.cuda.synchronize()

    def late():
        time.sleep(1.5)
        product()

    assert counted(late).kernels()[0].bound == "compute"
    # As if this were the first trace, which times the host.
    gauge.Gauge.paces_ns.clear()
    trace = counted(steps, warmup="50ms", duration="100ms")
    assert sorted(row.bound for row in trace.kernels()[:2]) == ["compute", "memory"]
    assert not state.attached
    graph = None
    with torch.profiler.profile() as profile:
        product()
        torch.cuda.synchronize()
    assert gp.load(profile).summary().kernels
    assert counted(product, detach="always").kernels()[0].bound == "compute"


def test_the_doctor_and_a_cell_that_starts_cuda_itself(tmp_path):
    script = """
        import subprocess, sys, cupy, gpuprof_ext as gp
        subprocess.run([sys.executable, "-m", "gpuprof_ext", "doctor"], check=True)
        with gp.record(counters=True) as recording:
            x = cupy.ones(2**26, "f4")
            for _ in range(8000):
                x += 1
        print(recording.trace.summary().warnings, "measured:", recording.trace.kernels()[0].dram_share > 0.3)
    """
    shown = run_script(tmp_path, script)
    assert "counters          work" in shown
    assert "measured: True" in shown
