from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuprof_ext import Trace
from gpuprof_ext.analysis.tables.idle import idle_rows
from gpuprof_ext.model.combine import merge
from gpuprof_ext.model.events import Kind
from gpuprof_ext.model.provenance import Gpu, Process
from gpuprof_ext.view.reports.trace.page import verdict
from tests.support.synthetic import MS, US, Builder

WORK = st.lists(
    st.tuples(
        st.sampled_from(["gemm", "ncclKernel_AllReduce"]),
        st.integers(0, 60),
        st.integers(0, 12),
        st.integers(0, 1),
    ),
    min_size=1,
    max_size=12,
)


@given(WORK, st.booleans())
def test_times_agree_with_counting_nanoseconds(work, in_order):
    trace = Builder()
    for name, start, duration, device in sorted(work, key=lambda row: row[1]) if in_order else work:
        trace.kernel(name, start, duration, device=device)

    def ticks(wanted):
        return {tick for row in work if wanted(row) for tick in range(row[1], row[1] + row[2])}

    summary = Trace(trace.events()).summary()
    compute, communication = ticks(lambda row: row[0] == "gemm"), ticks(lambda row: row[0] != "gemm")
    assert summary.busy_ns == len(compute | communication)
    hidden = [
        ticks(lambda row, gpu=gpu: row[::3] == ("gemm", gpu))
        & ticks(lambda row, gpu=gpu: row[::3] == ("ncclKernel_AllReduce", gpu))
        for gpu in (0, 1)
    ]
    assert (summary.comm_ns, summary.overlap_ns) == (len(communication), len(hidden[0] | hidden[1]))
    assert summary.span_ns == max(row[1] + row[2] for row in work) - min(row[1] for row in work)
    for device in summary.devices:
        assert device.busy_ns == len(ticks(lambda row, index=device.device: row[3] == index))


def test_only_gpu_events_are_work():
    trace = Builder()
    trace.kernel("gemm", 100, 50, launch=0)
    trace.memset(120, 60, stream=8, bytes=999)
    trace.scope(Kind.RANGE, "all", 0, 10_000)
    summary = Trace(trace.events(warnings=("Cut off.",))).summary()
    assert (summary.kernels, summary.memsets, summary.runtime_calls, summary.streams) == (1, 1, 1, 2)
    assert (summary.kernel_ns, summary.busy_ns, summary.span_ns, summary.memcpy_bytes) == (50, 80, 80, 0)
    assert summary.warnings == ["Cut off."]


def test_an_empty_trace_has_empty_tables():
    trace = Trace(Builder().events())
    assert trace.summary().span_ns == 0
    for rows in (
        trace.kernels,
        trace.copies,
        trace.lines,
        trace.ranges,
        trace.operators,
        trace.steps,
        trace.findings,
    ):
        assert rows() == []


@pytest.mark.parametrize("far", [10**30, float("inf")])
def test_a_slice_may_reach_far_beyond_the_trace(far):
    trace = Builder()
    trace.kernel("gemm", 100, 50)
    assert Trace(trace.events()).between(-far, far).summary().kernel_ns == 50


def test_the_same_device_of_two_ranks_is_two_rows():
    ranks = [Builder(pid=rank, rank=rank) for rank in (0, 1)]
    for rank, trace in enumerate(ranks):
        trace.kernel("gemm", 0, 10 + rank)
    devices = Trace(merge([trace.events() for trace in ranks])).summary().devices
    assert [(device.rank, device.name, device.busy_ns) for device in devices] == [
        (0, "NVIDIA H100", 10),
        (1, "NVIDIA H100", 11),
    ]


@pytest.mark.parametrize(("uuid", "busy"), [("GPU-a", [30]), ("GPU-b", [20, 20]), ("", [20, 20])])
def test_a_gpu_is_known_by_its_uuid_whatever_its_number(uuid, busy):
    parts = []
    for number, identity in enumerate(("GPU-a", uuid)):
        trace = Builder()
        trace.kernel("gemm", 10 * number, 20, device=number)
        owner = Process(10 + number, "node", gpus=(Gpu(number, "H100", identity),))
        parts.append(replace(trace.events(), processes=(owner,)))
    assert [device.busy_ns for device in Trace(merge(parts)).summary().devices] == busy
    assert verdict(merge(parts)).startswith("GPU busy 100%") == (len(busy) == 1)


def test_kernels_by_total_time():
    trace = Builder()
    for name, duration in ("void a<int>()", 10), ("b", 60), ("void a<int>()", 30):
        trace.kernel(name, 0, duration)
    first, second = Trace(trace.events()).kernels()
    assert (first.name, first.share) == ("b", 0.6)
    assert (second.short_name, second.count, second.total_ns) == ("a", 2, 40)
    assert (second.min_ns, second.mean_ns, second.max_ns) == (10, 20, 30)


def test_unknown_sizes_are_not_zero():
    trace = Builder()
    trace.copy("HtoD", 0, 1 * MS, bytes=10**7)
    trace.copy("HtoD", 0, 5 * MS)
    trace.copy("DtoH", 0, 2 * MS)
    trace.copy("HtoD", 0, 0, bytes=4, host="Pinned")
    trace = Trace(trace.events())
    up, down, instant = trace.copies()
    assert (up.direction, up.source, up.bytes, up.without_bytes) == ("HtoD", "Pageable", 10**7, 1)
    assert up.bandwidth == pytest.approx(1e10)
    assert (down.bytes, down.bandwidth, instant.bandwidth) == (None, None, None)
    assert (trace.summary().memcpy_bytes, trace.summary().memcpys_without_bytes) == (10**7 + 4, 2)


def test_idle_time_by_cause():
    trace = Builder()
    trace.kernel("first", 10 * US, 100 * US, launch=0)
    trace.kernel("queued", 112 * US, 88 * US, launch=5 * US)
    trace.kernel("late", 500 * US, 500 * US, launch=490 * US)
    trace.kernel("elsewhere", 900 * US, 400 * US, launch=600 * US, stream=8)
    trace.kernel("held back", 1304 * US, 96 * US, launch=700 * US)
    trace.kernel("orphan", 1450 * US, 10 * US)
    main, side = idle_rows(trace.events())
    assert (main.host_ns, main.queued_ns) == (300 * US, 6 * US)
    assert (main.other_stream_ns, main.unknown_ns) == (300 * US, 50 * US)
    assert (main.idle_ns, main.busy_ns, side.idle_ns) == (656 * US, 794 * US, 0)


def test_gaps_within_a_graph_are_not_the_hosts():
    trace = Builder()
    graph = trace.call("cudaGraphLaunch", 0, 100 * US)
    for node in range(10):
        trace.kernel("node", (10 + 3 * node) * US, 2 * US, correlation=graph)
    (row,) = idle_rows(trace.events())
    assert (row.host_ns, row.queued_ns) == (0, 9 * US)
