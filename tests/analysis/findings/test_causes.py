"""Work keeps the scopes that launched it: beside other threads, and in a slice."""

import pytest

import gpuprof_ext as gp
from gpuprof_ext.model.events import Kind
from tests.support.synthetic import MS, US, Builder

FILL = "vectorized_elementwise_kernel<4, FillFunctor<float>>"


def backward_beside(prefetch, first=FILL, forward=0, named=True):
    trace = Builder(thread_names={2: "pt_autograd_0"} if named else {})
    for index in range(forward):
        trace.kernel("forward", MS + index, 1, launch=index * US)
    trace.scope(Kind.RANGE, "backward", 100 * US, 200 * US)
    trace.scope(Kind.RANGE, "prefetch", 0, 400 * US, thread=3)
    if first:
        trace.kernel(first, 2 * MS, US, launch=101 * US)
    for index in range(5):
        at = (110 + 20 * index) * US
        prefetch(trace, at - 5 * US)
        trace.scope(Kind.OPERATOR, "autograd::engine::evaluate_function: Mm", at, 9 * US, thread=2)
        trace.kernel("dgrad", (3 + index) * MS, MS, launch=at + US, thread=2)
    return gp.Trace(trace.events())


def upload(stream):
    return lambda trace, at: trace.copy("HtoD", at + US, 1, launch=at, thread=3, stream=stream)


def normalise(stream, name="normalise"):
    return lambda trace, at: trace.kernel(name, at + US, 1, launch=at, thread=3, stream=stream)


def times(rows):
    return {row.name: row.gpu_ns for row in rows if row.gpu_ns}


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("prefetch", [upload(7), upload(9), normalise(7), normalise(9), normalise(9, FILL)])
@pytest.mark.parametrize(("first", "forward"), [(FILL, 0), (FILL, 30), (None, 30)])
def test_a_prefetching_thread_takes_nothing_from_backward(prefetch, first, forward, named):
    trace = backward_beside(prefetch, first, forward, named)
    assert times(trace.ranges()) == {"backward": 5 * MS + US * bool(first), "prefetch": 5}


def test_threads_that_take_turns_keep_their_own_backward():
    trace = Builder(thread_names={2: "pt_autograd_0"})
    for turn, thread in enumerate([1, 3, 1, 3]):
        at = turn * MS
        trace.scope(Kind.RANGE, f"thread {thread}", at, 4 * MS - at, thread=thread)
        trace.kernel(FILL, at + 10 * US, 1, launch=at, thread=thread)
        trace.kernel("dgrad", at + 30 * US, thread * 100, launch=at + 20 * US, thread=2)
    assert times(gp.Trace(trace.events()).ranges()) == {"thread 1": 202, "thread 3": 602}


def test_a_slice_of_backward_keeps_its_range_also_when_saved(tmp_path):
    part = backward_beside(upload(7)).between(4 * MS, 6 * MS)
    for trace in part, gp.load(part.save(tmp_path / "part.json")), part.between(0, 9 * MS):
        assert times(trace.ranges()) == {"backward": 2 * MS}


def test_queued_work_keeps_its_scopes_and_their_time_before_the_slice_is_not_counted(tmp_path):
    built = Builder()
    for index in range(4):
        at = index * 100 * US
        built.scope(Kind.OPERATOR, "aten::mm", at + 3 * US, 10 * US)
        built.scope(Kind.PYTHON, f"a.py({index}): f", at + 2 * US, 20 * US)
        built.scope(Kind.RANGE, f"layer {index}", at + US, 50 * US)
        built.step(index, at, 100 * US)
        built.kernel("gemm", (1 + index) * MS, MS, launch=at + 5 * US)
    built.scope(Kind.RANGE, "inner", 1, 9 * MS)
    built.scope(Kind.RANGE, "outer", 0, 10 * MS)
    built.kernel("alone", 2 * MS, US, launch=190 * US, stream=9)
    part = gp.Trace(built.events()).between(2 * MS, 3 * MS + 500 * US)
    for trace in part, gp.load(part.save(tmp_path / "part.json.gz")):
        assert {row.name: (row.count, row.host_ns, row.gpu_ns, row.own_gpu_ns) for row in trace.ranges()} == {
            "outer": (1, 1500 * US, 1501 * US, 0),
            "inner": (1, 1500 * US, 1501 * US, US),
            "layer 1": (1, 0, MS, MS),
            "layer 2": (1, 0, 500 * US, 500 * US),
        }
        assert [(row.count, row.host_ns, row.gpu_ns) for row in trace.operators()] == [(2, 0, 1500 * US)]
        assert [(row.step, row.time_ns, row.host_ns) for row in trace.steps()] == [
            (1, MS, 0),
            (2, 500 * US, 0),
        ]
        assert (trace.summary().span_ns, trace.summary().kernels) == (1500 * US, 3)
        assert (trace._events.kind == Kind.PYTHON).sum() == 2


FP4, FP8 = "c10::Float4_e2m1fn_x2", "c10::Float8_e4m3fn"
MATRICES = [[256, 512], [512, 100]]


@pytest.mark.parametrize(
    ("name", "dims", "types", "products"),
    [
        ("_scaled_mm", MATRICES, [[FP4, FP4]], 2),
        ("_scaled_mm_v2", MATRICES, [[FP4, FP4]], 2),
        ("_scaled_mm", MATRICES, [[FP8, FP8], [FP4, FP4]], 1.5),
        ("_scaled_mm", [*MATRICES, [256 * 64]], [None], 2),
        ("_scaled_mm_v2", [*MATRICES, [[256, 32]]], [None], 2),
        ("_scaled_mm", [*MATRICES, [256, 16]], [None], 1),
        ("_scaled_mm", [*MATRICES, [256, 1]], [None], 1),
        ("_scaled_grouped_mm", [[256, 512], [8, 512, 100]], [[FP4, FP4]], 2),
        ("_grouped_mm", [[8, 256, 512], [8, 512, 100]], [None], 8),
        ("_grouped_mm", [[8, 256, 512], [512, 100]], [None], 1),
        ("addmm_", [[100], *MATRICES], [["float"] * 3], 1),
        ("_weight_int8pack_mm", [[256, 512], [100, 512], [100]], [None], 1),
        ("_weight_int4pack_mm", [[256, 512], [13, 4, 32, 4], [], [16, 100, 2]], [None], 1),
    ],
)
def test_packed_and_grouped_products(name, dims, types, products):
    trace = Builder()
    for index, kinds in enumerate(types):
        trace.scope(
            Kind.OPERATOR, f"aten::{name}", index * MS, 9 * US, args={"Input Dims": dims, "Input type": kinds}
        )
        trace.kernel("gemm", index * MS + 10 * US, US, launch=index * MS)
    (row,) = gp.Trace(trace.events()).operators()
    assert row.tflops == pytest.approx(products * 2 * 256 * 512 * 100 / 1e6)
