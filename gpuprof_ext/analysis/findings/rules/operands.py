"""Rules about operands whose type or size leads a library to a slower kernel."""

import re

import numpy as np

from ....model.events import UNKNOWN, Mask
from ....model.units import counted
from ...chip.peaks import arithmetic_of
from ...replay.plan import Plan
from ...tables.groups import by_name, sum_by
from .. import remedies, speeds
from ..evidence import COSTLY_KERNEL_NS, SUBSTANTIAL, Evidence
from ..finding import Fault
from ..sequence import Sequence
from .kernels import costliest

# cuDNN's batch norm takes float16, and torch falls back on its own for bfloat16.
FALLBACK_NORM = re.compile(r"batch_norm_\w+_channels_last_kernel<.*BFloat16")
_PADDING = re.compile(r"nhwcAddPaddingKernel<__nv_bfloat16")
_PADDED_CONVOLUTION = re.compile(r"cutlass.*(fprop|wgrad|ImplicitGemmConvolution)")
BATCH_NORM = re.compile(r"batch_?norm|bn_[fb]w")
# Autocast keeps these in float32, and with them what they feed.
_STAYS_WIDE = re.compile(r"layer_?norm|group_?norm|GammaBeta|RowwiseMoments|softmax|upsample", re.IGNORECASE)
# These also get their input in 16 bits, and hand their output on in 16 bits.
_CASTS_BOTH_WAYS = re.compile(r"group_?norm|softmax", re.IGNORECASE)
# In float32, cuDNN takes a depthwise convolution's weight gradient for that of any grouped one.
_DEPTHWISE, _GROUPED_GRADIENT = re.compile(r"2d_c1_k1_"), re.compile(r"wgrad2d_grouped_direct|wgrad.*_g\d\d_")
# CUTLASS names a kernel after the number of elements to which its operands are aligned.
_ALIGNMENT = re.compile(r"gemm.*_align(\d+)")
_WHOLE_ALIGNMENT = {"16-bit": 8, "TF32": 4}


def slow_fallback(evidence: Evidence) -> Fault | None:
    sequence = evidence.sequence
    chosen = sequence.named(FALLBACK_NORM.search)
    work, times = sequence.work[chosen], sequence.times[chosen]
    if not evidence.matters(cost := int(times.sum()), SUBSTANTIAL):
        return None
    after_padding = np.append(False, sequence.named(_PADDING.search)[:-1])
    first_layer = after_padding & sequence.named(_PADDED_CONVOLUTION.search)
    faster = chosen | first_layer
    factors = np.where(chosen, speeds.CUDNN_NORM, speeds.FIRST_LAYER)[faster]
    left = speeds.RAMP_NS + sequence.times[faster] / factors
    return evidence.fault(
        "slow-fallback",
        f"Batch norm in bfloat16 ran on torch's own kernels and not on cuDNN's, {len(work):,} of them, for "
        f"{evidence.of_the_trace(cost)}.",
        remedies.FLOAT16_NORM,
        cost_ns=cost,
        change=lambda plan: plan.hold_to(sequence.work[faster], left),
        assuming=f"cuDNN runs it {speeds.CUDNN_NORM:g} times as fast"
        + (f", and the first convolution {speeds.FIRST_LAYER:g} times" if first_layer.any() else ""),
        culprits=work,
        weights=times,
        mirrored=True,
    )


def misaligned_product(evidence: Evidence) -> Fault | None:
    sequence, events = evidence.sequence, evidence.events
    chosen = sequence.named(_misalignment) & (sequence.times >= COSTLY_KERNEL_NS)
    chosen &= sequence.attention == UNKNOWN
    work, times = sequence.work[chosen], sequence.times[chosen]
    if not evidence.matters(cost := int(times.sum()), SUBSTANTIAL):
        return None

    def faster(name: str) -> float:
        return speeds.aligning(evidence.capability, _misalignment(name), arithmetic_of(name) == "TF32")

    left = np.minimum(times, speeds.RAMP_NS + times / by_name(events, work, faster, float))
    return evidence.fault(
        "misaligned-product",
        f"{counted(len(work), 'matrix product')} had a size that misses the tensor cores' alignment, and "
        f"ran on slower kernels, above all {costliest(events, work, times)[0]}, for "
        f"{evidence.of_the_trace(cost)}.",
        remedies.PAD,
        cost_ns=cost,
        change=lambda plan: plan.hold_to(work, left),
        assuming=f"they run {cost / left.sum():.1f} times as fast once aligned",
        culprits=work,
        weights=times,
        mirrored=True,
    )


def no_autocast(evidence: Evidence) -> Fault | None:
    """Only for a model. Other code, and a model that is partly in 16 bits, may want float32."""
    sequence = evidence.sequence
    heavy = sequence.of_kind("matmul", "convolution")
    narrowing = heavy & sequence.named(lambda name: arithmetic_of(name) == "TF32")
    chosen = narrowing & (sequence.times >= COSTLY_KERNEL_NS)
    work, times = sequence.work[chosen], sequence.times[chosen]
    if not evidence.matters(cost := int(times.sum()), SUBSTANTIAL) or evidence.framework != "torch":
        return None
    is_model = sequence.in_module()[chosen].any() or sequence.backward_stacks.any()
    if not is_model or sequence.multiplies_in("16-bit"):
        return None
    factor, normed = speeds.autocast(evidence.capability), sequence.named(BATCH_NORM.search)
    factors = np.select([chosen, sequence.of_kind("attention")], [factor, speeds.AUTOCAST_ATTENTION], 1)
    light = sequence.of_kind("elementwise", "reduction")
    narrowed = _between_convolutions(sequence, light, normed)
    factors[light] = np.where(narrowed, speeds.AUTOCAST_NARROWED, speeds.AUTOCAST_MIXED)
    detours = sequence.named(_GROUPED_GRADIENT.search) & sequence.named(_DEPTHWISE.search).any()
    factors[detours] = speeds.AUTOCAST_DEPTHWISE
    cast = np.zeros(len(light), bool)
    cast[light] = _beside(sequence, light, sequence.named(_CASTS_BOTH_WAYS.search))
    faster = (factors > 1) & ~cast

    def change(plan: Plan) -> None:
        plan.hold_to(sequence.work[faster], (sequence.times / factors)[faster])
        plan.speed_up(sequence.work[cast], speeds.AUTOCAST_CASTING)
        casting_ns = speeds.autocast_launches(bool(normed.any())) * plan.graph.usual_launch
        plan.delay(sequence.work[narrowing], np.full(narrowing.sum(), round(casting_ns)))

    return evidence.fault(
        "no-autocast",
        f"{len(work):,} products and convolutions ran in TF32, for {evidence.of_the_trace(cost)}.",
        remedies.AUTOCAST_FLOAT16 if normed.any() else remedies.AUTOCAST,
        cost_ns=cost,
        change=change,
        assuming=f"they run {factor:g} times as fast in 16 bits, and that the kernels around them gain too"
        + (f", depthwise gradients {speeds.AUTOCAST_DEPTHWISE:g} times" if detours.any() else ""),
        least_gain=SUBSTANTIAL,
        culprits=work,
        weights=times,
        mirrored=True,
    )


def _between_convolutions(sequence: Sequence, light: Mask, normed: Mask) -> Mask:
    """For each of the light kernels, whether it would move half as many bytes."""
    convolves = sequence.of_kind("convolution")
    # A convolution of size 1 runs as a product, so a batch norm is a sign too.
    signs = normed | np.roll(convolves, 1) | np.roll(convolves, -1)
    return _beside(sequence, light, signs) & ~_beside(sequence, light, sequence.named(_STAYS_WIDE.search))


def _beside(sequence: Sequence, light: Mask, chosen: Mask) -> Mask:
    """For each of the light kernels, whether its unbroken run of them has one of the chosen."""
    run = sequence.runs(light)
    return np.asarray(sum_by(run, chosen[light])[run] > 0)


def _misalignment(name: str) -> int:
    """How many times too small the alignment of a kernel on the tensor cores is; 0 if it is not."""
    found, whole = _ALIGNMENT.search(name), _WHOLE_ALIGNMENT.get(arithmetic_of(name) or "", 0)
    return whole // int(found[1]) if found and 0 < int(found[1]) < whole else 0
