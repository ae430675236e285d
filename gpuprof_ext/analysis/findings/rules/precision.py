"""Rules about arithmetic that is wider than it needs to be."""

import re
from functools import partial

import numpy as np

from ....model.events import UNKNOWN, Events, Indices
from ....model.provenance import Gpu
from ....model.units import counted
from ...replay.plan import Plan
from ...tables.groups import covered, durations, named
from .. import remedies, speeds
from ..evidence import COSTLY_KERNEL_NS, SUBSTANTIAL, Evidence
from ..finding import Fault
from ..traffic import moving_ns
from .kernels import costliest, worst

# cuBLAS, CUTLASS, MAGMA and cuDNN name their kernels after the arithmetic that they use.
_PLAIN_FLOAT32 = re.compile(r"sgemm|scudnn|f32f32_f32f32_f32.*ffma|(dgrad\w*|wgrad\w*)_engine<float")
_TENSOR_CORES = re.compile(
    r"tf32|tensorop|tensor\d|[hs]884|[hs]1688|[hs]16816|[wg]mma|fp16|bf16|__half|bfloat"
)
_CONVOLUTION = re.compile(r"cudnn|fprop|dgrad|wgrad|convolve")
# Without tensor cores, cuDNN turns to FFTs and Winograd's method. With them it does not need these.
_TRANSFORMS = re.compile(r"fft[12]d_\w+<float|cf32cf32_f32f32_cf32|winograd\w+<float")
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


def no_tensor_cores(evidence: Evidence) -> Fault | None:
    return worst([_no_tensor_cores(evidence, gpu, kernels) for gpu, kernels in evidence.devices()])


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


def is_plain_float32(name: str) -> bool:
    return bool(_PLAIN_FLOAT32.search(name) and not _TENSOR_CORES.search(name))


def _narrow(evidence: Evidence, plan: Plan) -> None:
    events, kernels = evidence.events, evidence.kernels
    wide = named(events, kernels, _TORCH_FLOAT64.search)
    casts = named(events, kernels, _WIDE_CAST.search) & (np.roll(wide, 1) | np.roll(wide, -1))
    faster = kernels[wide | (named(events, kernels, _CAST.search) & np.roll(wide, 1))]
    kinds = [named(events, faster, kind.search) for kind in (_INDEXING, _LAYER_NORM)]
    factors = np.select(kinds, [speeds.FLOAT32_INDEXING, speeds.FLOAT32_LAYER_NORM], speeds.FLOAT32)
    plan.speed_up(faster, factors, speeds.RAMP_NS)
    plan.remove(kernels[casts])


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
    lengths = durations(events, kernels[faster])
    moving = moving_ns(events, gpu, kernels[faster]) * ~(kinds[0] | kinds[1])[faster]
    # Arithmetic and traffic overlap, but not wholly where they take about as long.
    factors = np.maximum(1 / np.hypot(1 / factors, moving / np.maximum(lengths, 1)), 1)
    factor = round(1 / np.average(1 / factors, weights=lengths), 1)

    def change(plan: Plan) -> None:
        # A convolution that went tile by tile, in several streams, becomes one launch.
        plan.fuse(kernels[transforms], np.cumsum(~transforms)[transforms])
        plan.speed_up(kernels[faster], factors, speeds.RAMP_NS)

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


def _generation(events: Events, gpu: Gpu, kernels: Indices) -> int:
    """The major compute capability; 0 for a GPU without tensor cores. Old traces tell it in names alone."""
    if re.search(r"GTX|T\d{3,4}\b|MX\d", gpu.name):  # these Turing cards have none
        return 0
    if gpu.compute_capability:
        return gpu.compute_capability[0]
    prefixes = {events.names[name].partition("_")[0] for name in np.unique(events.name[kernels])}
    return max(_ARCHITECTURES.get(prefix, 0) for prefix in prefixes)
