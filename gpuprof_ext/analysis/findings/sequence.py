"""A process's kernels in the order of their streams, for rules that look at what follows what."""

import re
from collections.abc import Callable
from functools import cached_property

import numpy as np

from ...model.events import DIRECTIONS, UNKNOWN, Events, Indices, Kind, Mask
from ...model.intervals import Times
from ...model.source.stacks import are_backward, modules_of
from ..chip.peaks import Arithmetic, arithmetic_of
from ..tables.breakdown import KINDS, kinds_of
from ..tables.groups import durations, named

_SOFTMAX = re.compile(r"^(?!.*(log_?soft|softmax_warp_\w+<[^>]*\d+, true)).*softmax", re.IGNORECASE)
_SOFTMAX_BACKWARD = re.compile(r"softmax_?(warp_)?backward", re.IGNORECASE)
# cuBLAS's helpers, which follow the product that they belong to.
_HELPER = re.compile(r"splitKreduce|ReduceSplitK|epilogue::.*globalKernel")
# What lies between attention's two products: scaling, masks, casts, dropout and copies.
_LONGEST_ATTENTION = 24
# Around those products: casts, changes of layout, scaling, and the making of a causal mask.
_FOR_ATTENTION = re.compile(r"_copy_kernel|UnaryFunctor<.*MulFunctor|FillFunctor|triu_tril|where_kernel")
_LAYERS = ("Linear", "Conv1D")


class Sequence:
    """Positions count among `work`, which also has the copies within the GPU."""

    def __init__(self, events: Events, work: Indices) -> None:
        within = events.detail_of("direction", work) == DIRECTIONS.index("DtoD")
        work = work[(events.kind[work] == Kind.KERNEL) | within]
        self.events, self.work = events, work[np.argsort(events.lane[work], kind="stable")]
        self.times: Times = durations(events, self.work)
        self._kinds = kinds_of(events, self.work)

    def of_kind(self, *kinds: str) -> Mask:
        return np.isin(self._kinds, [KINDS.index(kind) for kind in kinds], kind="table")

    def named(self, test: Callable[[str], object]) -> Mask:
        return named(self.events, self.work, test)

    def in_module(self, test: Callable[[str], object] = bool) -> Mask:
        """Whether the class of each one's innermost module passes."""
        stacks = self.events.stacks
        passes = [any(test(module.function) for module in modules_of(stack)[-1:]) for stack in stacks]
        return np.asarray(np.array(passes)[self.events.stack[self.work]])

    def multiplies_in(self, *arithmetics: Arithmetic) -> bool:
        """Whether any product or convolution does."""
        chosen = self.named(lambda name: arithmetic_of(name) in arithmetics)
        return bool((chosen & self.of_kind("matmul", "convolution")).any())

    def runs(self, chosen: Mask) -> Indices:
        """For each of the chosen, a number that it shares with the chosen ones next to it."""
        lanes = self.events.lane[self.work]
        goes_on = np.append(False, chosen[:-1] & (lanes[1:] == lanes[:-1]))
        return np.asarray(np.cumsum(~goes_on[chosen]) - 1)

    @cached_property
    def backward_stacks(self) -> Mask:
        """For each of the events' stacks, whether it is the backward pass's."""
        return are_backward(self.events.stacks)

    @cached_property
    def softmax(self) -> Mask:
        return self.named(_SOFTMAX.search) & self.of_kind("reduction")

    @cached_property
    def products(self) -> Mask:
        return self.of_kind("matmul") & ~self.named(_HELPER.search)

    @cached_property
    def attention(self) -> Indices:
        """For each, the position of the softmax of the written-out attention that it is part of; or UNKNOWN.

        That is a softmax between products of no layer: one on each side, or two in the backward pass.
        """
        found, centre = np.full(len(self.work), UNKNOWN, np.intp), np.flatnonzero(self.softmax)
        products = np.flatnonzero(self.products)
        if not len(centre) or not len(products):
            return found
        after, one = np.unique(np.searchsorted(products, centre), return_index=True)
        centre = centre[one]
        reach = 1 + named(self.events, self.work[centre], _SOFTMAX_BACKWARD.search)
        inside = (after >= reach) & (after + reach <= len(products))
        centre, after, reach = centre[inside], after[inside], reach[inside]
        first, last = products[after - reach], products[after + reach - 1]
        foreign = self.of_kind("attention", "convolution", "optimizer", "communication")
        foreign |= self.products & self.in_module(lambda kind: kind.endswith(_LAYERS))
        foreign_before = np.append(0, np.cumsum(foreign))
        fits = (foreign_before[last + 1] == foreign_before[first]) & (last - first <= _LONGEST_ATTENTION)
        fits &= self.events.lane[self.work[first]] == self.events.lane[self.work[last]]
        # A bare softmax between two launches of one kernel is more likely a benchmark.
        fits &= (self.events.name[self.work[first]] != self.events.name[self.work[last]]) | (last - first > 2)
        # In a loop of a product and a softmax, each product would serve twice.
        shares_one = first[1:] <= last[:-1]
        fits &= ~(np.append(False, shares_one) | np.append(shares_one, False))[: len(fits)]
        first, last = self._widened(first[fits], last[fits], self.named(_FOR_ATTENTION.search))
        marks = np.zeros(len(self.work) + 1, np.intp)
        marks[first] += centre[fits] + 1
        marks[last + 1] -= centre[fits] + 1
        return np.cumsum(marks)[:-1] - 1

    def _widened(self, first: Indices, last: Indices, joining: Mask) -> tuple[Indices, Indices]:
        """Each stretch, with those next to it that may join and come from the same code."""
        stacks, lanes = self.events.stack[self.work], self.events.lane[self.work]
        same = (stacks[1:] == stacks[:-1]) & (lanes[1:] == lanes[:-1])
        starts = np.flatnonzero(np.append(True, ~(same & joining[:-1])))
        ends = np.flatnonzero(np.append(~(same & joining[1:]), True))
        first, last = starts[starts.searchsorted(first, "right") - 1], ends[ends.searchsorted(last)]
        first[1:] = np.maximum(first[1:], last[:-1] + 1)
        return first, last
