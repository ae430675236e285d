"""Rules about what runs on the GPU."""

import re
from functools import partial

import numpy as np

from ....model.events import UNKNOWN, Events, Indices
from ....model.intervals import Times, union
from ....model.kernel_names import is_communication, short_name
from ....model.provenance import Gpu
from ....model.units import counted, format_duration, format_share
from ...replay.plan import Plan
from ...tables.groups import covered, durations, named, shared_ns, sum_by
from .. import remedies, speeds
from ..evidence import COSTLY_KERNEL_NS, NOTICEABLE, SUBSTANTIAL, Evidence
from ..finding import Fault

# A block runs on one multiprocessor. Libraries choose grids of half the GPU on purpose, but not of a quarter.
_FEW_MULTIPROCESSORS = 0.25

# cuBLAS, CUTLASS, MAGMA and cuDNN name their kernels after the arithmetic that they use.
_PLAIN_FLOAT32 = re.compile(r"sgemm|scudnn|f32f32_f32f32_f32.*ffma|(dgrad\w*|wgrad\w*)_engine<float")
_TENSOR_CORES = re.compile(
    r"tf32|tensorop|tensor\d|[hs]884|[hs]1688|[hs]16816|[wg]mma|fp16|bf16|__half|bfloat"
)
_CONVOLUTION = re.compile(r"cudnn|fprop|dgrad|wgrad|convolve")
# Without tensor cores, cuDNN turns to FFTs and Winograd's method. With them it does not need these.
_TRANSFORMS = re.compile(r"fft[12]d_\w+<float|cf32cf32_f32f32_cf32|winograd\w+<float")
_TILE = re.compile(r"(?:xmma_gemm_f32f32\w+tilesize|sgemm_)(\d+)x(\d+)")
_ARCHITECTURES = {"volta": 7, "turing": 7, "ampere": 8}
# torch's kernels have their element type as the first argument of a template, or of their lambda.
_TORCH_FLOAT64 = re.compile(r"at::native::(.*<|(?!.*direct_copy).*lambda\()double\b")
_PRODUCT = re.compile(r"gemm|nvjet|fprop|scudnn")
_FLOAT64_PRODUCT = re.compile(r"[dz]gemm|d884|f64|double")
# These go at the pace of their atomics and indices, whatever the type.
_INDEXING = re.compile(r"index|scatter|gather", re.I)
# In float32, these are one kernel.
_LAYER_NORM = re.compile(r"RowwiseMoments|LayerNormForward")
_CAST = re.compile(r"direct_copy_kernel.*WithCast")
_WIDE_CAST = re.compile(r"direct_copy_kernel.*lambda\((float|double)\).*WithCast")
_LAYOUT_CHANGE = re.compile(r"nchwToNhwc|nhwcToNchw")
# With the channels first, torch falls back on these in 16 bits.
_HINDERED = re.compile(r"(conv_depthwise2d_\w+|batch_norm_(?!\w*channels_last)\w+)<[^>]*(Half|BFloat16)")
# This conversion also rounds to TF32, which cuDNN goes on doing.
_ROUNDING = re.compile(r"nchwToNhwcKernel<float, float.*\)2>")
# This one also pads groups of channels that are too narrow for the tensor cores, which goes on too.
_REGROUPING = re.compile(r"(nchwToNhwc|nhwcToNchw)Kernel<[^>]*, true, true, ")


def small_grid(evidence: Evidence) -> Fault | None:
    return _worst([_small_grid(evidence, gpu, kernels) for gpu, kernels in evidence.devices()])


def no_tensor_cores(evidence: Evidence) -> Fault | None:
    return _worst([_no_tensor_cores(evidence, gpu, kernels) for gpu, kernels in evidence.devices()])


def exposed_communication(evidence: Evidence) -> Fault | None:
    return _worst([_exposed_communication(evidence, kernels) for _, kernels in evidence.devices()])


def stray_float64(evidence: Evidence) -> Fault | None:
    """Code that wants float64 has it in its products too. Elsewhere it has usually come in from numpy."""
    events = evidence.events
    costly = evidence.kernels[durations(events, evidence.kernels) >= COSTLY_KERNEL_NS]
    wide = costly[named(events, costly, _TORCH_FLOAT64.search)]
    time = covered(events, wide).total
    cost = time // 2  # these kernels are bound by memory, and float32 is half the bytes
    if not evidence.matters(cost, SUBSTANTIAL):
        return None
    products = evidence.kernels[named(events, evidence.kernels, _PRODUCT.search)]
    if not len(products) or named(events, products, _FLOAT64_PRODUCT.search).any():
        return None
    return evidence.fault(
        "stray-float64",
        f"{counted(len(wide), 'kernel')} worked in float64 for {evidence.of_the_trace(time)}, though no "
        "matrix product did.",
        "One float64 operand, as from numpy, widens all that is computed from it. Unless you need the "
        "precision, convert it once with .float().",
        cost_ns=cost,
        change=partial(_narrow, evidence),
        assuming=f"they run {speeds.FLOAT32:g} times as fast in float32, and that the casts go",
        culprits=wide,
        weights=durations(events, wide),
        mirrored=True,
    )


def layout_conversion(evidence: Evidence) -> Fault | None:
    events = evidence.events
    conversions = evidence.kernels[named(events, evidence.kernels, _LAYOUT_CHANGE.search)]
    cost = covered(events, conversions).total
    # Other kernels can gain more than the conversions take, so the replay decides.
    hindered = covered(events, evidence.kernels[named(events, evidence.kernels, _HINDERED.search)]).total
    if not len(conversions) or not evidence.matters(cost + hindered):
        return None
    return evidence.fault(
        "layout-conversion",
        f"cuDNN converted tensors between NCHW and NHWC around its convolutions in "
        f"{counted(len(conversions), 'kernel')}, for {evidence.of_the_trace(cost)}."
        + (
            f" Kernels that are slow with the channels first took {evidence.of_the_trace(hindered)}."
            if hindered > cost
            else ""
        ),
        evidence.say(remedies.CHANNELS_LAST),
        cost_ns=cost,
        change=partial(_channels_last, evidence, conversions),
        assuming="the conversions go"
        + (
            f", but that those for grouped convolutions take {1 / speeds.REGROUPING:.1f} times as long"
            if named(events, conversions, _REGROUPING.search).any()
            else ""
        )
        + "".join(
            f", and that {what} runs {factor:g} times as fast"
            for what, pattern, factor in speeds.CHANNELS_LAST
            if named(events, evidence.kernels, pattern.search).any()
        ),
        culprits=conversions,
        weights=durations(events, conversions),
        least_gain=NOTICEABLE if evidence.matters(cost, SUBSTANTIAL) else SUBSTANTIAL,
        mirrored=True,
    )


def _narrow(evidence: Evidence, plan: Plan) -> None:
    events, kernels = evidence.events, evidence.kernels
    wide = named(events, kernels, _TORCH_FLOAT64.search)
    casts = named(events, kernels, _WIDE_CAST.search) & (np.roll(wide, 1) | np.roll(wide, -1))
    faster = kernels[wide | (named(events, kernels, _CAST.search) & np.roll(wide, 1))]
    kinds = [named(events, faster, kind.search) for kind in (_INDEXING, _LAYER_NORM)]
    factors = np.select(kinds, [speeds.FLOAT32_INDEXING, speeds.FLOAT32_LAYER_NORM], speeds.FLOAT32)
    plan.speed_up(faster, factors, speeds.RAMP_NS)
    plan.remove(kernels[casts])


def _channels_last(evidence: Evidence, conversions: Indices, plan: Plan) -> None:
    events, kernels = evidence.events, evidence.kernels
    rounding, regrouping = (named(events, conversions, each.search) for each in (_ROUNDING, _REGROUPING))
    plan.speed_up(conversions[rounding], speeds.ROUNDING_ALONE)
    plan.speed_up(conversions[regrouping], speeds.REGROUPING)
    plan.remove(conversions[~rounding & ~regrouping])
    for _, pattern, factor in speeds.CHANNELS_LAST:
        plan.speed_up(kernels[named(events, kernels, pattern.search)], factor, speeds.RAMP_NS)


def _small_grid(evidence: Evidence, gpu: Gpu, kernels: Indices) -> Fault | None:
    events = evidence.events
    if not gpu.multiprocessors:
        return None
    costly = kernels[durations(events, kernels) >= COSTLY_KERNEL_NS]
    grids = events.detail_of("grid", costly)
    blocks = np.where((grids > 0).all(axis=1), grids.prod(axis=1, dtype=float), np.inf)
    # Collectives use few blocks by design, to leave room for compute.
    small = (blocks <= _FEW_MULTIPROCESSORS * gpu.multiprocessors) & ~named(events, costly, is_communication)
    if not small.any():
        return None
    culprits, blocks = costly[small], blocks[small]
    unused = (_alone_ns(events, culprits, kernels) * (1 - blocks / gpu.multiprocessors)).astype(np.int64)
    if not evidence.matters(int(unused.sum()), SUBSTANTIAL):
        return None
    name, its = costliest(events, culprits, unused)
    times = durations(events, culprits)
    return evidence.fault(
        "small-grid",
        f"{counted(len(culprits), 'kernel')} ran for {format_duration(times.sum())} "
        f"on a small part of the GPU. The costliest, {name}, has "
        f"{counted(int(np.median(blocks[its])), 'block')} for {gpu.multiprocessors} multiprocessors.",
        "Give each launch more independent work: a larger batch, many inputs in one call, or a grid of at "
        f"least {gpu.multiprocessors} blocks.",
        cost_ns=int(unused.sum()),
        change=lambda plan: plan.speed_up(culprits, times / (times - unused)),
        assuming="their work spreads over all multiprocessors",
        culprits=culprits[its],
        weights=unused[its],
    )


def _no_tensor_cores(evidence: Evidence, gpu: Gpu, kernels: Indices) -> Fault | None:
    events = evidence.events
    costly = kernels[durations(events, kernels) >= COSTLY_KERNEL_NS]
    plain = costly[named(events, costly, is_plain_float32)]
    cost, times = covered(events, plain).total, durations(events, plain)
    if not evidence.matters(cost, SUBSTANTIAL) or (generation := _generation(events, gpu, plain)) < 7:
        return None
    in_attention = np.isin(plain, evidence.sequence.work[evidence.sequence.attention != UNKNOWN])
    if in_attention.all():
        return None  # the math back end widens its operands, and that is `unfused-attention`
    convolving = 2 * times[named(events, plain, _CONVOLUTION.search)].sum() > times.sum()
    tf32 = remedies.TF32_CONVOLUTIONS if convolving else remedies.TF32
    transforms = convolving & named(events, kernels, _TRANSFORMS.search)
    faster = named(events, kernels, is_plain_float32) | transforms
    direct = named(events, kernels, _CONVOLUTION.search) & ~transforms
    kinds = [direct, transforms | (np.roll(transforms, 1) & np.roll(transforms, -1)), faster]
    factors = np.select(kinds, speeds.tensor_cores(gpu.compute_capability or (generation, 0)))[faster]
    fixed = speeds.RAMP_NS + _writing_ns(events, gpu, kernels[faster])
    factor = round(1 / np.average(1 / factors, weights=durations(events, kernels[faster])), 1)

    def change(plan: Plan) -> None:
        # A convolution that went tile by tile, in several streams, becomes one launch.
        plan.fuse(kernels[transforms], np.cumsum(~transforms)[transforms])
        plan.speed_up(kernels[faster], factors, fixed)

    return evidence.fault(
        "no-tensor-cores",
        f"{len(plain):,} float32 products and convolutions, above all {costliest(events, plain, times)[0]}, "
        f"ran without tensor cores for {evidence.of_the_trace(cost)}.",
        evidence.say(tf32 if generation >= 8 else remedies.FLOAT16),
        cost_ns=cost,
        change=change,
        assuming=f"{'TF32' if generation >= 8 else 'float16'} runs them {factor:g} times as fast",
        culprits=plain,
        weights=times,
        mirrored=True,
    )


def _writing_ns(events: Events, gpu: Gpu, kernels: Indices) -> Times:
    """The time to store each product's result, a tile for each block. It limits those of narrow operands."""
    names, which = np.unique(events.name[kernels], return_inverse=True)
    tiles = (_TILE.search(events.names[name]) for name in names)
    sizes = np.array([4 * int(tile[1]) * int(tile[2]) if tile else 0 for tile in tiles])
    blocks = events.detail_of("grid", kernels).clip(0).prod(axis=1, dtype=float)
    return np.asarray(1e9 * sizes[which] * blocks / (gpu.memory_bandwidth or np.inf), np.int64)


def _exposed_communication(evidence: Evidence, kernels: Indices) -> Fault | None:
    events = evidence.events
    communicates = named(events, kernels, is_communication)
    if not communicates.any():
        return None
    collectives = kernels[communicates]
    communication, compute = covered(events, collectives), covered(events, kernels[~communicates])
    cost = communication.total - shared_ns(compute, communication)
    if not evidence.matters(cost, SUBSTANTIAL):
        return None
    exposed = durations(events, collectives) - compute.within(
        events.start[collectives], events.end[collectives]
    )
    name, its = costliest(events, collectives, exposed)
    # Only compute that hides no collective yet can hide one.
    hidden = min((compute.total - shared_ns(compute, communication)) / cost, 1)
    return evidence.fault(
        "exposed-communication",
        f"{counted(len(collectives), 'collective')} took {format_duration(communication.total)}, "
        f"{format_share(cost, communication.total)} of it with no compute beside them, above all "
        f"{name}. That includes any wait for a slower rank.",
        f"Look for a straggler with `gpuprof ranks`. If there is none, {evidence.say(remedies.OVERLAP)}",
        cost_ns=cost,
        change=lambda plan: plan.hide(collectives, (exposed * (1 - hidden)).astype(np.int64)),
        assuming="they run beside the compute as far as there is any, and do not slow it",
        always=True,  # a straggler may be the cause, which one process cannot show
        culprits=collectives[its],
        weights=exposed[its],
    )


def _worst(faults: list[Fault | None]) -> Fault | None:
    """Of a process's GPUs. The remedy is applied on all of them."""
    found = [fault for fault in faults if fault]

    def change(plan: Plan) -> None:
        for each in filter(None, (fault.change for fault in found)):
            each(plan)

    return max(found, key=lambda fault: fault.finding.cost_ns)._replace(change=change) if found else None


def is_plain_float32(name: str) -> bool:
    return bool(_PLAIN_FLOAT32.search(name) and not _TENSOR_CORES.search(name))


def _alone_ns(events: Events, chosen: Indices, kernels: Indices) -> Times:
    """How long each chosen kernel ran with no other beside it. Small grids side by side do fill a GPU."""
    start, end = np.sort(events.start[kernels])[1:], np.sort(events.end[kernels])[:-1]
    crowded = union(start[start < end], end[start < end])
    return durations(events, chosen) - crowded.within(events.start[chosen], events.end[chosen])


def costliest(events: Events, kernels: Indices, weights: Times) -> tuple[str, Indices]:
    """The short name that has the most weight, and its positions among the kernels."""
    name = np.argmax(sum_by(events.name[kernels], weights))
    return short_name(events.names[name]), np.flatnonzero(events.name[kernels] == name)


def _generation(events: Events, gpu: Gpu, kernels: Indices) -> int:
    """The major compute capability; 0 for a GPU without tensor cores. Old traces tell it in names alone."""
    if re.search(r"GTX|T\d{3,4}\b|MX\d", gpu.name):  # these Turing cards have none
        return 0
    if gpu.compute_capability:
        return gpu.compute_capability[0]
    prefixes = {events.names[name].partition("_")[0] for name in np.unique(events.name[kernels])}
    return max(_ARCHITECTURES.get(prefix, 0) for prefix in prefixes)
