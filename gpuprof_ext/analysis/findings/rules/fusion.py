"""Rules about kernels that carry the same data through memory again and again, where one kernel would do."""

import re
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....model.events import UNKNOWN, Indices
from ....model.units import counted, format_duration, listing
from ...replay.plan import Plan
from ...tables.groups import named, sum_by
from .. import remedies, speeds
from ..chains import chains_of
from ..evidence import SUBSTANTIAL, Evidence
from ..finding import Fault
from ..places import module_types
from .operands import BATCH_NORM, FALLBACK_NORM
from .precision import is_plain_float32

_EAGER = re.compile(r"\bat::native::|^_ZN2at6native|softmax_warp_|cudnn::\w*(bn_|batchnorm)|^Memcpy")
# These already go at the pace of the memory.
_STREAMING = re.compile(r"vectorized_elementwise|dropout|^Memcpy")
# These need more than one pass, or more than their own element, however they are compiled.
_STAYS = re.compile(rf"{BATCH_NORM.pattern}|pool|GroupNorm|RowwiseMoments")
_WHOLE_NORM = re.compile(rf"{BATCH_NORM.pattern}|layer_norm")
# Only torch's math back end guards its softmax against rows that are all masked.
_MATH_BACKEND = re.compile(r"isneginf")
# Adam's last operation, which reads three tensors and writes one.
_ADAM_UPDATE = re.compile(r"addcdiv|PointwiseOp\w*Functor.*divides")
_ADAM_AVERAGE = re.compile(r"lerp", re.IGNORECASE)
_FUSED_OPTIMIZER = re.compile(r"Fused|^triton_|adam", re.IGNORECASE)


def unfused_attention(evidence: Evidence) -> Fault | None:
    sequence = evidence.sequence
    chosen = sequence.attention != UNKNOWN
    work, times = sequence.work[chosen], sequence.times[chosen]
    if not evidence.matters(cost := int(times.sum()), SUBSTANTIAL):
        return None
    wide = sequence.named(is_plain_float32)[chosen]
    left = (
        times * sequence.products[chosen] * np.where(wide, speeds.FLASH_OF_FLOAT32, speeds.FLASH_OF_PRODUCTS)
    )
    by_backend = sequence.named(_MATH_BACKEND.search)[chosen].any()
    how = "on the math back end of scaled_dot_product_attention" if by_backend else "as separate operations"
    advice = remedies.LEAVE_MATH_BACKEND if by_backend else evidence.say(remedies.FUSED_ATTENTION)
    if sequence.multiplies_in("float32", "TF32") and not sequence.multiplies_in("16-bit"):
        advice += f" {remedies.NARROW_ATTENTION}"
    return evidence.fault(
        "unfused-attention",
        f"Attention ran {how}, in {counted(len(work), 'kernel')} that carry its scores through memory, for "
        f"{evidence.of_the_trace(cost)}.",
        advice,
        cost_ns=cost,
        change=partial(_fuse, work, left, sequence.attention[chosen]),
        assuming=f"a fused kernel in 16 bits does it {cost / max(left.sum(), 1):.0f} times as fast",
        culprits=work,
        weights=times * sequence.softmax[chosen],
        zoom=evidence.stretch(work[sequence.attention[chosen] == sequence.attention[chosen][0]], len(work)),
        mirrored=True,
    )


def unfused_chain(evidence: Evidence) -> Fault | None:
    sequence, events = evidence.sequence, evidence.events
    eager = sequence.named(_EAGER.search) & sequence.of_kind("elementwise", "reduction", "copy")
    eager &= sequence.attention == UNKNOWN
    if not evidence.matters(int(sequence.times[eager].sum()), SUBSTANTIAL):
        return None
    at, chain, in_module = chains_of(sequence, eager)
    work, times = sequence.work[at], sequence.times[at]
    stays = named(events, work, _STAYS.search)
    whole = sum_by(chain, times)
    moving = times * np.where(named(events, work, _STREAMING.search), 1, speeds.STRIDED)
    longest = np.zeros(len(whole))
    np.maximum.at(longest, chain, moving)
    fused = speeds.CHAIN_LONGEST * longest + speeds.CHAIN_REST * (sum_by(chain, moving) - longest)
    fused = np.minimum(fused, speeds.CHAIN_AT_MOST * longest)
    # Beside a kernel that stays, the others ride along with it.
    fused = np.where(sum_by(chain, stays), speeds.CHAIN_REST * whole, fused)
    own_pace = np.where(named(events, work, FALLBACK_NORM.search), 1 / speeds.CUDNN_NORM, 1)
    left = times * np.where(stays, own_pace, (fused / np.maximum(whole, 1))[chain])
    if not evidence.matters(cost := int((times - left).sum()), SUBSTANTIAL):
        return None
    saved = (times - left).astype(np.int64)
    types = module_types(events, work, saved)

    def change(plan: Plan) -> None:
        _fuse(work, left, np.where(stays, UNKNOWN, chain), plan)
        first = np.diff(chain, prepend=UNKNOWN) != 0
        has_norm = sum_by(chain, named(events, work, _WHOLE_NORM.search))[chain[first]] > 0
        share = np.select([~in_module[first], has_norm], [1, speeds.SPLIT_NORM], 1 / speeds.CHAINS_IN_A_BLOCK)
        plan.delay(work[first], (share * speeds.COMPILED_CALL * plan.pace_ns).astype(np.int64))

    return evidence.fault(
        "unfused-chain",
        f"{len(work):,} elementwise and norm kernels ran in {counted(int((whole > 0).sum()), 'chain')}, "
        f"each reading what the one before wrote, for {evidence.of_the_trace(int(times.sum()))}."
        + (f" Much of that is in {listing(types)}." if types else ""),
        remedies.COMPILE if 2 * saved[in_module].sum() > cost else remedies.COMPILE_FORMULA,
        cost_ns=cost,
        change=change,
        assuming="each chain then takes about as long as one of its kernels",
        least_gain=SUBSTANTIAL,
        culprits=work,
        weights=saved,
        zoom=evidence.stretch(work[chain == np.argmax(whole)], len(work)),
        mirrored=True,
    )


def unfused_optimizer(evidence: Evidence) -> Fault | None:
    sequence = evidence.sequence
    own = sequence.of_kind("optimizer") & ~sequence.named(_FUSED_OPTIMIZER.search)
    work, times = sequence.work[own], sequence.times[own]
    # With many small tensors, the GPU mostly waits for these launches.
    awaited = int(evidence.starved_ns[np.isin(evidence.gaps.next, work, kind="table")].sum())
    if not evidence.matters(cost := int(times.sum()) + awaited):
        return None
    updates = sequence.named(_ADAM_UPDATE.search)[own]
    if not updates.any() or not sequence.named(_ADAM_AVERAGE.search)[own].any():
        return None
    factor = max(times.sum() / max(speeds.FUSED_ADAM * times[updates].sum(), 1), 1)
    return evidence.fault(
        "unfused-optimizer",
        f"The optimizer passed over its parameters once for each operation of Adam's formula, in "
        f"{counted(len(work), 'kernel')}, for {evidence.of_the_trace(int(times.sum()))}."
        + (f" The GPU waited {format_duration(awaited)} for them." if evidence.matters(awaited) else ""),
        remedies.FUSE_OPTIMIZER,
        cost_ns=cost,
        change=partial(_fuse, work, times / factor, sequence.runs(own)),
        assuming=f"one pass is {factor:.1f} times as fast",
        culprits=work,
        weights=times,
        zoom=evidence.stretch(work[sequence.runs(own) == 0], len(work)),
    )


def _fuse(work: Indices, left_ns: NDArray[Any], groups: Indices, plan: Plan) -> None:
    """Each group becomes its longest kernel, with one launch. Those of the group UNKNOWN stay apart."""
    plan.hold_to(work, left_ns)
    at = np.argsort(-left_ns, kind="stable")
    at = at[groups[at] != UNKNOWN]
    plan.fuse(work[at], groups[at])
