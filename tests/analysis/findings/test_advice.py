"""A finding must name the line that can be changed, and the remedy that fits it."""

import re
from pathlib import Path

import pytest

import gpuprof_ext as gp
from gpuprof_ext.analysis.findings import find
from gpuprof_ext.model.events import Frame, Kind
from tests.analysis.programs import DOUBLE, FAULTS, SGEMM, Program, played, stray_float64
from tests.support.synthetic import MS, US, Builder, line

SELECT = "void at_cuda_detail::cub::detail::scan::DeviceCompactInitKernel<int>(int)"
ADD = "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<float>>(int)"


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
    assert finding.line == number
    assert finding.cost_ns == pytest.approx((forward + backward) * MS * 6 / 7, rel=0.01)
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


@pytest.mark.parametrize("fused", [False, True])
def test_samples_in_the_optimizer_name_its_step_and_not_a_decorator(fused):
    inside = [("optimizer.py", "wrapper"), ("optimizer.py", "_use_grad"), ("sgd.py", "step")]
    stack = (
        *line(7, "opt.step()"),
        *(Frame(f"torch/optim/{file}", 0, name, "library") for file, name in inside),
    )
    program = Program().kernel(MS)
    program.trace.scope(Kind.SAMPLE, "Sample", program.now, 50 * MS, stack=stack)
    finding = program.host(50 * MS).kernel(MS, "FusedSgdMathFunctor" if fused else ADD).findings()["idle-gap"]
    assert "mostly in step (torch/optim/sgd.py)" in finding.message
    assert ("CUDA graph" in finding.advice, "fused=True" in finding.advice) == (True, not fused)


@pytest.mark.parametrize(("earlier", "rule"), [(line(4), "first-call"), (line(2), "idle-gap")])
def test_a_stall_that_ends_in_loading_kernels(earlier, rule):
    program = Program().kernel(MS, stack=earlier).host(300 * MS)
    program.call("cuLibraryLoadData", 800 * US)
    (finding,) = program.kernel(MS, "new", stack=line(4)).findings().values()
    assert finding.rule == rule
    assert "Run the code once" in finding.advice
    assert "--warmup" not in finding.advice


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


@pytest.mark.parametrize("fault", [fault for fault in FAULTS if fault is not stray_float64])
@pytest.mark.parametrize(
    ("mark", "foreign"),
    [
        (ADD, r"jax|cupy"),
        ("loop_add_fusion_2", r"torch|DataLoader|tensor\.|async_op|non_blocking|cupy"),
        ("cupy_add__float32_float32_float32", r"torch|DataLoader|tensor\.|async_op|non_blocking|jax"),
        ("saxpy", r"torch|DataLoader|tensor\.|async_op|non_blocking|jax|cupy"),
    ],
)
def test_advice_names_no_other_framework(fault, mark, foreign):
    program = played(fault)
    for _ in range(20):
        program.trace.scope(Kind.OTHER, mark, 0, 1)
    for finding in program.findings().values():
        assert not re.search(foreign, finding.advice, re.I)
    assert program.findings() or (fault.__name__, mark) == ("unsynced_copy", "loop_add_fusion_2")


@pytest.mark.parametrize(
    ("name", "source", "advice"),
    [
        (ADD, "", "reduce-overhead"),
        ("loop_add_fusion", "", "jax.jit"),
        ("cupy_add__float32", "", "cupy.fuse"),
        ("nvjet", "torch.mm(a, b)", "reduce-overhead"),
        ("nvjet", "cp.matmul(a, b)", "cupy.fuse"),
    ],
)
def test_advice_is_in_the_frameworks_terms(name, source, advice):
    program = Program()
    for _ in range(300):
        program.host(8 * US).kernel(2 * US, name, stack=line(1, source))
    assert advice in program.findings()["launch-bound"].advice


@pytest.mark.parametrize(
    ("size", "scope", "reads", "every", "is_loading"),
    [
        (10**6, None, False, 1, True),
        (4, None, False, 1, False),
        (10**6, "log_metrics", False, 1, False),
        (10**6, None, True, 1, False),
        (10**6, None, False, 5, False),
        (10**6, "get_batch", True, 5, True),
    ],
)
def test_a_loader_is_blamed_only_on_evidence(size, scope, reads, every, is_loading):
    program = Program()
    for step in range(10):
        program.copy("HtoD", size).kernel(MS, ADD)
        if step % every == 0:
            if reads:
                program.copy("DtoH", 4).sync()
            if scope:
                program.trace.scope(Kind.RANGE, scope, program.now, 50 * MS)
            program.host(50 * MS)
    program.trace.scope(Kind.RANGE, "epoch", 0, program.now)
    assert ("DataLoader" in program.findings()["idle-gap"].advice) == is_loading


@pytest.mark.parametrize(
    ("wait", "advice"),
    [
        (lambda program: program.sync(), "synchronize()"),
        (lambda program: program.copy("HtoD", 8).sync(), "non_blocking"),
        (lambda program: program.copy("DtoH", 4).sync(), ".item()"),
    ],
)
def test_each_kind_of_wait_gets_its_remedy(wait, advice):
    program = Program()
    for _ in range(20):
        wait(program.host(300 * US).kernel(400 * US, ADD))
    assert advice in program.findings()["frequent-sync"].advice


def test_a_host_function_is_not_another_process():
    program = Program().kernel(MS)
    program.call("cudaLaunchHostFunc", stream=7)
    program.free_at[7] += 50 * MS
    assert "behind cudaLaunchHostFunc" in program.kernel(MS).findings()["idle-gap"].message


def compiling_in(stalls, steps, marked=True, name=lambda step: "triton_poi_fused_0", runs=1):
    """`stalls` has the ms of compiling in each step that has any."""
    program = Program().kernel(MS, ADD)
    for step in range(steps):
        began = program.now
        if step in stalls:
            program.host(stalls[step] * MS).call("cuModuleLoadData", 200 * US)
        for _ in range(runs):
            program.kernel(MS, name(step)).kernel(MS, ADD)
        program.host(2 * MS * runs - 8 * US * runs)
        if marked:
            program.trace.step(step, began, program.now - began)
    return program.findings()


@pytest.mark.parametrize("marked", [True, False])
@pytest.mark.parametrize(
    ("stalls", "steps", "rules"),
    [
        (dict.fromkeys(range(5), 100), 5, ["recompiling"]),
        (dict.fromkeys(range(0, 30, 6), 100), 30, ["recompiling"]),
        ({**dict.fromkeys(range(8), 100), 0: 2000}, 8, ["first-call", "recompiling"]),
        ({0: 500, 1: 500}, 3, ["first-call"]),
        (dict.fromkeys(range(8), 100), 100, ["first-call"]),
    ],
)
def test_compiling_that_goes_on_is_no_first_call(stalls, steps, rules, marked):
    assert list(compiling_in(stalls, steps, marked)) == rules


@pytest.mark.parametrize(
    "how", [{"name": lambda step: f"op{'s' * step}"}, {"runs": 25}], ids=["new", "tuner"]
)
def test_a_first_pass_and_an_autotuner_do_not_recompile(how):
    assert list(compiling_in(dict.fromkeys(range(9), 100), 9, marked=False, **how)) == ["first-call"]


def test_attention_that_is_planned_for_each_token():
    program = Program()
    for _ in range(20):
        program.kernel(MS, ADD).host(20 * MS).kernel(MS, "cudnn_generated_fort_native_sdpa_sm90_flash_fprop")
    (finding,) = program.findings().values()
    assert (finding.rule, "enable_cudnn_sdp(False)" in finding.advice) == ("recompiling", True)


@pytest.mark.parametrize(
    ("compiled", "steps", "marked", "warmup"),
    [(1, 9, True, ["1"]), (4, 20, True, ["4"]), (1, 1, True, []), (2, 2, True, []), (1, 9, False, [])],
)
def test_a_warm_up_is_advised_only_if_it_leaves_steps(compiled, steps, marked, warmup):
    advice = compiling_in(dict.fromkeys(range(compiled), 300), steps, marked)["first-call"].advice
    assert re.findall(r"--warmup (\d+)", advice) == warmup
