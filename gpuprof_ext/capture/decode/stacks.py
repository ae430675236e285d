"""The Python stack of each host call, from the collector's tree of frames."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from ...model.builder import Builder
from ...model.combine import intern
from ...model.events import Frame, Kind, Lane
from ...model.source.names import short_path
from ...model.source.user_code import is_users, without_generated
from ..python.sources import USER_FRAME
from .facts import Facts
from .host import Calls, Ranges
from .raw import RangeRole, Raw, Stream

_Stack = tuple[Frame, ...]
_LIBRARY_FRAME, _MODULE_FRAME = 0, 2


def read_stacks(
    raw: Raw,
    strings: list[str],
    facts: Facts,
    calls: Calls,
    ranges: Ranges,
    autograd_threads: list[int],
) -> tuple[tuple[_Stack, ...], NDArray[np.int32]]:
    """The table of stacks, and each call's index in it."""
    nodes = _nodes(raw, strings, facts)
    caller = _backward_caller(calls, ranges, autograd_threads)
    caller, own = (np.where(node < len(nodes), node, 0) for node in (caller, calls.node))
    pairs, which = np.unique(caller * len(nodes) + own, return_inverse=True)
    table: dict[_Stack, int] = {(): 0}
    joined = (nodes[pair // len(nodes)] + nodes[pair % len(nodes)] for pair in pairs.tolist())
    stacks = map(without_generated, joined)
    if not (raw.records(Stream.FRAMES)["role"] == _LIBRARY_FRAME).any():
        stacks = map(_without_libraries, stacks)
    index = intern(table, stacks)[which]
    return tuple(table), index


def _without_libraries(stack: _Stack) -> _Stack:
    return tuple(frame for frame in stack if frame.role != "library")


def _nodes(raw: Raw, strings: list[str], facts: Facts) -> list[_Stack]:
    instances: dict[tuple[str, int], int] = {}
    per_class: Counter[str] = Counter()
    nodes: list[_Stack] = [()]
    for parent, file, function, line, role in raw.records(Stream.FRAMES).tolist():
        path, name = (strings[at] if at < len(strings) else "unknown" for at in (file, function))
        label = facts.labels.get(path) or short_path(path)
        if role == _MODULE_FRAME:
            # Numbered within their class, in order of first use, as torch.profiler does.
            if (name, line) not in instances:
                instances[name, line] = per_class[name]
                per_class[name] += 1
            frame = Frame("", 0, f"nn.Module: {name}_{instances[name, line]}", "module")
        elif role == USER_FRAME and is_users(path, name, alone=True):
            frame = Frame(label, line, name, "user", facts.source.get(path, {}).get(str(line), ""))
        else:
            frame = Frame(label, line, name, "library")
        nodes.append((*nodes[parent], frame))
    return nodes


def _backward_caller(calls: Calls, ranges: Ranges, autograd_threads: list[int]) -> NDArray[np.intp]:
    """For each call on one of autograd's threads, the frame that waits in backward().

    While threads wait in backward() on different lines, none of them is blamed.
    """
    caller = np.zeros(len(calls.start), np.intp)
    waits = ranges.where(
        (ranges.records["role"] == RangeRole.BACKWARD) & ~np.isin(ranges.records["thread"], autograd_threads)
    )
    theirs = np.flatnonzero(np.isin(calls.thread, autograd_threads))
    times, candidates = calls.start[theirs], np.zeros(len(theirs), np.intp)
    for node in set(waits.records["extra"].tolist()):
        _, start, end, _ = waits.where(waits.records["extra"] == node)
        waiting = np.searchsorted(np.sort(start), times, "right") > np.searchsorted(np.sort(end), times)
        caller[theirs[waiting]] = node
        candidates += waiting
    caller[theirs[candidates > 1]] = 0
    return caller


def add_python_slices(
    builder: Builder, calls: Calls, stacks: tuple[_Stack, ...], stack: NDArray[np.int32]
) -> None:
    """A slice for each frame, from the first to the last of the calls that it made in a row.

    They get a lane beside their thread's, since they need not nest with its operators and ranges.
    """
    order = np.lexsort((calls.start, calls.thread))
    thread, stack, start, end = calls.thread[order], stack[order], calls.start[order], calls.end[order]
    threads, which = np.unique(thread, return_inverse=True)
    lanes = builder.lanes(
        Lane(0, None, f"{id} stack", f"Python stack of thread {id}") for id in threads.tolist()
    )
    outer = np.zeros(len(stacks), np.int32)
    for depth in range(max(map(len, stacks))):
        paths: dict[tuple[int, Frame] | None, int] = {None: 0}
        steps = zip(outer.tolist(), stacks, strict=True)
        outer = intern(
            paths, ((above, frames[depth]) if depth < len(frames) else None for above, frames in steps)
        )
        path = outer[stack]
        first = np.flatnonzero(np.append(True, (path[1:] != path[:-1]) | (thread[1:] != thread[:-1])))
        last = np.append(first[1:], len(path)) - 1
        first, last = first[path[first] > 0], last[path[first] > 0]
        builder.add(
            start=start[first],
            end=end[last],
            kind=Kind.PYTHON,
            name=builder.names([_label(entry[1]) if entry else "" for entry in paths], path[first]),
            lane=lanes[which[first]],
        )


def _label(frame: Frame) -> str:
    return frame.function if frame.role == "module" else f"{frame.file}({frame.line}): {frame.function}"
