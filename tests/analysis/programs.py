"""Invented programs, each with one fault or without it, played against a simple GPU."""

from gpuprof_ext.analysis.findings import find
from gpuprof_ext.model.source.stacks import OPTIMIZER
from tests.support.synthetic import H100, MS, US, Builder, line

GEMM = "nvjet_tst_256x128_64x4_1x2_h_bz_coopA_NNT"
SGEMM = "sm80_xmma_gemm_f32f32_f32f32_f32_nn_n_tilesize128x128x8_stage3_warpsize2x2x1_ffma_aligna4"
NCCL = "ncclDevKernel_AllReduce_Sum_f32_RING_LL"
DOUBLE = "void at::native::vectorized_elementwise_kernel<2, at::native::CUDAFunctor_add<double>>(int)"
TO_NHWC = "void cudnn::engines_precompiled::nchwToNhwcKernel<float, float, float>(float const*, float*)"
HERE = line(4, "the_fault()")
IN_ADAM = (*HERE, OPTIMIZER)


class Program:
    """Plays host calls against a GPU that runs each stream's queue in order."""

    def __init__(self, gpu=H100, **process):
        self.trace, self.now, self.free_at = Builder(gpus=[gpu], **process), 0, {}

    def host(self, duration):
        self.now += duration
        return self

    def call(self, name, duration=3 * US, until=0, stack=HERE, **details):
        duration = max(duration, until - self.now)
        correlation = self.trace.call(name, self.now, duration, stack=stack, **details)
        self.now += duration + US
        return correlation

    def kernel(self, duration, name=GEMM, stream=7, stack=HERE, call_ns=3 * US, **details):
        correlation = self.call("cudaLaunchKernel", call_ns, stack=stack)
        start = self._enqueue(stream, duration)
        self.trace.kernel(
            name, start, duration, stream=stream, stack=stack, correlation=correlation, **details
        )
        return self

    def copy(self, direction, size, host="Pinned", stream=7):
        duration = 2 * US + size // (50 if host == "Pinned" else 10)
        start = self._enqueue(stream, duration)
        correlation = self.call("cudaMemcpyAsync", until=start + duration if host == "Pageable" else 0)
        self.trace.copy(
            direction, start, duration, host, bytes=size, stream=stream, stack=HERE, correlation=correlation
        )
        return self

    def sync(self, stream=7, name="cudaStreamSynchronize"):
        self.call(name, until=self.free_at.get(stream, 0) + 2 * US, stream=stream)
        return self

    def findings(self, **fields):
        return {finding.rule: finding for finding in find(self.trace.events(**fields))}

    def _enqueue(self, stream, duration):
        start = max(self.now + 4 * US, self.free_at.get(stream, 0) + US)
        self.free_at[stream] = start + duration
        return start


def launch_bound(program, faulty):
    for _ in range(300):
        program.host(8 * US).kernel(2 * US if faulty else 40 * US)


def idle_gap(program, faulty):
    for _ in range(3):
        program.kernel(2 * MS if faulty else 30 * MS).host(20 * MS)


def frequent_sync(program, faulty):
    for _ in range(20):
        program.host(300 * US).kernel(400 * US if faulty else 20 * MS).copy("DtoH", 4).sync()


def pageable_copy(program, faulty):
    for _ in range(3):
        program.copy("HtoD", 10**8, "Pageable" if faulty else "Pinned").kernel(5 * MS)


def small_copies(program, faulty):
    for _ in range(400 if faulty else 1):
        program.host(5 * US).copy("HtoD", 64, "Pageable").sync()
    program.kernel(5 * MS)


def allocator_churn(program, faulty):
    for _ in range(10):
        if faulty:
            program.call("cudaFree", until=program.free_at.get(7, 0) + 900 * US)
            program.call("cudaMalloc", 600 * US)
        program.kernel(3 * MS)


def small_grid(program, faulty):
    for stream in range(8):
        program.kernel(5 * MS, grid=(4, 2, 1), stream=7 if faulty else stream)


def no_tensor_cores(program, faulty):
    for _ in range(5):
        program.kernel(
            3 * MS, SGEMM if faulty else "sm90_xmma_gemm_f32f32_tf32f32_f32_nn_n_tilesize128x128x32"
        )


def stray_float64(program, faulty):
    for _ in range(5):
        program.kernel(MS).kernel(2 * MS, DOUBLE if faulty else DOUBLE.replace("double", "float"))


def layout_conversion(program, faulty):
    for _ in range(5):
        program.kernel(MS if faulty else 50 * US, TO_NHWC).kernel(3 * MS)


def exposed_communication(program, faulty):
    for _ in range(5):
        program.kernel(5 * MS).kernel(4 * MS, NCCL, stream=7 if faulty else 8, grid=(8, 1, 1))


def first_call(program, faulty):
    program.kernel(1 * MS, "fill")
    if faulty:
        program.host(800 * MS).call("cuModuleLoadData", 200 * US)
    for _ in range(5):
        program.kernel(3 * MS, "triton_poi_fused_0")


def recompiling(program, faulty):
    for _ in range(8):
        program.kernel(MS, "scale").kernel(3 * MS)
        if faulty:
            program.host(100 * MS).call("cuModuleLoadData", 200 * US)
    program.kernel(MS, "scale")


def unsynced_copy(program, faulty):
    program.kernel(5 * MS).sync().copy("DtoH", 10**6)
    if not faulty:
        program.sync()


FAULTS = [
    launch_bound,
    idle_gap,
    frequent_sync,
    pageable_copy,
    small_copies,
    allocator_churn,
    small_grid,
    no_tensor_cores,
    stray_float64,
    layout_conversion,
    exposed_communication,
    first_call,
    recompiling,
    unsynced_copy,
]


def played(fault, faulty=True, **how):
    program = Program(**how)
    fault(program, faulty)
    return program
