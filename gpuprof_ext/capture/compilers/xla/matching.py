"""Which instructions of a program each kernel of one call can have been launched for.

Names alone do not tell: equal fusions share a kernel, and a library's kernels have names of their own.
"""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

from .hlo import Instruction, Module, kernel_name

Names = frozenset[str]
_NONE: Names = frozenset()
# No instruction has these names.
_BEGIN, _END = "(begin)", "(end)"
GENERATED = re.compile(r"wrapped_\w+$|(?!cudnn)(\w+_)?fusion(_[a-z\d_]+)?$")
# Kernels that only prepare for a library's next one, or finish its last.
_PREPARES = re.compile(r"^Memset |nchwToNhwc|AddPadding")
_FINISHES = re.compile(r"splitKreduce|nhwcToNchw")


class Kernel(NamedTuple):
    name: str
    instruction: str = ""  # where one of XLA's ranges tells it


class Match(NamedTuple):
    candidates: list[Names]  # for each kernel
    flaws: int  # to choose among programs: 0 if the kernels are just what this one launches
    foreign: float  # the share of the generated kernels that it does not have
    missing: float  # the share of its instructions that launched nothing


def match(module: Module, kernels: Sequence[Kernel], in_order: bool) -> Match:
    """Without `in_order` some kernels ran side by side, and only their dependencies order them."""
    options = _options(module, set(kernels))
    found, flaws = [options[kernel] for kernel in kernels], 0
    is_aid = [bool(_PREPARES.search(name) or _FINISHES.search(name)) and not op for name, op in kernels]
    tracks: dict[bool, list[int]] = {False: [], True: []}
    for at, kernel in enumerate(kernels):
        if found[at] and not is_aid[at]:
            tracks[_is_collective(kernel.name)].append(at)
        flaws += not found[at] and not is_aid[at]
    # Collectives run beside the rest.
    for track in filter(None, tracks.values()):
        sequence = [found[at] for at in track]
        follows = _follows(module, _NONE.union(*set(sequence)))
        narrowed = _by_schedule(follows, sequence) if in_order else None
        flaws += narrowed is None
        for at, names in zip(track, narrowed or _by_dependencies(module, sequence), strict=True):
            found[at] = names if len(found[at]) > 1 else found[at]
    for pattern, step in ((_FINISHES, -1), (_PREPARES, 1)):
        for at in range(len(kernels))[::-step]:
            if is_aid[at] and pattern.search(kernels[at].name):
                beside = found[at + step] if in_order and 0 <= at + step < len(found) else _NONE
                found[at] = found[at] & beside
    ran = _NONE.union(*set(options.values()))
    foreign = [not names for kernel, names in options.items() if GENERATED.match(kernel.name)]
    missing = [each.name not in ran for each in _always(module) if each.launches]
    return Match(found, flaws + sum(missing), *(sum(each) / max(len(each), 1) for each in (foreign, missing)))


def _always(module: Module) -> list[Instruction]:
    return module.computations[module.entry]


def _is_collective(kernel: str) -> bool:
    return kernel.startswith("nccl")


def _options(module: Module, kernels: set[Kernel]) -> dict[Kernel, Names]:
    """What each kernel can be by its name alone."""
    own = {kernel_name(name): (name, group) for group in module.twins for name in group}
    stems = {name: re.sub(r"__\d+$", "", name) for name, _ in kernels}
    # Of a sort's several kernels, the later ones are numbered.
    stems |= {name: name.rpartition("_")[0] for name in stems if name.startswith("sort") and name not in own}
    seen = set(stems.values())
    library, collective = (
        frozenset(name for name, each in module.scheduled.items() if each.launches == kind)
        for kind in ("library", "collective")
    )

    def options(kernel: Kernel) -> Names:
        told = module.scheduled.get(kernel.instruction)
        if told and not told.is_control:
            return frozenset([told.name])
        if stems[kernel.name] in own:
            name, group = own[stems[kernel.name]]
            return frozenset([name, *(twin for twin in group if kernel_name(twin) not in seen)])
        if kernel.name.startswith("Memcpy ") or GENERATED.match(kernel.name):
            return _NONE
        return collective if _is_collective(kernel.name) else library

    return {kernel: options(kernel) for kernel in kernels}


def _follows(module: Module, launching: Names) -> dict[str, set[str]]:
    """For each of those instructions, the ones whose kernel can come next."""
    follows: dict[str, set[str]] = defaultdict(set)

    def walk(computation: str, last: set[str]) -> set[str]:
        for each in module.computations[computation]:
            if each.opcode == "while":
                condition, body = each.called
                tested = walk(condition, last)
                # The second round adds the way back to the loop's beginning.
                again = walk(condition, walk(body, tested))
                walk(body, again)
                last = again if re.search(r'known_trip_count":\{"n":"[1-9]', each.rest) else tested | again
            elif each.is_control:
                last = set().union(*(walk(branch, last) for branch in each.called))
            elif each.name in launching:
                for name in last:
                    follows[name].add(each.name)
                if each.launches != "generated" or each.opcode == "sort":
                    follows[each.name].add(each.name)
                last = {each.name}
        return last

    for name in walk(module.entry, {_BEGIN}):
        follows[name].add(_END)
    return follows


def _by_schedule(follows: dict[str, set[str]], sequence: list[Names]) -> list[Names] | None:
    """What each kernel is on any way through the program that launches just these. None if there is none."""

    @cache
    def after(before: Names, options: Names) -> Names:
        return frozenset(name for each in before for name in follows[each] if name in options)

    @cache
    def leading_to(later: Names, options: Names) -> Names:
        return frozenset(name for name in options if not later.isdisjoint(follows[name]))

    reached = [frozenset([_BEGIN])]
    for options in (*sequence, frozenset([_END])):
        reached.append(after(reached[-1], options))
    if not reached[-1]:
        return None
    for at in range(len(sequence), 0, -1):
        reached[at] = leading_to(reached[at + 1], reached[at])
    return reached[1:-1]


def _by_dependencies(module: Module, sequence: list[Names]) -> list[Names]:
    """An instruction runs after its operands and before its users, in any order that XLA may choose."""
    alike: dict[Names, list[int]] = defaultdict(list)
    for at, options in enumerate(sequence):
        alike[options].append(at)
    places: dict[str, list[int]] = defaultdict(list)
    for options, positions in alike.items():
        for name in options:
            places[name] = sorted(places[name] + positions) if places[name] else positions
    # The least and the greatest position that each instruction leaves to those after and before it.
    least: dict[str, int] = defaultdict(int)
    most: dict[str, int] = defaultdict(partial(int, len(sequence)))
    first: dict[str, int] = {}
    for each in _always(module):
        own, first[each.name] = places[each.name], max((least[name] for name in each.operands), default=0)
        taken = own[bisect_left(own, first[each.name]) :][:1]
        if own and not taken:
            return sequence  # a window cut the call, so a missing kernel proves nothing
        least[each.name] = taken[0] + 1 if taken else first[each.name]
    spans: dict[str, range] = {}
    for each in reversed(_always(module)):
        own, last = places[each.name], most[each.name]
        inside = [part for called in each.called if each.is_control for part in module.within(called)]
        spans |= {part.name: range(first[each.name], last + 1) for part in (each, *inside)}
        left = own[bisect_right(own, last) - 1] - 1 if own else last
        most.update({name: min(most[name], left) for name in each.operands})
    return [frozenset(name for name in names if at in spans[name]) for at, names in enumerate(sequence)]
