"""Telling compilation that goes on from step to step, or from token to token, from a first call's."""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...model.events import Events, Indices, Mask
from ...model.intervals import Spans, Times
from ..tables.groups import NEVER, covered, named, sum_by
from ..tables.idle import STALL_NS, Gaps
from .startup import FIRST_USE, compilations

# cuDNN builds a plan for each new length of attention, mostly without a call to CUDA.
PLANNED = re.compile(r"cudnn.*sdpa")
_GRAPH_BUILT = re.compile(r"GraphInstantiate")
# The kernels with which XLA and torch check and time candidates.
_TUNING = re.compile(r"Redzone|redzone|xla_\w+_comparison|DelayKernel|spin_kernel")
_NUMBERING = re.compile(r"[0-9a-f]{8,}|(_\d+)+$")
# torch.compile works in a first step, and again in a second when a size turns out to vary.
_LEAST_STEPS = 3
# A first pass through a model also builds some kernels twice, for two sizes.
_LEAST_REPEATS = 4
# It has stopped if more of the steps, or of the kernels, than this came after it.
_TAIL = 1 / 3
# A tuner runs one candidate and a fill that clears the cache, many times over.
_TUNER_KERNELS, _TUNER_RUNS = 3, 10
# A first round that takes this many times as long as the later ones holds a real start-up.
_COLD = 3


class Repeats(NamedTuple):
    gaps: Indices
    rounds: int
    steps: int  # how many there are in all, if the rounds are steps; else 0


def repeated_compilation(
    events: Events, calls: Indices, kernels: Indices, gaps: Gaps, startup: Spans, starts: Callable[[], Times]
) -> Repeats:
    """`starts` gives those of the steps, which are costly to infer and seldom needed."""
    lengths = gaps.end - gaps.start
    nothing = Repeats(calls[:0], 0, 0)
    if np.count_nonzero(lengths >= STALL_NS) < _LEAST_STEPS:
        return nothing
    loads = calls[named(events, calls, FIRST_USE.search)]
    graphs = calls[named(events, calls, _GRAPH_BUILT.search)]
    building = gaps.touching(covered(events, np.append(compilations(events, calls), loads)))
    if len(graphs):
        building |= gaps.touching(covered(events, graphs)) & gaps.touching(startup)
    building |= named(events, gaps.next, PLANNED.search) & (gaps.host_ns >= STALL_NS)
    stalls = np.flatnonzero(building & (lengths >= STALL_NS))
    if len(stalls) < _LEAST_STEPS or not len(kernels):
        return nothing

    steps = starts()
    step = np.maximum(np.searchsorted(steps, (gaps.start[stalls] + gaps.end[stalls]) // 2) - 1, 0)
    rounds, count = len(np.unique(step)), len(steps)
    if rounds >= _LEAST_STEPS and count - 1 - step[-1] < _TAIL * count:
        again = stalls[step > step[0]]
        each = lengths[again].sum() / (rounds - 1)
    else:
        again = stalls[_built_again(events, kernels, gaps.end[stalls])]
        if not len(again) or (count > 1 and not step[-1]):
            return nothing
        rounds, count = len(again), 0
        each = lengths[stalls[stalls >= again[0]]].sum() / rounds
    since = gaps.start[again[0]]
    if lengths[stalls[stalls < again[0]]].sum() <= _COLD * each:
        since = NEVER
    return Repeats(np.flatnonzero(building & (gaps.start >= since)), rounds, count)


def _built_again(events: Events, kernels: Indices, ends: Times) -> Mask:
    """The stalls after which only kernels ran that had run before, provided that they go on to the end."""
    after = np.searchsorted(ends, events.start[kernels], side="right")  # 0 before the first stall
    size = len(ends) + 1
    used, which = np.unique(events.name[kernels], return_inverse=True)
    family = np.unique([_NUMBERING.sub("", events.names[name]) for name in used], return_inverse=True)[1][
        which
    ]
    new = np.bincount(after[np.unique(family, return_index=True)[1]], minlength=size) > 0
    runs = np.bincount(after, minlength=size)
    distinct = np.bincount(np.unique(family * size + after) % size, minlength=size)
    tuning = sum_by(after, named(events, kernels, _TUNING.search), size) > 0
    tuning |= (distinct <= _TUNER_KERNELS) & (runs >= _TUNER_RUNS * distinct)
    again: Mask = (~new & ~tuning)[1:]
    if again.sum() < _LEAST_REPEATS:
        return again & False
    lately = again[~tuning[1:]][-_LEAST_REPEATS:]
    tail = runs[np.flatnonzero(again)[-1] + 1 :].sum()
    return again & bool(2 * lately.sum() > len(lately) and tail <= _TAIL * len(kernels))
