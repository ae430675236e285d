"""The rules for a busy GPU: on steps recorded on a GPU, and on look-alikes that must get no finding."""

import json
import math
import random
import shutil
from dataclasses import replace
from pathlib import Path
from statistics import median

import pytest

import gpuprof_ext as gp
from gpuprof_ext.model.events import Frame
from gpuprof_ext.model.source.stacks import BACKWARD
from tests.analysis.chip.test_shares import TRUTH, sampled
from tests.analysis.programs import GEMM, HERE, IN_ADAM, SGEMM, TO_NHWC, Program
from tests.support.notebooks import execute, text_of
from tests.support.synthetic import H100, MS, US, line

RECORDED = Path(__file__).with_name("busy")
MEASURED = json.loads((RECORDED / "measured.json").read_text())
NOTEBOOKS = Path(__file__).parents[3] / "notebooks"
NATIVE = "void at::native::vectorized_elementwise_kernel<4, at::native::{}_kernel_cuda>(int)"
SOFTMAX = "void (anonymous namespace)::softmax_warp_forward<float, float, float, 10, {}, false>(float*)"
ROLL = "void at::native::roll_cuda_kernel<float>(float const*, float*, long)"
TF32 = "sm90_xmma_gemm_f32f32_tf32f32_f32_nn_n_tilesize128x128x32"
SIMT = "void cutlass::Kernel2<cutlass_80_simt_sgemm_{}_8x4_nt_align1>(Params)"
TF32_CONVOLUTION = "sm90_xmma_fprop_implicit_gemm_f32f32_tf32f32_f32_nhwckrsc_nhwc"
GOOD, SPILLING, NARROW = (
    {
        "grid": (512, 1, 1),
        "block": (threads, 1, 1),
        "registers": registers,
        "shared_bytes": 0,
        "local_bytes": local,
    }
    for threads, registers, local in ((256, 162, 0), (128, 255, 1024), (32, 96, 0))
)


def within(kind):
    return (*HERE, Frame(kind, 0, kind, "module"))


def rules_of(*names, stack=HERE, **details):
    program = Program()
    for name in names * 3:
        program.kernel(MS, name, stack=stack, **details)
    return list(program.findings())


@pytest.mark.parametrize("name", MEASURED)
def test_a_recorded_step_gets_its_finding_and_the_gain_that_was_measured(name):
    """benchmarks/predictions.py recorded these, and timed each loop before and after its remedy."""
    trace, runs = gp.load(RECORDED / f"{name}.json.gz"), MEASURED[name]["runs"]
    (finding,) = (each for each in trace.findings() if each.rule in runs)
    assert finding.file.startswith("benchmarks/")
    before, after = (median(each["untraced_ns"]) for each in runs.values())
    assert finding.cost_ns == pytest.approx(before - after, rel=0.4)
    assert trace.what_if(finding).after_ns == pytest.approx(after, rel=0.25)


def test_the_written_gpt_has_its_three_faults_and_the_tuned_one_none():
    written, tuned = (
        gp.load(NOTEBOOKS / "recordings" / f"gpt_{each}.json.gz") for each in ("written", "tuned")
    )
    assert {each.rule: each.source.split("(")[0].strip() for each in written.findings()} == {
        "unfused-chain": "h = 0.5 * h *",
        "unfused-attention": "weights = scores.masked_fill",
        "unfused-optimizer": "optimizer.step",
    }
    assert tuned.findings() == []
    assert written.what_if(*written.findings()).after_ns == pytest.approx(tuned.what_if().before_ns, rel=0.1)


def test_without_a_gpu_the_notebook_shows_its_recordings(tmp_path):
    shutil.copytree(NOTEBOOKS, tmp_path, dirs_exist_ok=True)
    cells = execute(tmp_path / "busy_gpu.ipynb", tmp_path, {"CUDA_VISIBLE_DEVICES": ""}).cells
    shown = "\n".join(text_of(cell) for cell in cells if "outputs" in cell)
    for words in ("A recording, read from gpt_tuned", "While busy it used", "Roofline", "with 0 findings"):
        assert words in shown


def test_a_softmax_is_attention_only_between_two_products_of_its_own():
    softmax, values = SOFTMAX.format("false"), GEMM.replace("NNT", "TNT")
    assert rules_of(GEMM, softmax, values) == ["unfused-attention"]
    assert rules_of(GEMM, softmax, values, stack=within("Linear")) == []
    assert rules_of(GEMM, SOFTMAX.format("true"), values) == []
    assert rules_of(GEMM, NATIVE.format("mul"), softmax) == []
    assert rules_of(GEMM, softmax, GEMM) == []
    assert rules_of(softmax) == []


@pytest.mark.parametrize(
    ("product", "warned"), [(GEMM, False), ("gemm_fusion", False), (TF32, True), (SGEMM, True)]
)
def test_attention_in_float32_is_told_to_cast_first(product, warned):
    program = Program()
    for name in (product, SOFTMAX.format("false"), f"{product}_t") * 3:
        program.kernel(MS, name)
    assert ("cast q, k and v" in program.findings()["unfused-attention"].advice) == warned


def test_fused_attention_also_replaces_its_own_casts_but_not_its_neighbours():
    cast, program = NATIVE.format("direct_copy"), Program()
    attention = (cast, cast, GEMM, SOFTMAX.format("false"), GEMM.replace("NNT", "TNT"), cast)
    for _ in range(3):
        program.kernel(MS, cast, stack=line(1))
        for name in (NATIVE.format("add"), *attention, *attention):
            program.kernel(MS, name, stack=line(2))
        program.kernel(MS, cast, stack=line(3))
    assert "in 36 kernels" in program.findings()["unfused-attention"].message


def test_a_chain_needs_different_eager_kernels():
    formula = [NATIVE.format(name) for name in ("mul", "tanh", "add", "pow")]
    assert rules_of(GEMM, *formula) == rules_of(GEMM, *formula[:2], stack=within("Net")) == ["unfused-chain"]
    assert rules_of(GEMM, *formula[:2]) == []
    assert rules_of(GEMM, formula[0], formula[0], stack=within("Net")) == []
    assert rules_of(GEMM, formula[0], NATIVE.format("bfloat16_copy"), stack=within("Net")) == []
    assert rules_of(GEMM, *(f"triton_poi_fused_{at}" for at in range(5)), stack=within("Net")) == []


@pytest.mark.parametrize("pace", [40 * US, 60 * US])
@pytest.mark.parametrize(("last", "entering"), [("neg", 2), ("layer_norm", 4.8)])
def test_where_the_host_sets_the_pace_a_fused_chain_saves_its_operations(pace, last, entering):
    program = Program()
    for name in (GEMM, *map(NATIVE.format, ("mul", "tanh", "add", "pow", "exp", "sin", "cos", last))) * 50:
        program.host(pace - 4 * US).kernel(30 * US, name, stack=within("Net"))
    assert program.findings()["unfused-chain"].cost_ns == pytest.approx(50 * (7 - entering) * pace, rel=0.02)


@pytest.mark.parametrize("length", [5, 17, 40])
def test_each_round_of_a_loop_becomes_one_kernel(length):
    chance, program = random.Random(length), Program()
    formula = [NATIVE.format(name) for name in ("mul", "tanh", "add", "pow", "neg", "exp")]
    names = [*formula[:4], *chance.choices([*formula, ROLL], k=length - 4)]
    program.kernel(MS, NATIVE.format("normal"))
    for name in names * 12:
        program.kernel(MS, name)
    trace = gp.Trace(program.trace.events())
    (finding,) = trace.findings()
    assert "above the function" in finding.advice
    assert trace.what_if(finding).after_ns == pytest.approx(
        12 * min(0.75 + 0.05 * length, 1.4) * MS, abs=1.1 * MS
    )


@pytest.mark.parametrize(("operations", "fires"), [(2, False), (5, True)])
def test_a_loss_is_a_chain_only_if_it_is_a_formula_going_forward(operations, fires):
    program, names = Program(), [NATIVE.format(name) for name in ("mul", "tanh", "add", "pow", "neg")]
    for _ in range(3):
        program.kernel(MS, stack=within("Linear"))
        for name in names[:operations]:
            program.kernel(MS, name)
        for name in names:
            program.kernel(MS, name, stack=(BACKWARD, *HERE))
    assert ("unfused-chain" in program.findings()) == fires


def test_two_remedies_for_the_same_kernels_do_not_hide_each_other():
    program, norm = Program(), "void at::native::batch_norm_{}_channels_last_kernel<c10::BFloat16>(int)"
    for _ in range(5):
        for name in (GEMM, norm.format("collect_statistics"), norm.format("transform_input")):
            program.kernel(3 * MS, name, stack=within("Net"))
        program.host(20 * MS)
    found = program.findings()
    assert set(found) == {"idle-gap", "slow-fallback", "unfused-chain"}
    assert "until idle-gap is fixed, and then about 15 ms" in found["slow-fallback"].message


def test_where_the_host_sets_the_pace_a_fused_optimizer_saves_its_operations():
    program = Program()
    for _ in range(50):
        program.host(36 * US).kernel(10 * US, GEMM)
        for name in ("mul", "lerp", "addcmul", "sqrt", "addcdiv"):
            program.host(36 * US).kernel(10 * US, NATIVE.format(name), stack=IN_ADAM)
    assert program.findings()["unfused-optimizer"].cost_ns == pytest.approx(50 * 4 * 40 * US, rel=0.02)


@pytest.mark.parametrize(("pause", "saved"), [(196 * US, 204 * US), (696 * US, 4 * US)])
def test_what_the_host_does_between_fused_kernels_goes_but_for_a_stall(pause, saved):
    program = Program()
    for _ in range(50):
        program.host(36 * US).kernel(10 * US, GEMM).kernel(20 * US, NATIVE.format("lerp"), stack=IN_ADAM)
        program.host(pause).call("cudaEventRecord")
        program.kernel(10 * US, NATIVE.format("addcdiv"), stack=IN_ADAM)
    trace = gp.Trace(program.trace.events())
    (finding,) = (each for each in trace.findings() if each.rule == "unfused-optimizer")
    replay = trace.what_if(finding)
    assert replay.before_ns - replay.after_ns == pytest.approx(50 * saved, abs=200 * US)


def test_an_optimizer_of_many_tiny_kernels_counts_by_its_launches():
    program = Program()
    for _ in range(4):
        program.host(20 * US).kernel(20 * MS, GEMM).sync()
        for name in ("mul", "lerp", "addcmul", "sqrt", "addcdiv") * 100:
            program.host(16 * US).kernel(US, NATIVE.format(name), stack=IN_ADAM)
    finding = program.findings()["unfused-optimizer"]
    assert finding.cost_ns == pytest.approx(4 * 500 * 20 * US, rel=0.03)
    assert "The GPU waited" in finding.message


def test_a_product_still_has_its_result_to_store_on_a_card_of_unknown_speed():
    program = Program(replace(H100, multiprocessors=None, memory_bandwidth=2**16 * 10**7))
    for _ in range(3):
        program.kernel(8 * MS, SGEMM, grid=(100, 100, 1))
    storing = MS / 0.9  # 10,000 tiles of 64 KiB, at nine tenths of the bandwidth
    assert program.findings()["no-tensor-cores"].cost_ns == pytest.approx(
        3 * (8 * MS - math.hypot(8 * MS / 7, storing)), rel=0.01
    )


@pytest.mark.parametrize(
    ("name", "grid", "float32_us", "tf32_us", "error"),
    [
        pytest.param(SGEMM, (32, 256, 1), 4102, 561, 0.03, id="large"),
        pytest.param(SGEMM, (4096, 1, 1), 443, 196, 0.07, id="narrow"),
        pytest.param(SGEMM, (3, 3, 512), 1180, 360, 0.03, id="batched"),
        pytest.param(SIMT.format("128x128"), (1, 1, 264), 325, 187, 0.12, id="split along its depth"),
        pytest.param(SIMT.format("256x128"), (128, 2, 1), 425, 55, 0.04, id="tiles in another shape"),
    ],
)
def test_a_product_gains_less_by_tf32_the_more_bytes_it_moves(name, grid, float32_us, tf32_us, error):
    """Both times of each product were measured on an H100."""
    program = Program(replace(H100, clock_hz=1_980_000_000, memory_bandwidth=3_352 * 10**9))
    for _ in range(10):
        program.kernel(float32_us * US, name, grid=grid)
    gain = program.findings()["no-tensor-cores"].cost_ns
    assert gain == pytest.approx(10 * (float32_us - tf32_us) * US, rel=error)


@pytest.mark.parametrize(("dtype", "fires"), [("c10::Half", True), ("float", False)])
def test_depthwise_convolutions_count_for_the_layout_in_16_bits(dtype, fires):
    program = Program()
    for _ in range(5):
        program.kernel(60 * US, TO_NHWC).kernel(
            5 * MS, f"void conv_depthwise2d_forward_kernel<3, {dtype}, int>()"
        )
    gains = [each.cost_ns for each in program.findings().values()]
    assert gains == pytest.approx([5 * 4.06 * MS] * fires, rel=0.01)


def test_a_larger_batch_is_not_advised_for_a_block_a_channel():
    assert rules_of("softmax", grid=(24, 1, 1)) == ["small-grid"]
    assert rules_of("batch_norm_backward_kernel", grid=(24, 1, 1)) == []


def test_float16_also_gains_in_the_first_convolution():
    trace = gp.load(RECORDED / "resnet18_in_bfloat16.json.gz")
    (finding,) = (each for each in trace.findings() if each.rule == "slow-fallback")
    before, after = (median(run["untraced_ns"]) for run in MEASURED["resnet18_in_bfloat16"]["runs"].values())
    assert finding.cost_ns == pytest.approx(before - after, rel=0.2)
    assert "first convolution" in finding.message


def test_channels_last_also_gains_in_pooling():
    trace = gp.load(RECORDED / "vgg_nchw.json.gz")
    (finding,) = (each for each in trace.findings() if each.rule == "layout-conversion")
    after = median(MEASURED["vgg_nchw"]["runs"][finding.rule]["untraced_ns"])
    assert trace.what_if(finding).after_ns == pytest.approx(after, rel=0.15)
    assert "max pooling" in finding.message


def test_conversions_for_narrow_groups_of_channels_do_not_go():
    program, conversion = (
        Program(),
        "void cudnn::nchwToNhwcKernel<__half, __half, float, {}, true, (type)0>()",
    )
    for _ in range(3):
        program.kernel(10 * MS, conversion.format("false")).kernel(MS, conversion.format("true")).kernel(MS)
    finding = program.findings()["layout-conversion"]
    assert finding.cost_ns == pytest.approx(3 * (10 + 1 - 1 / 0.3) * MS, rel=0.01)
    assert "grouped convolutions" in finding.message


def test_tf32_is_a_finding_only_for_a_model_that_has_no_16_bits():
    cast = NATIVE.format("mul")
    assert rules_of(TF32, cast, stack=within("Net")) == ["no-autocast"]
    assert rules_of(TF32, cast) == rules_of(TF32, GEMM, cast, stack=within("Net")) == []


@pytest.mark.parametrize(
    ("heavy", "light", "dtype", "faster"),
    [
        (TF32, "batchnorm_fwtr_nhwc", "torch.float16", 1.75),
        (TF32_CONVOLUTION, "max_pool_forward_nhwc", "torch.bfloat16", 1.75),
        (TF32_CONVOLUTION, "vectorized_layer_norm_kernel", "torch.bfloat16", 1.15),
        (TF32, "reduce_kernel", "torch.bfloat16", 1.15),
        (TF32_CONVOLUTION, "GroupNormKernelImplInternal", "torch.bfloat16", 0.75),
    ],
)
def test_autocast_gains_most_between_convolutions(heavy, light, dtype, faster):
    program = Program()
    for name in (heavy, heavy, light, NATIVE.format("clamp")) * 3:
        program.kernel(MS, name, stack=within("Net"))
    trace = gp.Trace(program.trace.events())
    (finding,) = (each for each in trace.findings() if each.rule == "no-autocast")
    assert dtype in finding.advice
    rows = {row.kind: row.gpu_ns for row in trace.what_if(finding).trace.breakdown()}
    assert rows["reduction"] == rows["elementwise"] == pytest.approx(3 * MS / faster, rel=0.01)


@pytest.mark.parametrize(("light", "launches"), [("batchnorm_fwtr_nhwc", 2), ("layer_norm_kernel", 4.5)])
def test_autocasts_casts_take_the_hosts_time(light, launches):
    program = Program()
    for _ in range(200):
        program.host(200 * US).kernel(400 * US, TF32, stack=within("Net"), call_ns=4 * US)
        program.kernel(2 * US, NATIVE.format(light), stack=within("Net"), call_ns=4 * US)
    trace = gp.Trace(program.trace.events())
    (finding,) = (each for each in trace.findings() if each.rule == "no-autocast")
    assert trace.what_if(finding).after_ns == pytest.approx(200 * (210 + 4 * launches) * US, rel=0.01)


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        ("cutlass_80_tensorop_f16_s16816gemm_f16_256x128_64x3_tn_align2", ["misaligned-product"]),
        ("cutlass_80_tensorop_f16_s16816gemm_f16_256x128_64x3_tn_align8", []),
        ("cutlass_80_tensorop_s1688gemm_128x128_16x5_nn_align4", []),
        ("cutlass_80_simt_sgemm_64x64_8x5_nn_align1", ["no-tensor-cores"]),
    ],
)
def test_alignment_counts_by_type_and_only_on_tensor_cores(kernel, expected):
    assert rules_of(kernel) == expected


def test_each_configuration_gets_its_own_finding_and_line():
    program = Program()
    for number, (time, launch) in enumerate([(370, GOOD), (1600, SPILLING), (2500, NARROW)] * 2):
        program.kernel(time * US, "product", stack=line(1 + number % 3), **launch)
    found = program.findings()
    assert {rule: (each.line, round(each.cost_ns / (2 * US), -1)) for rule, each in found.items()} == {
        "low-occupancy": (3, 2130),
        "register-spills": (2, 1230),
    }
    assert "1 KiB" in found["register-spills"].message
    assert "match the 370 µs" in found["low-occupancy"].message


def test_few_warps_are_no_fault_in_a_library_or_with_much_work_in_each():
    assert rules_of("mine", **SPILLING) == ["register-spills"]
    assert rules_of("mine", **GOOD) == rules_of(GEMM, **SPILLING) == rules_of(GEMM, **NARROW) == []
    light = GOOD | {"grid": (10**5, 1, 1), "registers": 32, "shared_bytes": 200_000}
    assert (
        "less shared memory" in Program().kernel(5 * MS, "mine", **light).findings()["low-occupancy"].advice
    )


@pytest.mark.parametrize(
    ("launch", "speedups"),
    [(SPILLING, (10, 10, 7.5)), (NARROW | {"registers": 18}, (1.39, 1.39, 2)), (NARROW, (2, 2, 2))],
    ids=["spilling", "streaming", "computing"],
)
def test_what_a_better_launch_gains_depends_on_the_cards_memory(launch, speedups):
    for bandwidth, speedup in zip((1e12, 3.35e12, 4.82e12), speedups, strict=True):
        program = Program(replace(H100, memory_bandwidth=int(bandwidth))).kernel(10 * MS, "mine", **launch)
        (finding,) = program.findings().values()
        assert 10 * MS - finding.cost_ns == pytest.approx(10 * MS / speedup, rel=0.01)


@pytest.mark.parametrize(("dram", "gain_ms"), [(0.3, 10), (0.89, None)])
def test_counters_tell_what_more_warps_can_gain(monkeypatch, dram, gain_ms):
    monkeypatch.setitem(TRUTH, "mine", (0, dram, 0.1))
    found = sampled(Program().kernel(15 * MS, "mine", **NARROW).trace).findings()
    assert [round(each.cost_ns / MS) for each in found] == [gain_ms] * bool(gain_ms)


@pytest.mark.parametrize(("other", "fires"), [("batch_norm_backward_kernel", True), ("elementwise", False)])
def test_few_conversions_count_if_other_kernels_gain_from_the_layout(other, fires):
    program = Program()
    for _ in range(5):
        program.kernel(700 * US, TO_NHWC).kernel(6 * MS).kernel(3 * MS, other)
    assert ("layout-conversion" in program.findings()) == fires
