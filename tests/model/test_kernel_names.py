import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuprof_ext.model.kernel_names import is_communication, short_name

NATIVE = "void at::native::"
LAMBDA = "(at::TensorIteratorBase&)::{lambda()#2}::operator()() const::{lambda(float)#1}"


@pytest.mark.parametrize(
    ("name", "short"),
    [
        (f"{NATIVE}vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<float>, A<3> >(int)", "add"),
        (f"{NATIVE}unrolled_elementwise_kernel<at::native::CUDAFunctorOnSelf_add<int>, 4>(int)", "add"),
        (
            f"{NATIVE}elementwise_kernel<128, 2, at::native::gpu_kernel_impl_nocast<at::native::BinaryFunctor"
            "<c10::BFloat16, float, at::native::binary_internal::MulFunctor<float> > >(X&)>(int)",
            "mul",
        ),
        (f"{NATIVE}vectorized_elementwise_kernel<4, at::native::exp_kernel_cuda{LAMBDA}>(int)", "exp"),
        (
            f"{NATIVE}elementwise_kernel<8, at::native::GeluBackwardCUDAKernelImpl{LAMBDA}>(int)",
            "gelu_backward",
        ),
        (
            f"{NATIVE}reduce_kernel<512, 1, at::native::ReduceOp<float, at::native::MeanOps<float>, 4> >()",
            "mean",
        ),
        (
            f"{NATIVE}(anonymous namespace)::multi_tensor_apply_kernel<TensorListMetadata<2>, "
            "BinaryOpListAlphaFunctor<float, 2>, std::plus<float>, float>(int)",
            "foreach_add",
        ),
        (
            "void cutlass::Kernel2<cutlass_80_simt_sgemm_nn>(cutlass_80_simt_sgemm_nn::Params)",
            "cutlass_80_simt_sgemm_nn",
        ),
        ("std::enable_if<(((8)>(0)))&&a::b<c>::d, void>::type lib::norm<half, 8>(half*, int)", "norm"),
        ("_ZN7cutlass6KernelINS_4conv6kernel23ImplicitGemmConvolutionINS1_", "ImplicitGemmConvolution"),
        ("void cut_off<float, std::pair<int", "cut_off"),
        ("sm90_xmma_gemm_tilesize64x64x8_stage3_ffma", "sm90_xmma_gemm_tilesize64x64x8"),
        ("saxpy(int, float*)", "saxpy"),
        ("triton_poi_fused_add_0", "triton_poi_fused_add_0"),
        ("my first kernel", "my first kernel"),
        ("Memcpy HtoD (Pinned -> Device)", "Memcpy HtoD (Pinned -> Device)"),
    ],
)
def test_short_name(name, short):
    assert short_name(name) == short


@pytest.mark.parametrize(
    ("name", "communicates"),
    [
        ("ncclDevKernel_AllGather_RING_LL(ncclDevKernelArgsStorage<4096ul>)", True),
        ("void rccl_main_kernel<1>(ncclDevComm*)", True),
        ("void (anonymous namespace)::multimem_all_reduce_kernel<c10::BFloat16, 16>(int)", True),
        ("void vllm::cross_device_reduce_1stage<half, 8>(vllm::RankData*)", True),
        ("void tensorrt_llm::kernels::oneShotAllReduceKernel<half>(Params)", True),
        ("void scale<float>(ncclDataType_t, float*)", False),
        ("void lib::deep_ep::internode_ll::combine<true, 7168>(void*)", True),
        ("_ZN12primus_turbo7deep_ep9intranode8dispatchILi8ELi1024EEEvPf", True),
        ("void hybrid_ep::dispatch_kernel<1>(Params)", True),
        ("_Z23ncclDevKernel_Generic_424ncclDevKernelArgsStorageILm4096EE", True),
        ("_Z5scale14ncclDataType_tPf", False),
        ("void deep_ep::layout::get_dispatch_layout<256, 4, 8>(long const*)", False),
        ("void scale<deep_ep::Config>(float*)", False),
        ("small_reduce", False),
        ("block_all_reduce_sum(float*)", False),
        ("triton_poi_fused_all_reduce_add_3", False),
        ("void at::native::vectorized_gather_kernel<16, long>(char*)", False),
    ],
)
def test_communication(name, communicates):
    assert is_communication(name) == communicates


@given(
    st.lists(st.sampled_from([*"<>(), :a3", "::", "_Z", "Kernel", "elementwise_kernel"]), min_size=1).map(
        "".join
    )
)
def test_any_name_gets_a_label(name):
    assert short_name(name)
    assert not is_communication(name)
