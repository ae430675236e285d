"""The stack to which each call is charged: its own, or in a backward pass that of its forward operation.

autograd numbers its nodes on each thread as it makes them, just before their operation launches. So the first
call that sees a number is that operation's, and a backward call sees the node that it runs for.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...model.causes.links import latest_before
from ...model.combine import intern
from ...model.events import UNKNOWN, Frame, Indices
from ...model.intervals import Times
from ...model.source.stacks import (
    BACKWARD,
    EARLY_BACKWARD,
    UNMATCHED_BACKWARD,
    Stack,
    common_start,
    without_pass,
)
from .frames import APPLY, ENGINE, Frames
from .host import Ranges
from .raw import UNCOUNTED, RangeRole, Records

_NUMBER_BITS = 44


class Sites(NamedTuple):
    """Moments at which a thread's stack was read."""

    start: Times
    thread: NDArray[Any]
    node: NDArray[Any]

    @classmethod
    def of(cls, records: Records) -> "Sites":
        return cls(records["start"].astype(np.int64), records["thread"], records["stack"].astype(np.intp))


def latest_context(contexts: Records, sites: Sites) -> Indices:
    """The context that held on each site's thread, or UNKNOWN."""
    own = Sites.of(contexts)
    offers = np.arange(len(contexts) + len(sites.start)) < len(contexts)
    found = latest_before(np.append(own.thread, sites.thread), np.append(own.start, sites.start), offers)
    return found[len(contexts) :]


class Passes:
    def __init__(
        self, frames: Frames, contexts: Records, ranges: Ranges, autograd_threads: list[int], understood: bool
    ) -> None:
        self._frames, self._contexts = frames, contexts
        self._autograd_threads = np.array(autograd_threads, np.uint32)
        is_call = ranges.records["role"] == RangeRole.BACKWARD
        self._waits = ranges.where(is_call & ~np.isin(ranges.records["thread"], self._autograd_threads))
        self._unmatched = BACKWARD if understood else UNMATCHED_BACKWARD
        # For each context of a backward call: the first context at or after its forward operation.
        self.forward = np.full(len(contexts) + 1, UNKNOWN, np.intp)
        # The stacks that the contexts' nodes stand for, and each context's. The last serves for no context.
        self._table: dict[Stack, int] = {(): 0, (EARLY_BACKWARD,): 1, (BACKWARD,): 2}
        self._of_node = np.zeros(len(contexts) + 1, np.intp)
        if contexts["node_thread"].any():
            self._match()

    def _match(self) -> None:
        contexts = self._contexts
        backward = np.flatnonzero(contexts["node_thread"])
        self._of_node[backward] = 2
        backward = backward[contexts["node_number"][backward] != UNCOUNTED]
        made = _keys(contexts["torch_thread"], contexts["next_number"])
        wanted = _keys(contexts["node_thread"][backward], contexts["node_number"][backward] + 1)
        order = np.argsort(made, kind="stable")
        at = np.minimum(np.searchsorted(made[order], wanted), len(order) - 1)
        after, before = order[at], order[np.maximum(at - 1, 0)]
        exact = made[after] == wanted
        # An operation that launches nothing, such as a view, lies between two that do.
        threads = contexts["torch_thread"]
        between = (made[before] < wanted) & (wanted < made[after]) & (threads[before] == threads[after])
        found = (exact | between) & (after < backward)
        self._of_node[backward[~found]] = 1
        backward, after, before = backward[found], after[found], np.where(exact, after, before)[found]
        self.forward[backward] = after
        # A recomputation, or a second derivative, makes nodes within a backward pass: those come later.
        while len(backward):
            is_waiting = np.zeros(len(contexts), bool)
            is_waiting[backward] = True
            ready = ~is_waiting[after] & ~is_waiting[before] | (backward == backward[0])
            stacks, ends = self._charged(Sites.of(contexts[np.append(before[ready], after[ready])]))
            pairs, which = np.unique(ends.reshape(2, -1), axis=1, return_inverse=True)
            forwards = (_between(stacks[first], stacks[last]) for first, last in pairs.T.tolist())
            self._of_node[backward[ready]] = intern(self._table, forwards)[which.reshape(-1)]
            backward, after, before = backward[~ready], after[~ready], before[~ready]

    def context_of(self, sites: Sites) -> Indices:
        """Only as far as it matters for a backward pass."""
        return (
            latest_context(self._contexts, sites)
            if self._of_node.any()
            else np.full(len(sites.start), UNKNOWN)
        )

    def stacks_of(self, sites: Sites, contexts: Indices | None = None) -> tuple[list[Stack], Indices]:
        """The distinct stacks, and each site's."""
        stacks, which = self._charged(sites, contexts)
        return list(map(self._frames.finished, stacks)), which

    def _charged(self, sites: Sites, contexts: Indices | None = None) -> tuple[list[Stack], Indices]:
        of_node = self._of_node[self.context_of(sites) if contexts is None else contexts]
        on_autograd = np.isin(sites.thread, self._autograd_threads)
        # Without a caller, 1 still tells that it is one of autograd's threads.
        caller = np.where(on_autograd & (of_node <= 2), self._callers(sites, on_autograd) + 1, 0)
        shape = (len(self._table), int(caller.max(initial=0)) + 1, int(sites.node.max(initial=0)) + 1)
        keys, which = np.unique(
            np.ravel_multi_index((of_node, caller, sites.node), shape), return_inverse=True
        )
        table = list(self._table)
        triples = zip(*(column.tolist() for column in np.unravel_index(keys, shape)), strict=True)
        return [self._stack(table[node], caller, self._frames[own]) for node, caller, own in triples], which

    def _stack(self, forward: Stack, caller: int, own: Stack) -> Stack:
        if not forward and not caller:
            return own
        entered = len(own) - own[::-1].index(ENGINE) if ENGINE in own else 0
        if len(forward) > 1:
            return _within(forward, own[entered:])
        return (*(forward or (self._unmatched,)), *self._frames[max(caller - 1, 0)], *own)

    def _callers(self, sites: Sites, on_autograd: NDArray[np.bool_]) -> Indices:
        """The frame that waits in backward(). While threads wait on different lines, none is blamed."""
        caller, theirs, waits = np.zeros(len(sites.start), np.intp), np.flatnonzero(on_autograd), self._waits
        times, candidates = sites.start[theirs], np.zeros(len(theirs), np.intp)
        for node in set(waits.records["extra"].tolist()):
            _, start, end, _ = waits.where(waits.records["extra"] == node)
            waiting = np.searchsorted(np.sort(start), times, "right") > np.searchsorted(np.sort(end), times)
            caller[theirs[waiting]] = node
            candidates += waiting
        caller[theirs[candidates > 1]] = 0
        return caller


def _keys(threads: NDArray[Any], numbers: NDArray[Any]) -> NDArray[np.int64]:
    return np.asarray(threads.astype(np.int64) << _NUMBER_BITS | numbers.astype(np.int64))


def _between(before: Stack, after: Stack) -> Stack:
    """What is certain of an operation between two others, and the later one's line where they part."""
    before, after = (
        tuple(frame for frame in without_pass(stack) if frame.role != "library") for stack in (before, after)
    )
    shared = common_start(before, after)
    parting = after[len(shared) : len(shared) + 1]
    return (BACKWARD, *shared, *(frame for frame in parting if frame.role == "user"))


def _within(forward: Stack, running: Stack) -> Stack:
    """Python that runs for a node. A recomputation passes its forward frames again, and knows better."""
    places = [_place(frame) for frame in forward]
    for at, frame in enumerate(running):
        if frame.role in ("user", "module") and _place(frame) in places:
            outside = forward[: len(places) - 1 - places[::-1].index(_place(frame))]
            return (*(each for each in outside if each is not APPLY), *running[at:])
    # A custom function's operation is its apply. Other Python is a hook, whose work is its own.
    if APPLY in forward:
        forward = forward[: forward.index(APPLY)]
        running = tuple(frame for frame in running if frame.role == "library")
    return (*forward, *(frame for frame in running if frame is not APPLY))


def _place(frame: Frame) -> tuple[str, str, int]:
    return frame.file, frame.function, frame.line if frame.role == "module" else 0
