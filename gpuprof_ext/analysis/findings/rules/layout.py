"""The rule about tensors whose channels come first, where cuDNN wants them last."""

import re
from functools import partial

from ....model.events import Indices
from ....model.units import counted, listing
from ...replay.plan import Plan
from ...tables.groups import covered, durations, named
from .. import remedies, speeds
from ..evidence import NOTICEABLE, SUBSTANTIAL, Evidence
from ..finding import Fault

_LAYOUT_CHANGE = re.compile(r"nchwToNhwc|nhwcToNchw")
# With the channels first, torch falls back on these in 16 bits.
_HINDERED = re.compile(r"(conv_depthwise2d_\w+|batch_norm_(?!\w*channels_last)\w+)<[^>]*(Half|BFloat16)")
# This conversion also rounds to TF32, which cuDNN goes on doing.
_ROUNDING = re.compile(r"nchwToNhwcKernel<float, float.*\)2>")
# This one also pads groups of channels that are too narrow for the tensor cores, which goes on too.
_REGROUPING = re.compile(r"(nchwToNhwc|nhwcToNchw)Kernel<[^>]*, true, true, ")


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
        assuming=_assumptions(evidence, conversions),
        culprits=conversions,
        weights=durations(events, conversions),
        least_gain=NOTICEABLE if evidence.matters(cost, SUBSTANTIAL) else SUBSTANTIAL,
        mirrored=True,
    )


def _assumptions(evidence: Evidence, conversions: Indices) -> str:
    events, text = evidence.events, "the conversions go"
    if named(events, conversions, _REGROUPING.search).any():
        text += (
            f", but for those of grouped convolutions, which take {1 / speeds.REGROUPING:.1f} times as long"
        )
    changes = [
        f"{what} {factor:g} times"
        for what, pattern, factor in speeds.CHANNELS_LAST
        if named(events, evidence.kernels, pattern.search).any()
    ]
    return f"{text}, and these speeds: {listing(changes)}" if changes else text


def _channels_last(evidence: Evidence, conversions: Indices, plan: Plan) -> None:
    events, kernels = evidence.events, evidence.kernels
    rounding, regrouping = (named(events, conversions, each.search) for each in (_ROUNDING, _REGROUPING))
    plan.speed_up(conversions[rounding], speeds.ROUNDING_ALONE)
    plan.speed_up(conversions[regrouping], speeds.REGROUPING)
    plan.remove(conversions[~rounding & ~regrouping])
    for _, pattern, factor in speeds.CHANNELS_LAST:
        plan.speed_up(kernels[named(events, kernels, pattern.search)], factor, speeds.RAMP_NS)
