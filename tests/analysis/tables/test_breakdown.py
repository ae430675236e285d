"""GPU time by kind of work. The kinds of these names are model-labelled."""

import json

import pytest

import gpuprof_ext as gp
from gpuprof_ext.analysis.tables.breakdown import kind_of
from gpuprof_ext.cli import main
from gpuprof_ext.model.events import Frame, Kind
from gpuprof_ext.model.source.stacks import OPTIMIZER
from tests.analysis.programs import DOUBLE, GEMM, NCCL, SGEMM, TO_NHWC
from tests.support.synthetic import MS, US, Builder, line

NAMES = {
    "matmul": [
        GEMM,
        SGEMM,
        "Cijk_Ailk_Bljk_BBS_BH_MT256x128x64",
        "triton_tem_fused_addmm_0",
        "gemm_fusion_dot",
    ],
    "attention": [
        "void pytorch_flash::flash_fwd_kernel<Flash_fwd_kernel_traits<64, 128>>(Flash_fwd_params)",
        "fmha_cutlassF_f16_aligned_64x64_rf_sm80",
        "cudnn_generated_fort_native_sdpa_sm90_flash_bprop_wgmma_f16",
    ],
    "convolution": [TO_NHWC, "sm90_xmma_wgrad_indexed_implicit_gemm_f32f32_tf32f32", "volta_scudnn_128x64"],
    "elementwise": [DOUBLE, "triton_poi_fused_addmm_native_layer_norm_3", "loop_multiply_fusion", "cupy_add"],
    "reduction": [
        "void cudnn::bn_bw_1C11_kernel_new<float, float>(float)",
        "void at::native::reduce_kernel<512, 1, at::native::ReduceOp<float, MeanOps<float>>>(int)",
        "void at::native::(anonymous namespace)::vectorized_layer_norm_kernel<float, float>(int)",
        "triton_red_fused__scaled_dot_product_attention_add_1",
    ],
    "communication": [NCCL],
    "copy": ["void vllm::reshape_and_cache_flash_kernel<float>(float)"],
    "other": ["my_kernel", "void command_summary(int)"],
}


@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind in NAMES for name in NAMES[kind]])
def test_a_name_tells_the_kind(kind, name):
    assert kind_of(name) == kind


@pytest.mark.parametrize("told_by", ["stacks", "ranges"])
def test_an_optimizer_has_its_kernels_but_not_its_closures(told_by, tmp_path, capsys):
    trace, stack = Builder(thread_names={2: "pt_autograd_0"}), (*line(1), OPTIMIZER) * (told_by == "stacks")
    module = (Frame("Net", 0, "Net", "module"),) * (told_by == "stacks")
    if told_by == "ranges":
        trace.scope(Kind.RANGE, "Optimizer.step#AdamW.step", 0, 40 * US)
    trace.kernel(GEMM, MS, 3 * MS, launch=0, stack=stack + module)
    trace.kernel(GEMM, 4 * MS, 3 * MS, launch=10 * US, thread=2)
    trace.kernel(DOUBLE, 7 * MS, 3 * MS, launch=20 * US, stack=stack)
    trace.copy("DtoD", 10 * MS, MS, launch=50 * US)
    found = gp.Trace(trace.events())
    assert main(["breakdown", found.save(tmp_path / "trace.json"), "--json"]) == 0
    assert [tuple(row.values()) for row in json.loads(capsys.readouterr().out)] == [
        ("matmul", 2, 6 * MS),
        ("optimizer", 1, 3 * MS),
        ("copy", 0, MS),
    ]
    assert found.what_if(found.breakdown()[0], speedup=3).after_ns == pytest.approx(6 * MS, rel=0.01)
    found.show()
    assert "GPU time: matmul 60%, optimizer 30%, copy 10%." in capsys.readouterr().out


def test_public_traces_add_up(shared):
    for path in (shared / "traces").glob("[bkv]*.gz"):
        trace = gp.load(path)
        rows, events = trace.breakdown(), trace._events
        assert sum(row.gpu_ns for row in rows) == events.duration[events.kind <= Kind.MEMSET].sum()
        assert sum(row.gpu_ns for row in rows if row.kind == "other") < 0.1 * trace.summary().kernel_ns
