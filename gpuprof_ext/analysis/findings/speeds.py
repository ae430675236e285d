"""What the replay assumes about a remedy's speed. docs/reference/replay.md says which were measured."""

import re
from collections.abc import Iterable

from ...model.provenance import Gpu

# The part of a kernel that no faster arithmetic shortens.
RAMP_NS = 4_000
# In a CUDA graph: the host's time for a node, and the pause between two kernels.
GRAPH_NODE_NS, GRAPH_GAP_NS = 100, 450
# Pinned against pageable memory, where a trace gives no sizes.
PINNING = 3.0
# Where the host's memory is slower than the link: pinned copies against its large pageable uploads.
PINNED_OVER_UPLOADS = 9.5
# How fast the system takes back a download's pageable memory.
FREED_BYTES_A_NS = 128
# After a wait, the host takes up to this much longer to its next call, to hand the result to Python.
RETURN_FROM_WAIT_NS = 20_000
# Stacking one more small tensor takes the host this long, and so does freeing it.
TENSOR_NS = 1_000
# float32 against float64.
FLOAT32, FLOAT32_INDEXING, FLOAT32_LAYER_NORM = 1.8, 1.2, 4.0
# What a large float32 product reaches of the chip's arithmetic, and a narrow one of its memory's bandwidth.
FLOAT32_OF_PEAK, STREAMING_OF_PEAK = 0.7, 0.9
# Rounding to TF32 without a change of layout, against both in one kernel.
ROUNDING_ALONE = 1.45
# A conversion that also pads each group of channels, against the one that it becomes with the channels last.
REGROUPING = 0.3
# Kernels whose speed changes with the channels last.
CHANNELS_LAST = (
    ("cuDNN's batch norm", re.compile(r"bn_(fw_tr|bw)_1C11"), 3.0),
    ("torch's batch norm", re.compile(r"batch_norm_(collect_statistics|transform_input)_kernel"), 2.2),
    ("batch norm's backward pass", re.compile(r"batch_norm_backward_kernel"), 4.0),
    ("torch's depthwise convolution", re.compile(r"conv_depthwise2d_\w+<[^>]*(Half|BFloat16)"), 5.0),
    ("max pooling's backward pass", re.compile(r"max_pool_backward_nchw"), 1.4),
    ("upsampling", re.compile(r"upsample_nearest2d(_backward)?_out_frame"), 0.55),
    ("cuDNN's fallback", re.compile(r"implicit_convolve_sgemm<(__nv_bfloat16|__half)"), 1.8),
)
# Fused attention takes this share of the time of the products that it replaces, by their type.
FLASH_OF_PRODUCTS, FLASH_OF_FLOAT32 = 0.35, 0.07
# A fused chain takes so much of its longest kernel's time, and so much of the others', up to a limit.
CHAIN_LONGEST, CHAIN_REST, CHAIN_AT_MOST = 0.8, 0.05, 1.4
# In that, a kernel that reduces, casts or follows strides counts with this share of its time.
STRIDED = 0.6
# Entering and leaving a compiled function takes the host as long as so many of its usual operations.
COMPILED_CALL = 8
# So many of a model's chains share a compiled call. Elsewhere each is a function of its own.
CHAINS_IN_A_BLOCK = 4
# The compiler splits a layer norm or a batch norm into several launches, at this share of a compiled call.
SPLIT_NORM = 0.6
# Fused Adam, against the last operation of the one that is not.
FUSED_ADAM = 2.0
# cuDNN's batch norm against torch's, with the channels last.
CUDNN_NORM = 2.0
# A convolution over an image's three channels in float16, against bfloat16, which pads them to eight.
FIRST_LAYER = 3.0
# Under autocast, against float32: attention; the memory-bound kernels between convolutions; and the other
# memory-bound ones, some of which stay in float32 and need casts.
AUTOCAST_ATTENTION, AUTOCAST_NARROWED, AUTOCAST_MIXED = 5.0, 1.75, 1.15
# The same for a softmax or a group norm and the kernels next to it, which get a cast on either side.
AUTOCAST_CASTING = 0.75
# The same for a depthwise convolution's weight gradient, for which cuDNN has a kernel only in 16 bits.
AUTOCAST_DEPTHWISE = 20.0
# The most that a kernel of the user's gains by a better launch.
MOST_BY_LAUNCH = 10.0

# Bytes per ns between pinned memory and the GPU, from a compute capability on: PCIe 3, 4 and 5.
_PINNED_RATES = {(0, 0): 12.0, (8, 0): 24.0, (9, 0): 52.0}
# Products on tensor cores against float32: float16 before Ampere, then TF32. Smaller cards have far less.
_TENSOR_CORES = {(7, 0): 5.0, (8, 0): 6.0, (8, 6): 1.6, (9, 0): 7.0, (10, 0): 10.0, (12, 0): 1.6}
# Convolutions gain a power of that: they also convert their operands, and transforms had saved them work.
_CONVOLUTIONS, _TRANSFORMED = 0.85, 0.5
# Bytes a second that memory gives each multiprocessor, on the H100 and the H200.
_BANDWIDTHS = 25.4e9, 36.5e9


def pinned_rate(gpus: Iterable[Gpu]) -> float:
    return _for(max((gpu.compute_capability or (0, 0) for gpu in gpus), default=(0, 0)), _PINNED_RATES)


def tensor_cores(capability: tuple[int, int]) -> list[float]:
    """For direct convolutions, for those by FFTs or Winograd's method, and for products."""
    return [_for(capability, _TENSOR_CORES) ** power for power in (_CONVOLUTIONS, _TRANSFORMED, 1)]


def aligning(capability: tuple[int, int], misalignment: int, tf32: bool) -> float:
    """From Hopper on, a product that is not aligned also loses that generation's instructions."""
    if capability >= (9, 0):
        return 2.5 if tf32 else 6.0 if misalignment > 4 else 3.6
    return {2: 1.2, 4: 1.5}.get(misalignment, 2.5)


def autocast(capability: tuple[int, int]) -> float:
    """Products in bfloat16 against TF32."""
    return 2.5 if capability >= (9, 0) else 2.0


def autocast_launches(batch_norm: bool) -> float:
    """The casts for one product take the host as long as so many launch calls.

    Behind batch norm only the weights need one. Elsewhere the input and the bias do too.
    """
    return 2.0 if batch_norm else 4.5


def unspilled(local_bytes: int, gpu: Gpu) -> float:
    """Spills travel through memory, so they cost more where that is slower."""
    return 1 + min(local_bytes / 128, 6.5) / _memory_pace(gpu)


def more_warps(streams: bool, gpu: Gpu) -> float:
    """A kernel that only streams data can gain no more than the memory gives."""
    return 2 * (_memory_pace(gpu) if streams else 1)


def _memory_pace(gpu: Gpu) -> float:
    """Against the H200's, and no further from it than has been measured."""
    slowest, fastest = _BANDWIDTHS
    if not gpu.memory_bandwidth or not gpu.multiprocessors:
        return 1
    return min(max(gpu.memory_bandwidth / gpu.multiprocessors, slowest), fastest) / fastest


def _for(capability: tuple[int, int], table: dict[tuple[int, int], float]) -> float:
    return table[max(key for key in table if key <= capability)]
