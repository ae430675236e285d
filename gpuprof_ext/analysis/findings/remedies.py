"""Each remedy in the terms of each framework."""

from typing import NamedTuple

from .frameworks import Framework


class Remedy(NamedTuple):
    other: str  # in CUDA's own terms, and for each framework that has none of its own
    torch: str = ""
    jax: str = ""
    cupy: str = ""

    def within(self, framework: Framework) -> str:
        return getattr(self, framework) or self.other


FEWER_LAUNCHES = Remedy(
    "Launch fewer, larger kernels: batch the small operations, or capture them in a CUDA graph.",
    torch="Launch fewer, larger kernels: batch the small operations, or capture them in a CUDA graph, as "
    'torch.compile(mode="reduce-overhead") does.',
    jax="Launch fewer, larger kernels: put the whole step under one jax.jit, and its loops in jax.lax.scan "
    "or jax.vmap.",
    cupy="Launch fewer, larger kernels: work on whole arrays, join small operations with cupy.fuse, or "
    "capture them in a CUDA graph with Stream.begin_capture().",
)
LOAD_AHEAD = Remedy(
    "Prepare batches ahead of time, in a thread or in worker processes, as a loader's num_workers does.",
    torch="Let the loader work ahead: DataLoader(..., num_workers=4), or more workers if it has some.",
    jax="Prepare batches ahead of time in a thread or in worker processes, and jax.device_put the next one "
    "while the step runs.",
)
READ_LATER = Remedy(
    "Keep values on the GPU inside the loop and read them once after it: each copy to the host waits.",
    torch="Keep values on the GPU inside the loop and read them once after it: .item(), .cpu(), print(), "
    "`if tensor` and a tensor as a slice's bound all wait.",
    jax="Keep values on the GPU inside the loop and read them once after it, with jax.device_get: float(), "
    "np.asarray(), print() and `if array` all wait.",
    cupy="Keep values on the GPU inside the loop and read them once after it: .get(), .item(), float(), "
    "print() and `if array` all wait.",
)
UPLOAD_WITHOUT_WAITING = Remedy(
    "Each of these uploads waits for the kernels before it. Upload once before the loop, or use "
    "cudaMemcpyAsync from pinned memory.",
    torch="Each of these uploads waits for the kernels before it. Make constants once before the loop, and "
    "copy the rest from pinned memory with non_blocking=True.",
    jax="Each of these uploads waits for the kernels before it. Call jax.device_put once before the loop.",
    cupy="Each of these uploads waits for the kernels before it. Call cupy.asarray once before the loop, or "
    "use array.set(pinned, stream).",
)
DO_NOT_SYNCHRONIZE = Remedy(
    "Synchronise once, after the loop. A stream keeps its work in order by itself, and events can time it.",
    torch="Take synchronize() out of the loop. A stream keeps its work in order by itself, and "
    "torch.cuda.Event can time it.",
    jax="Call block_until_ready() once, after the loop.",
)
FIXED_SIZES = Remedy(
    "x[mask] and nonzero() wait to learn the size of their result. Keep shapes fixed, with where() or a "
    "product with the mask, or find the indices once and reuse them.",
    torch="x[mask], nonzero() and masked_select() wait to learn the size of their result. Keep shapes fixed, "
    "with torch.where or a product with the mask, or find the indices once and reuse them.",
)
KEEP_MEMORY = Remedy(
    "Keep the memory: allocate buffers once, or take them from a pool, as cudaMallocAsync does.",
    torch="Keep the memory: take torch.cuda.empty_cache() out of the loop, or allocate buffers once. If "
    "memory is nearly full, torch frees its cache by itself: use a smaller batch.",
    jax="Keep the memory: leave XLA_PYTHON_CLIENT_ALLOCATOR unset, so that JAX uses its pool.",
    cupy="Keep the memory: leave CuPy's memory pool on and take free_all_blocks() out of the loop, or "
    "allocate buffers once and fill them with out=.",
)
PIN_UPLOADS = Remedy(
    "Keep what you upload in pinned memory, from cudaHostAlloc or cudaHostRegister, and copy it with "
    "cudaMemcpyAsync.",
    torch="Pin what you upload once, with tensor.pin_memory(), and copy it with non_blocking=True.",
    jax="Call jax.device_put once on what you upload, and pass its result in place of the numpy array.",
    cupy="Keep what you upload in an array from cupyx.empty_pinned, and copy it with array.set().",
)
PIN_DOWNLOADS = Remedy(
    "Download into one reused buffer of pinned memory, from cudaHostAlloc.",
    torch="Download into one reused buffer from torch.empty(..., pin_memory=True), with "
    "buffer.copy_(tensor).",
    jax="Download less: reduce results on the GPU, and fetch the rest with one jax.device_get.",
    cupy="Download into one reused buffer from cupyx.empty_pinned, with array.get(out=buffer).",
)
GATHER = Remedy(
    "Gather them in one buffer and copy once. Keep constants on the GPU.",
    torch="Gather them on one side, with torch.stack or torch.cat, and copy once. Keep constants on the GPU.",
    jax="Gather them on one side, with np.stack or jnp.stack, and copy once. Keep constants on the GPU, "
    "with jax.device_put.",
    cupy="Gather them on one side, with numpy.stack or cupy.stack, and copy once. Keep constants on the GPU.",
)
WAIT_FOR_COPY = Remedy(
    "Synchronise the copy's stream before reading the result.",
    torch="Call synchronize() on the copy's stream, such as torch.cuda.current_stream(), before reading the "
    "result.",
    cupy="Call synchronize() on the copy's stream, such as cupy.cuda.get_current_stream(), before reading "
    "the result.",
)
TF32 = Remedy(
    "Allow TF32 in the library that runs them, as cuBLAS's CUBLAS_TF32_TENSOR_OP_MATH does, or use bfloat16.",
    torch='Allow TF32 with torch.set_float32_matmul_precision("high"), or run them under '
    'torch.autocast("cuda", torch.bfloat16).',
    jax='Allow TF32 with jax.default_matmul_precision("tensorfloat32") and no precision="highest", or use '
    "jnp.bfloat16.",
    cupy="Allow TF32 by setting CUPY_TF32=1 before CuPy is imported, or use float16.",
)
TF32_CONVOLUTIONS = TF32._replace(
    other="Allow TF32 in cuDNN, with CUDNN_TENSOR_OP_MATH, or use bfloat16.",
    torch="Allow TF32 with torch.backends.cudnn.allow_tf32 = True, or run them under "
    'torch.autocast("cuda", torch.bfloat16).',
)
FLOAT16 = Remedy("Give them float16 operands.", torch='Run them under torch.autocast("cuda", torch.float16).')
CHANNELS_LAST = Remedy(
    "Keep images and filters in NHWC, with the channels last.",
    torch="Keep the model and its input in NHWC: .to(memory_format=torch.channels_last), or channels_last_3d "
    "for volumes.",
)
OVERLAP = Remedy(
    "run collectives on a stream of their own, and compute before waiting for them.",
    torch="start collectives with async_op=True and compute before waiting for them.",
    jax="let XLA overlap them with XLA_FLAGS=--xla_gpu_enable_latency_hiding_scheduler=true, or shard so "
    "that less is exchanged.",
)
COMPILE_ONCE = Remedy(
    "Build each kernel, plan or graph once and reuse it: keep shapes fixed, and pass changing values as "
    "arguments.",
    torch="Keep shapes fixed or pad them to a few sizes, and pass changing numbers as tensors. With "
    'torch.compile, TORCH_LOGS="recompiles" tells what changed, and dynamic=True allows any size.',
    jax="Apply jax.jit once, outside the loop, and keep shapes and static arguments fixed or pad them to a "
    'few sizes. jax.config.update("jax_explain_cache_misses", True) tells what changed.',
    cupy="Build each kernel or plan once, outside the loop: keep shapes fixed, and pass changing values as "
    "arguments, not in a kernel's source.",
)
PLAN_ATTENTION_ONCE = Remedy(
    "cuDNN plans attention anew for each length. Pad sequences and the cache to a few fixed lengths.",
    torch="cuDNN plans attention anew for each length. Pad sequences and the cache to a few fixed lengths, "
    "or choose another backend with torch.backends.cuda.enable_cudnn_sdp(False).",
)
FUSED_ATTENTION = Remedy(
    "Call a fused attention kernel, such as cuDNN's or FlashAttention, in 16 bits.",
    torch="Call torch.nn.functional.scaled_dot_product_attention(q, k, v), with is_causal=True in place of a "
    'causal mask, in 16 bits. In transformers, that is attn_implementation="sdpa".',
    jax='Call jax.nn.dot_product_attention(q, k, v, implementation="cudnn") in 16 bits.',
)
NARROW_ATTENTION = (
    "This code runs in float32, in which a fused kernel gains little or even loses: cast q, k and v to "
    "bfloat16 or float16 first."
)

# These faults are told from torch's or cuBLAS's kernels.
LEAVE_MATH_BACKEND = (
    "Allow a fused back end: leave out sdpa_kernel(SDPBackend.MATH), and give it four-dimensional inputs in "
    "16 bits, with a head size that is a multiple of 8. Under sdpa_kernel(SDPBackend.FLASH_ATTENTION), torch "
    "says what is in the way."
)
COMPILE = "Let torch.compile fuse them: call .compile() on the model, or on each of its repeated blocks."
COMPILE_FORMULA = "Let torch.compile fuse them: put @torch.compile above the function that has these lines."
FUSE_OPTIMIZER = "Give Adam or AdamW fused=True. For a variant that lacks it, torch.compile its step."
FLOAT16_NORM = (
    'Use torch.autocast("cuda", torch.float16), with a torch.amp.GradScaler when training. Or stay in '
    "bfloat16, and let torch.compile replace these kernels."
)
PAD = "Pad the sizes of both matrices to multiples of 8, or better of 64: a vocabulary of 50,257 to 50,304."
AUTOCAST = 'If the model can bear it, run the forward pass under torch.autocast("cuda", torch.bfloat16).'
AUTOCAST_FLOAT16 = (
    'If the model can bear it, run the forward pass under torch.autocast("cuda", torch.float16), with a '
    "torch.amp.GradScaler when training. In bfloat16, its batch norm would not get faster."
)
SPILL_LESS = (
    "Give each thread less to hold: in Triton smaller tiles or more num_warps, and in CUDA fewer live "
    "values, and no array that is indexed by a variable."
)
# By what limits the occupancy.
MORE_WARPS = {
    "block size": "Launch blocks of 128 to 256 threads: in Triton, num_warps=4 or 8, with tiles to match.",
    "registers": "Use fewer registers: in Triton smaller tiles or more num_warps, in CUDA __launch_bounds__.",
    "shared memory": "Use less shared memory for each thread: in Triton, smaller tiles or fewer num_stages.",
}
