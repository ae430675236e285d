"""What Python did, as slices of time: calls of modules and of functions, and samples of a stalled thread."""

import numpy as np
from numpy.typing import NDArray

from ...model.builder import Builder
from ...model.combine import intern
from ...model.events import Frame, Kind, Lane, distinct
from ...model.source.callees import sample_name
from ...model.source.stacks import OPTIMIZER, Stack
from .facts import Facts
from .frames import Frames
from .host import Calls
from .passes import Sites, latest_context
from .raw import NONE, Records


def _is_scope(frame: Frame) -> bool:
    return frame.role == "module" or frame == OPTIMIZER


def add_python_slices(
    builder: Builder, table: dict[Stack, int], frames: Frames, calls: Calls, contexts: Records, facts: Facts
) -> None:
    """A slice for each call of a module or an optimizer, from its first CUDA call to its last.

    Under --stacks, each line gets one too. They lie on a lane beside their thread's, since they need not nest
    with its operators and ranges. `table` grows by the stacks of the modules.
    """
    whole = facts.whole_stacks
    nodes, which = np.unique(calls.node, return_inverse=True)
    distinct: dict[Stack, int] = {}
    shown = (frames[node] if whole else tuple(filter(_is_scope, frames[node])) for node in nodes.tolist())
    stack = intern(distinct, shown)[which]
    stacks = list(map(frames.finished, distinct))
    if not any(stacks):
        return
    context = latest_context(contexts, Sites(calls.start, calls.thread, calls.node))
    own = np.append(contexts, np.zeros(1, contexts.dtype))[context]
    continued = np.where(own["start"].astype(np.int64) == calls.start, own["continued"], NONE)
    # A recomputation is no call of the model's, and its outermost module is not the model.
    if not whole:
        stack = np.where(own["node_thread"] > 0, len(stacks), stack)
        stacks.append(())
    order = np.lexsort((calls.start, calls.thread))
    thread, stack, continued = calls.thread[order], stack[order], continued[order]
    threads, which = np.unique(thread, return_inverse=True)
    title = "Python stack" if whole else "Modules"
    lanes = builder.lanes(Lane(0, None, f"{id} stack", f"{title} of thread {id}") for id in threads.tolist())
    outer, other_thread = np.zeros(len(stacks), np.int32), np.append(True, thread[1:] != thread[:-1])
    for depth in range(max(map(len, stacks))):
        paths: dict[tuple[int, Frame] | None, int] = {None: 0}
        steps = zip(outer.tolist(), stacks, strict=True)
        outer = intern(paths, ((above, each[depth]) if depth < len(each) else None for above, each in steps))
        ends = dict(zip(outer.tolist(), (each[: depth + 1] for each in stacks), strict=True)) | {0: ()}
        scopes = [tuple(filter(_is_scope, ends[path])) for path in range(len(paths))]
        path = outer[stack]
        anew = continued < np.array([len(each) for each in scopes])[path]
        first = np.flatnonzero(other_thread | anew | np.append(True, path[1:] != path[:-1]))
        last = np.append(first[1:], len(path)) - 1
        first, last = first[path[first] > 0], last[path[first] > 0]
        of_path = (scopes[at] if entry and _is_scope(entry[1]) else () for at, entry in enumerate(paths))
        builder.add(
            start=calls.start[order[first]],
            end=calls.end[order[last]],
            kind=Kind.PYTHON,
            name=builder.names(
                [_label(entry[1], whole or facts.operators) if entry else "" for entry in paths], path[first]
            ),
            lane=lanes[which[first]],
            stack=np.where(own["node_thread"][order[first]] > 0, 0, intern(table, of_path)[path[first]]),
        )


def _label(frame: Frame, as_torch_does: bool = True) -> str:
    if frame.role == "module":
        return f"nn.Module: {frame.function}_{frame.line}" if as_torch_does else frame.file
    return frame.function if frame.role == "mark" else f"{frame.file}({frame.line}): {frame.function}"


def add_samples(
    builder: Builder, table: dict[Stack, int], frames: Frames, calls: Calls, samples: Records
) -> None:
    """A sample stands for the time up to the calls around it, or halfway to the next sample."""
    launches = calls.start[calls.named("Launch(?!Host)|Memcpy|Memset")]
    for thread in distinct(samples["thread"]).tolist():
        own, mine = samples[samples["thread"] == thread], calls.thread == thread
        time = own["time"].astype(np.int64)
        # Each half is in order, or nearly, which this kind of sort makes use of.
        starts, ends = (
            np.sort(np.append(each[mine], launches), kind="stable") for each in (calls.start, calls.end)
        )
        gap = np.searchsorted(starts, time)
        kept = (gap > 0) & (gap < len(starts)) & (np.searchsorted(ends, time) == gap) & (own["stack"] > 0)
        if kept.any():
            _add_runs(builder, table, frames, own[kept], ends[gap[kept] - 1], starts[gap[kept]])


def _add_runs(
    builder: Builder,
    table: dict[Stack, int],
    frames: Frames,
    samples: Records,
    since: NDArray[np.int64],
    until: NDArray[np.int64],
) -> None:
    nodes, which = np.unique(samples["stack"], return_inverse=True)
    stacks = [frames.finished(frames[node]) for node in nodes.tolist()]
    stack, time = intern(table, stacks)[which], samples["time"].astype(np.int64)
    same_gap, halfway = since[1:] == since[:-1], (time[1:] + time[:-1]) // 2
    first = np.flatnonzero(np.append(True, ~same_gap | (stack[1:] != stack[:-1])))
    builder.add(
        start=np.append(since[0], np.where(same_gap, halfway, since[1:]))[first],
        end=np.append(np.where(same_gap, halfway, until[:-1]), until[-1])[
            np.append(first[1:], len(time)) - 1
        ],
        kind=Kind.SAMPLE,
        name=builder.names(list(map(sample_name, stacks)), which[first]),
        lane=builder.thread_lanes(samples["thread"][first]),
        stack=stack[first],
    )
