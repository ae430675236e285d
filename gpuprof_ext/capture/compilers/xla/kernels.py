"""Cuts the GPU's work into jitted calls, and gives each kernel the origins of its instruction."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from ....model.causes.projection import positions_by, scope_around
from ....model.combine import intern
from ....model.events import GPU_KINDS, UNKNOWN, Events, Indices, Kind, Mask
from ....model.source.stacks import DROPPED_PROGRAM, REPLAY, UNMATCHED_KERNEL, Stack
from .executables import Program
from .matching import GENERATED, Kernel, match
from .places import Places, charged
from .ranges import INSTRUCTION, PROGRAM, told, with_call_ranges, with_scope_slices

# Beyond these shares, a program only has some kernels' names in common with the one that ran.
_MOST_FOREIGN, _MOST_MISSING = 0.25, 0.5


class _Calls(NamedTuple):
    """The GPU's work, in the order of its launches. `bounds` cuts it into what may be jitted calls."""

    work: Indices
    bounds: Indices
    program: Indices  # for each piece of work, the name of the range that tells this; or UNKNOWN
    instruction: Indices  # likewise
    overtakes: Mask  # it began beside another node of its graph


def _ranges(events: Events, texts: list[str], calls: Indices) -> Indices:
    tells = np.array([bool(text) for text in texts])[events.name] & events.is_kind(Kind.RANGE)
    return scope_around(events, np.flatnonzero(tells), calls)


def _calling_stacks(events: Events, work: Indices) -> Indices:
    """Not where a graph was built: XLA does that in whichever call comes first."""
    launch = events.launch[work]
    return events.stack[np.where(launch == UNKNOWN, work, launch)].astype(np.intp)


def _jitted_calls(events: Events, programs: list[str], instructions: list[str]) -> _Calls:
    work = np.flatnonzero(events.is_kind(*GPU_KINDS))
    launch = events.launch[work]
    program, instruction = _ranges(events, programs, launch), _ranges(events, instructions, launch)
    instruction[events.detail_of("graph", work) > 0] = UNKNOWN
    # Where its ranges are not seen: XLA ends each call by queuing a host function.
    ends = np.flatnonzero(np.array(["LaunchHostFunc" in name for name in events.names])[events.name])
    thread = np.where(launch == UNKNOWN, UNKNOWN, events.lane[launch])
    call, ends_on = events.correlation[work], positions_by(events.lane[ends])
    for lane, part in positions_by(thread).items():
        if lane != UNKNOWN:
            call[part] = np.searchsorted(
                np.sort(events.start[ends[ends_on[lane]]]), events.start[launch[part]]
            )
    device = np.array([lane.device or 0 for lane in events.lanes])[events.lane[work]]
    unseen = program == UNKNOWN
    keys = np.stack([call * unseen, _calling_stacks(events, work) * unseen, program, device, thread])
    order = np.lexsort((events.start[work], events.correlation[work], *keys))
    work, cuts = work[order], np.flatnonzero(np.diff(keys[:, order]).any(axis=0)) + 1
    collective = np.array([name.startswith("nccl") for name in events.names])[events.name[work]]
    overtakes, own = np.zeros(len(work), bool), work[~collective]
    overtakes[np.flatnonzero(~collective)[1:]] = (
        (np.diff(events.correlation[own]) == 0)
        & (np.diff(events.lane[own]) != 0)
        & (events.start[own[1:]] < events.end[own[:-1]])
    )
    name = np.append(events.name, UNKNOWN)
    return _Calls(work, np.r_[0, cuts, len(work)], name[program[order]], name[instruction[order]], overtakes)


def _stacks(
    programs: list[Program],
    places: Places,
    name: str,
    kernels: list[Kernel],
    calls: list[Stack],
    in_order: bool,
) -> tuple[str, list[Stack]]:
    """The name of the program that fits one call best, and each kernel's stack. `name` may be unknown.

    Programs that fit equally well, such as one function for two shapes, share the kernels.
    """
    named = [program for program in programs if program.name == name]
    candidates = named if name else _launching(programs, {kernel.name for kernel in kernels})
    matches = [(program, match(program.module, kernels, in_order)) for program in candidates]
    matches = [
        (program, found)
        for program, found in matches
        if found.foreign <= _MOST_FOREIGN and (name or found.missing <= _MOST_MISSING)
    ]
    fewest = min((found.flaws for _, found in matches), default=0)
    best = [(program, found.candidates) for program, found in matches if found.flaws == fewest]
    is_kernel = [not kernel.name.startswith(("Memcpy ", "Memset ")) for kernel in kernels]
    marks = [UNMATCHED_KERNEL] * any(places.tells_more(program) for program, _ in best)
    if len(names := {program.name for program, _ in best}) != 1:
        marks = marks if best else [DROPPED_PROGRAM]
        return "", [(*call, *marks * marked) for call, marked in zip(calls, is_kernel, strict=True)]
    origins, stacks = cache(places.origins), []
    for at, call in enumerate(calls):
        views = [origins(program, found[at]) for program, found in best]
        sources = [stack for _, view in views for stack in view]
        stack = charged(call, all(backward for backward, _ in views), sources)
        stacks.append(stack if sources or not is_kernel[at] else (*stack, *marks))
    return names.pop(), stacks


def _launching(programs: list[Program], kernels: set[str]) -> list[Program]:
    """Those that generated the most of these kernels, if any did."""
    shared = [len(program.fusions & kernels) for program in programs]
    most = max([1, *shared])
    return [program for program, count in zip(programs, shared, strict=True) if count == most]


def with_origins(events: Events, programs: list[Program], places: Places) -> Events:
    names, instructions = told(events, PROGRAM), told(events, INSTRUCTION)
    if not events.is_kind(*GPU_KINDS).any() or not (programs or any(names)):
        return events
    calls = _jitted_calls(events, names, instructions)
    stacks, table = list(events.stacks), {each: at for at, each in enumerate(events.stacks)}
    in_graph, calling = events.detail_of("graph", calls.work) > 0, _calling_stacks(events, calls.work)
    columns = np.stack([events.name[calls.work], calls.instruction, in_graph, calling], axis=1)

    # A loop makes the same call again and again.
    @cache
    def solve(name: str, in_order: bool, packed: bytes) -> tuple[str, list[int]]:
        rows = np.frombuffer(packed, columns.dtype).reshape(-1, 4).tolist()
        kernels = [
            Kernel(events.names[kernel], instructions[instruction]) for kernel, instruction, *_ in rows
        ]
        launching = [(*stacks[stack], *[REPLAY] * replayed) for *_, replayed, stack in rows]
        name, new = _stacks(programs, places, name, kernels, launching, in_order)
        for stack in new:
            if table.setdefault(stack, len(stacks)) == len(stacks):
                stacks.append(stack)
        return name, intern(table, new).tolist()

    stack, unseen = events.stack.copy(), list[tuple[int, int, str]]()
    generated = np.array([bool(GENERATED.match(name)) for name in events.names])[columns[:, 0]]
    is_xlas = np.logical_or.reduceat(generated | (calls.program != UNKNOWN), calls.bounds[:-1])
    for first, stop in np.stack([calls.bounds[:-1], calls.bounds[1:]], axis=1)[is_xlas].tolist():
        name, in_order = names[calls.program[first]], not calls.overtakes[first:stop].any()
        program, solved = solve(name, in_order, columns[first:stop].tobytes())
        stack[calls.work[first:stop]] = solved
        if program and not name and (launch := events.launch[calls.work[first]]) != UNKNOWN:
            unseen.append((launch, events.launch[calls.work[stop - 1]], program))
    call = np.repeat(np.arange(len(calls.bounds) - 1), np.diff(calls.bounds))
    events = replace(events, stack=stack, stacks=tuple(stacks))
    if unseen:
        first_launches, last_launches, ran = zip(*unseen, strict=True)
        events = with_call_ranges(events, np.array(first_launches), np.array(last_launches), list(ran))
    return with_scope_slices(events, calls.work, call)
