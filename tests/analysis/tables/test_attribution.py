import itertools
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuprof_ext as gp
from gpuprof_ext.analysis.tables.steps import step_spread
from gpuprof_ext.model.causes.projection import with_gpu_ranges
from gpuprof_ext.model.combine import merge
from gpuprof_ext.model.events import Frame, Kind
from gpuprof_ext.model.source.stacks import BACKWARD, ORIGIN
from tests.support.synthetic import MS, US, Builder, line


def by(field, rows):
    return {getattr(row, field): row for row in rows}


def test_a_line_is_charged_for_work_that_runs_after_it_returned():
    trace = Builder()
    trace.kernel("gemm", 10 * US, 9 * MS, launch=0, stack=line(1, "c = a @ b"))
    trace.copy("HtoD", 9010 * US, 40 * US, bytes=4096, host="Pinned", launch=20 * US, stack=line(2))
    trace.copy("DtoH", 9050 * US, 2 * US, bytes=4, launch=55 * US, call_ns=9 * MS, stack=line(3))
    trace.call("cudaStreamSynchronize", 9060 * US, 5 * US, stack=line(3))
    trace.kernel("stray", 10 * MS, 7 * US)
    rows = by("line", gp.Trace(trace.events()).lines())
    assert {
        number: (row.kernels, row.gpu_ns, row.memcpy_bytes, row.blocked_ns) for number, row in rows.items()
    } == {
        1: (1, 9 * MS, 0, 0),
        2: (0, 40 * US, 4096, 0),
        3: (0, 2 * US, 4, 9005 * US),
        0: (1, 7 * US, 0, 0),
    }
    assert (rows[1].source, rows[0].file) == ("c = a @ b", "(no line)")


def test_inclusive_time_counts_recursion_once_and_skips_libraries():
    library = (Frame("torch/nn/module.py", 50, "forward", "library"),)
    trace = Builder()
    trace.kernel("deep", 0, 100, stack=line(9) + line(3) + library + line(3) + line(2) + library)
    trace.kernel("middle", 0, 10, stack=line(9) + line(3) + line(3))
    trace.kernel("library only", 0, 1, stack=library)
    rows = gp.Trace(trace.events()).lines()
    assert [(row.line, row.gpu_ns, row.inclusive_gpu_ns) for row in rows] == [
        (2, 100, 100),
        (3, 10, 110),
        (0, 1, 1),
        (9, 0, 110),
    ]


def test_a_range_holds_what_its_thread_launched_inside_it():
    trace = Builder()
    trace.scope(Kind.RANGE, "outer", 0, 100)
    trace.scope(Kind.RANGE, "outer", 10, 60)
    trace.scope(Kind.RANGE, "inner", 20, 10)
    trace.scope(Kind.RANGE, "later", 100, 9000)
    for launch, duration in (0, 1), (15, 2), (25, 4), (99, 8):
        trace.kernel("k", 5000, duration, launch=launch, call_ns=1)
    trace.kernel("k", 5000, 16, launch=25, thread=2)
    rows = gp.Trace(trace.events()).ranges()
    assert [(row.name, row.count, row.host_ns, row.gpu_ns, row.own_gpu_ns) for row in rows] == [
        ("outer", 2, 100, 15, 11),
        ("inner", 1, 10, 4, 4),
        ("later", 1, 9000, 0, 0),
    ]


def test_a_range_around_backward_holds_autograds_kernels():
    trace = Builder(thread_names={2: "pt_autograd_0"})
    trace.scope(Kind.RANGE, "backward", 0, 100)
    trace.scope(Kind.RANGE, "loading", 0, 100, thread=3)
    trace.scope(Kind.RANGE, "hook", 40, 20, thread=2)
    trace.kernel("fill", 500, 1, launch=5)
    trace.kernel("dgrad", 500, 20, launch=30, thread=2)
    trace.kernel("clip", 500, 300, launch=50, thread=2)
    rows = by("name", gp.Trace(trace.events()).ranges())
    assert (rows["backward"].gpu_ns, rows["backward"].own_gpu_ns) == (321, 21)
    assert (rows["hook"].gpu_ns, rows["loading"].gpu_ns) == (300, 0)


def test_operators_own_and_inclusive_time():
    trace = Builder()
    trace.scope(Kind.OPERATOR, "aten::linear", 0, 100)
    trace.scope(Kind.OPERATOR, "aten::t", 5, 5)
    trace.scope(Kind.OPERATOR, "aten::addmm", 20, 50)
    trace.kernel("gemm", 900, 70, launch=30)
    trace.kernel("cast", 800, 5, launch=80)
    rows = gp.Trace(trace.events()).operators()
    assert [(row.name, row.gpu_ns, row.inclusive_gpu_ns, row.tflops) for row in rows] == [
        ("aten::addmm", 70, 70, None),
        ("aten::linear", 5, 75, None),
    ]


@pytest.mark.parametrize(
    ("name", "dims", "tflops"),
    [
        ("aten::mm", [[1000, 500], [500, 100]], 100),
        ("aten::addmm", [[100], [1000, 500], [500, 100], [], []], 100),
        ("aten::bmm", [[3, 1000, 500], [3, 500, 100]], 300),
        ("aten::add", [[1000, 500], [1000, 500], []], None),
        ("aten::mm", [[], []], None),
        ("aten::mm", [["n", 5], [5, 5]], None),
        ("aten::mm", 7, None),
    ],
)
def test_achieved_tflops(name, dims, tflops):
    trace = Builder()
    for start in 0, 100:
        trace.scope(Kind.OPERATOR, name, start, 50, args={"Input Dims": dims})
        trace.kernel("k", 10 * US + start, 1 * US, launch=start + 10)
    (row,) = gp.Trace(trace.events()).operators()
    assert (row.count, row.shapes, row.tflops) == (2, str(dims), tflops)


def test_step_times_are_the_gpus_when_the_host_runs_ahead():
    trace = Builder()
    now = 50 * MS  # an untraced warm-up still runs until then
    for step, duration in enumerate([10 * MS, 30 * MS, 10 * MS]):
        trace.step(step + 5, step * MS, MS)
        trace.kernel("gemm", now, duration, launch=step * MS, thread=2)
        now += duration
    trace.kernel("after", now, MS, launch=3 * MS)
    rows = gp.Trace(trace.events()).steps()
    assert [(row.step, row.kernels, row.host_ns) for row in rows] == [(5, 1, MS), (6, 1, MS), (7, 1, MS)]
    assert [row.time_ns for row in rows] == pytest.approx([10 * MS, 30 * MS, 10 * MS], abs=5 * US)
    spread = step_spread(rows)
    assert (spread.slowest.step, round(spread.median_ns / MS), round(spread.stdev_ns / MS)) == (6, 10, 12)


def test_steps_hold_the_work_of_their_own_process():
    ranks = [Builder(pid=pid) for pid in (1, 2)]
    for kernels, trace in enumerate(ranks, 1):
        trace.step(0, 0, MS)
        for index in range(kernels):
            trace.kernel("k", (index + 1) * 10 * US, US, launch=index * 10 * US)
    rows = gp.Trace(merge([trace.events() for trace in ranks])).steps()
    assert [(row.pid, row.kernels, row.time_ns) for row in rows] == [(1, 1, MS), (2, 2, MS)]


@pytest.mark.parametrize("name", ["b200_eager_stacks", "mi300_stacks_memory", "a100_nccl_metadata"])
def test_real_traces_add_up(shared, name):
    trace = gp.load(shared / "traces" / f"{name}.json.gz")
    summary, lines = trace.summary(), trace.lines()
    assert sum(row.kernels for row in lines) == summary.kernels
    assert sum(row.memcpy_bytes for row in lines) == summary.memcpy_bytes
    assert 0.9 * summary.kernels <= sum(row.kernels for row in trace.operators()) <= summary.kernels
    assert not [row.short_name for row in trace.kernels() if "elementwise" in row.short_name]


def test_ranges_and_steps_are_projected_onto_the_streams_that_they_used():
    trace = Builder(thread_names={2: "pt_autograd_0"})
    trace.step(0, 0, 100)
    trace.scope(Kind.RANGE, "backward", 10, 40)
    trace.scope(Kind.RANGE, "nothing", 60, 10)
    trace.kernel("before", 1000, 10, launch=5)
    trace.kernel("fill", 1010, 10, launch=15)
    trace.kernel("dgrad", 1030, 50, launch=20, thread=2)
    trace.kernel("upload", 500, 5, launch=30, thread=3, stream=8)
    trace.kernel("after", 2000, 10, launch=100)
    events = with_gpu_ranges(trace.events())
    ranges = events.take(events.kind == Kind.GPU_RANGE)
    columns = zip(ranges.name, ranges.lane, ranges.start, ranges.end, strict=True)
    assert {
        (events.names[name], events.lanes[lane].id, start, end) for name, lane, start, end in columns
    } == {
        ("backward", 7, 1010, 1080),
        ("ProfilerStep#0", 7, 1000, 1080),
        ("ProfilerStep#0", 8, 500, 505),
    }


CALL_TREES = st.recursive(
    st.integers(1, 9),
    lambda inner: st.tuples(st.sampled_from("abc"), st.lists(inner, max_size=4)),
    max_leaves=15,
)


@given(st.lists(CALL_TREES, max_size=3))
def test_operators_agree_with_walking_the_call_tree(threads):
    trace, clock, own, inclusive = Builder(), itertools.count(), Counter(), Counter()

    def play(node, around, thread):
        start = next(clock)
        if isinstance(node, int):
            trace.kernel("k", MS, node, launch=start, call_ns=1, thread=thread)
            own.update(dict.fromkeys(around[-1:], node))
            inclusive.update(dict.fromkeys(around, node))
        else:
            for child in node[1]:
                play(child, [*around, node[0]], thread)
            trace.scope(Kind.OPERATOR, node[0], start, next(clock) - start, thread)

    for thread, tree in enumerate(threads):
        clock = itertools.count()  # the threads run at the same time
        play(tree, [], thread)
    rows = gp.Trace(trace.events()).operators()
    assert {row.name: (row.gpu_ns, row.inclusive_gpu_ns) for row in rows} == {
        name: (own[name], time) for name, time in inclusive.items()
    }


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(50, 90), st.integers(0, 15)), max_size=12))
def test_a_steps_busy_time_is_the_union_of_its_work(work):
    trace = Builder()
    for step in range(3):
        trace.step(step, 10 * step, 10)
    for step, start, duration in work:
        trace.kernel("k", start, duration, launch=10 * step, call_ns=1)
    rows = gp.Trace(trace.events()).steps()
    for row in rows:
        ticks = {
            tick for step, start, length in work if step == row.step for tick in range(start, start + length)
        }
        assert row.busy_ns == len(ticks)
    assert sum(row.time_ns for row in rows) == max([30, *(start + length for _, start, length in work)])


@pytest.mark.parametrize(
    ("call", "blocked_ns"),
    [
        ("cudaMemcpy", MS),
        ("cuMemcpyDtoH_v2", MS),
        ("cudaGraphAddMemcpyNode", 0),
        ("hipGraphExecMemcpyNodeSetParams", 0),
    ],
)
def test_describing_a_copy_is_no_wait(call, blocked_ns):
    trace = Builder()
    trace.kernel("k", 0, US, stack=line(1))
    trace.call(call, 0, MS, stack=line(1))
    assert gp.Trace(trace.events()).lines()[0].blocked_ns == blocked_ns


@pytest.mark.parametrize(("host", "blocked_ns"), [("Pageable", 9 * MS), ("Pinned", 0)])
def test_an_async_upload_blocks_the_host_if_it_is_pageable(host, blocked_ns):
    trace = Builder()
    trace.copy("HtoD", 10 * US, 9 * MS, host, bytes=10**8, launch=0, call_ns=9 * MS, stack=line(1))
    assert gp.Trace(trace.events()).lines()[0].blocked_ns == blocked_ns


@settings(max_examples=20)
@given(
    st.lists(st.tuples(st.integers(1, 50), st.sets(st.integers(2, 6), min_size=1), st.booleans()), min_size=1)
)
def test_fused_kernels_are_shared_equally_and_add_up(work):
    trace, exact = Builder(), dict.fromkeys(range(1, 7), 0)
    for at, (ns, numbers, backward) in enumerate(work):
        fused = tuple(frame for number in numbers for frame in (ORIGIN, *line(number, f"line {number}")))
        trace.kernel(
            "fused", (at + 1) * MS, ns, launch=at * MS, stack=(BACKWARD,) * backward + line(1, "f()") + fused
        )
        for number in numbers:
            exact[number] += ns / len(numbers)
    trace = gp.Trace(trace.events())
    rows = trace.lines()
    assert sum(row.gpu_ns for row in rows) == sum(ns for ns, _, _ in work)
    assert sum(row.backward_ns for row in rows) == sum(ns * backward for ns, _, backward in work)
    assert all(row.forward_ns + row.backward_ns == row.gpu_ns for row in rows)
    assert all(abs(row.gpu_ns - exact[row.line]) <= len(work) for row in rows)
    assert {row.line for row in rows if row.idle_ns} <= {1}
    compared = gp.compare(trace, trace).lines
    assert all(abs(row.before_ns - exact[int(row.label[5:])]) <= 0.5001 for row in compared)
    assert len(compared) == len(set().union(*(numbers for _, numbers, _ in work)))
