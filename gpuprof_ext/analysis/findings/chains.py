"""Eager kernels that each read what the one before wrote, and that a compiler would make one."""

import re
from typing import NamedTuple

import numpy as np

from ...model.events import Indices, Mask, distinct
from ..tables.groups import classify, sum_by
from .sequence import Sequence

# Shorter kernels find their data in the cache. They join a chain, but make none.
_LEAST_LINK_NS = 10_000
# No compiler makes one kernel of more.
_LONGEST_CHAIN = 64
# A formula can have the same operation or two many times. So many in a row come again only in a loop.
_ECHO, _MIXING = 4, 8191
# Different kernels in a chain. Outside a model, a few in a loop are more often a benchmark than a formula.
_LEAST_IN_A_MODEL, _LEAST_ELSEWHERE = 2, 4
# These make no chain by themselves: under autocast, each layer casts its weights.
_MOVES = re.compile(r"_copy_kernel|^Memcpy|FillFunctor|roll_cuda|flip_kernel")


class Chains(NamedTuple):
    at: Indices  # positions in the sequence
    chain: Indices  # a rising number for each
    in_module: Mask


def chains_of(sequence: Sequence, eager: Mask) -> Chains:
    events, at, run = sequence.events, np.flatnonzero(eager), sequence.runs(eager)
    names, stacks = events.name[sequence.work[at]], events.stack[sequence.work[at]]
    backward, in_module = sequence.backward_stacks[stacks], sequence.in_module()[at]
    # The loss lies where the passes meet, and outside the model that would be compiled.
    in_loss = np.isin(run, run[backward]) & np.isin(run, run[~backward]) & ~in_module
    part = np.cumsum(np.diff(4 * run + 2 * backward + in_loss, prepend=0) != 0)
    chain = _rounds(part, classify(names, stacks)[0])
    computes = ~sequence.named(_MOVES.search)[at] & (sequence.times[at] >= _LEAST_LINK_NS)
    formula = computes & sequence.of_kind("elementwise")[at]
    written_out = _variety(run, names, formula & in_loss & ~backward) >= _LEAST_ELSEWHERE
    linked = np.select(
        [in_module, in_loss],
        [_variety(chain, names, computes) >= _LEAST_IN_A_MODEL, written_out],
        _variety(chain, names, formula) >= _LEAST_ELSEWHERE,
    )
    return Chains(at[linked], chain[linked], in_module[linked])


def _rounds(run: Indices, kernel: Indices) -> Indices:
    """A loop's rounds follow each other without a break, and are not fused with each other."""
    # Hashed, beside its run's number, so that one plain sort finds those that recur.
    echo = sum(np.roll(kernel, -later) * _MIXING**later % 2**32 for later in range(_ECHO)) % 2**32
    echoes, counts = np.unique((run << 32) + echo, return_counts=True)
    sizes = np.bincount(run)
    recurring, covered = (sum_by(echoes >> 32, each * (counts > 1), len(sizes)) for each in (1, counts))
    length = np.minimum(np.where(2 * covered > sizes, recurring, sizes), _LONGEST_CHAIN)
    position = np.arange(len(run)) - (np.cumsum(sizes) - sizes)[run]
    return np.asarray(np.cumsum(position % length[run] == 0) - 1)


def _variety(groups: Indices, names: Indices, counting: Mask) -> Indices:
    """For each, how many different kernels of its group count."""
    pairs = distinct((groups[counting] << 32) + names[counting])
    return np.bincount(pairs >> 32, minlength=groups.max(initial=0) + 1)[groups]
