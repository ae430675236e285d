"""A finding must name the line that can be changed, and the remedy that fits it."""

from pathlib import Path

import pytest

import gpuprof_ext as gp
from gpuprof_ext.analysis.findings import find
from gpuprof_ext.model.events import Kind
from tests.analysis.test_findings import DOUBLE, SGEMM, Program
from tests.support.synthetic import MS, US, Builder, line

SELECT = "void at_cuda_detail::cub::detail::scan::DeviceCompactInitKernel<int>(int)"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gnn-float64", [("stray-float64", 10)]),
        ("gnn-float32", []),
        ("gnn-all-float64", []),
        ("unet-nchw", [("layout-conversion", 17)]),
        ("unet-nhwc", []),
        ("unet-cold", [("first-call", 15)]),
        ("vit-cold", [("first-call", 27)]),
    ],
)
def test_notebook_cells_recorded_on_an_h100(name, expected):
    trace = gp.load(Path(__file__).with_name("models") / f"{name}.json.gz")
    assert [(finding.rule, finding.line) for finding in trace.findings()] == expected


@pytest.mark.parametrize(
    ("forward", "backward", "number", "share"), [(1, 2, 3, "67%"), (4, 1, 3, None), (1, 9, 8, None)]
)
@pytest.mark.parametrize("thread_name", ["pt_autograd_0", "thread 2 (pt_autograd_0)"])
def test_backward_does_not_crowd_out_the_model(forward, backward, number, share, thread_name):
    trace = Builder(thread_names={2: thread_name})
    trace.kernel(SGEMM, 10 * US, forward * MS, launch=0, stack=line(7) + line(3))
    trace.kernel(SGEMM, 10 * US + forward * MS, backward * MS, launch=5 * US, stack=line(8), thread=2)
    (finding,) = find(trace.events())
    assert (finding.line, finding.cost_ns) == (number, (forward + backward) * MS)
    assert f"has {share} of it" in finding.message if share else "backward" not in finding.message


@pytest.mark.parametrize(("following", "advice"), [(SELECT, "x[mask]"), ("add", "Keep values on the GPU")])
def test_a_wait_for_a_size_is_not_a_read_of_a_value(following, advice):
    program = Program()
    for _ in range(20):
        program.kernel(400 * US).copy("DtoH", 4).sync().host(300 * US).kernel(2 * US, following)
    assert program.findings()["frequent-sync"].advice.startswith(advice)


@pytest.mark.parametrize(("launches", "is_obstacle"), [(10, True), (300, False)])
def test_waits_stand_in_the_way_of_a_graph(launches, is_obstacle):
    program = Program()
    for _ in range(10):
        for _ in range(launches):
            program.host(10 * US).kernel(2 * US)
        program.copy("DtoH", 4).sync()
    advice = program.kernel(2 * US).findings()["launch-bound"].advice
    assert ("there were 10: remove those first" in advice) == is_obstacle


def test_a_stall_before_an_upload_is_the_making_of_data():
    program = Program().kernel(MS).host(50 * MS).copy("HtoD", 10**6).kernel(MS)
    assert "num_workers" in program.findings()["idle-gap"].advice


def test_a_stall_in_the_optimizer_is_not_for_loader_workers():
    program = Program().kernel(MS)
    program.trace.scope(Kind.RANGE, "Optimizer.step#AdamW.step", program.now, 50 * MS)
    assert "fused=True" in program.host(50 * MS).kernel(MS).findings()["idle-gap"].advice


@pytest.mark.parametrize(("earlier", "rule"), [(line(4), "first-call"), (line(2), "idle-gap")])
def test_a_stall_that_ends_in_loading_kernels(earlier, rule):
    program = Program().kernel(MS, stack=earlier).host(300 * MS)
    program.call("cuLibraryLoadData", 800 * US)
    (finding,) = program.kernel(MS, "new", stack=line(4)).findings().values()
    assert finding.rule == rule
    assert "--warmup 3" in finding.advice


@pytest.mark.parametrize("directions", [["HtoD"], ["DtoH"], ["HtoD", "DtoH"]])
def test_each_direction_of_pageable_copies_gets_its_remedy(directions):
    program = Program()
    for direction in directions:
        program.copy(direction, 10**8, "Pageable")
    advice = program.findings()["pageable-copy"].advice
    assert ("upload" in advice, "Download" in advice) == ("HtoD" in directions, "DtoH" in directions)


@pytest.mark.parametrize(
    "other", ["sm90_xmma_gemm_f64f64_f64f64_f64_nn_n", "volta_dgemm_128x64_nn", "stencil"]
)
def test_float64_on_purpose_is_left_alone(other):
    assert not Program().kernel(MS, other).kernel(9 * MS, DOUBLE).findings()
