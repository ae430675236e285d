"""What a stack can say beyond lines: the pass, the modules, a graph's replay, and a fused kernel's origins.

A module's frame has its qualified name as `file`, its class as `function`, and as `line` a number that tells
apart the modules of that class. The outermost module's name is its class. All else is told by marks.
"""

from collections.abc import Iterable
from itertools import takewhile

import numpy as np

from ..events import Frame, Mask

Stack = tuple[Frame, ...]


def _mark(name: str) -> Frame:
    return Frame("", 0, name, "mark")


# One of these three comes first in the stack of all backward work. After BACKWARD follows the stack of its
# forward operation, or if it has none, that of the call of backward().
BACKWARD = _mark("backward")
# These stay on the call of backward(): the forward pass is not in the trace, or nothing tells which it was.
EARLY_BACKWARD = _mark("backward of an earlier forward pass")
UNMATCHED_BACKWARD = _mark("backward")._replace(line=1)
BACKWARD_MARKS = (BACKWARD, EARLY_BACKWARD, UNMATCHED_BACKWARD)
# Between the frames that replayed a graph and those that captured the kernel.
REPLAY = _mark("captured in a CUDA graph")
# Before each of the stacks that a compiler made one kernel of. They share the frames before the first.
ORIGIN = _mark("compiled from")
OPTIMIZER = _mark("Optimizer.step")
# After the module that stands for a jitted function. The modules that follow are JAX's named scopes.
NAMED_SCOPES = _mark("named scopes")
# These end the stack of a kernel that stays on its jitted call.
UNMATCHED_KERNEL = _mark("XLA does not tell its operation")
DROPPED_PROGRAM = _mark("its compiled function was not found")


def is_backward(stack: Stack) -> bool:
    return bool(stack) and stack[0] in BACKWARD_MARKS


def are_backward(stacks: Iterable[Stack]) -> Mask:
    return np.fromiter(map(is_backward, stacks), bool)


def without_pass(stack: Stack) -> Stack:
    return stack[1:] if is_backward(stack) else stack


def modules_of(stack: Stack) -> Stack:
    return tuple(frame for frame in stack if frame.role == "module")


def named_scopes(stack: Stack) -> tuple[str, ...]:
    """Of a plain stack, outermost first."""
    inside = stack[stack.index(NAMED_SCOPES) :] if NAMED_SCOPES in stack else ()
    return tuple(frame.function for frame in modules_of(inside))


def origins(stack: Stack) -> list[Stack]:
    """The plain stacks that share a kernel's time. Most stacks are their own."""
    cuts = [at for at, frame in enumerate(stack) if frame == ORIGIN]
    ends = zip(cuts, [*cuts[1:], len(stack)], strict=False)
    return [stack[: cuts[0]] + stack[first + 1 : stop] for first, stop in ends] or [stack]


def as_run(stack: Stack) -> Stack:
    """Where the thread was at the launch: without what a graph's capture or a compiler adds."""
    return tuple(takewhile(lambda frame: frame not in (REPLAY, ORIGIN), stack))


def common_start(one: Stack, other: Stack) -> Stack:
    return tuple(
        pair[0] for pair in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    )


def continued(outer: Stack, inner: Stack) -> Stack:
    """The frames to put after `outer` for `inner`, which was recorded with an outermost module of its own.

    What both have is not repeated, and modules get their names within the outer ones.
    """
    inner = inner[len(common_start(outer, inner)) :]
    around, within = modules_of(outer), modules_of(inner)
    if not around or not within or within[0].file != within[0].function:
        return inner
    prefix = f"{around[-1].file}." if len(around) > 1 else ""
    # Unless it is that module again, only its class is known of its place.
    root = (
        ()
        if within[0].function == around[-1].function
        else (within[0]._replace(file=prefix + within[0].file),)
    )
    prefix = f"{root[0].file}." if root else prefix
    renamed = {frame: (frame._replace(file=prefix + frame.file),) for frame in within[1:]} | {within[0]: root}
    return tuple(each for frame in inner for each in renamed.get(frame, (frame,)))


def replayed(replay: Stack, capture: Stack) -> Stack:
    """The stack of a graph's kernel."""
    marks = capture[:1] if is_backward(capture) else replay[:1] if is_backward(replay) else ()
    replay = without_pass(replay)
    return (*marks, *replay, REPLAY, *continued(replay, without_pass(capture)))
