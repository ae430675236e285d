"""Matches the work of a CUDA graph that was captured unseen with the calls that inductor makes."""

import re
from itertools import groupby

from .traced import Origin, certain
from .wrappers import Call

Origins = tuple[Origin, ...]

_GENERATED = "triton_"
# The first that fits, for the names of functions and of kernels alike.
_FAMILIES = (
    re.compile(r"attention|fmha|flash|sdpa", re.IGNORECASE),
    re.compile(r"conv(?!ert)|fprop|dgrad|wgrad|winograd|implicit_gemm|scudnn", re.IGNORECASE),
    re.compile(r"mm\b|mm_|mv\b|gemm|gemv|nvjet|cutlass|dot_kernel", re.IGNORECASE),
)
_OTHER = len(_FAMILIES)
# What a library launches after a call's main kernel. Its other helpers come before.
_FINISHING = re.compile(
    r"splitK_?reduce|split_k_kernel|nhwcToNchw|reduce_1Block|epilogue::impl", re.IGNORECASE
)
_MOVING = re.compile(r"Mem(set|cpy)|mem(set|cpy)\d*")


def align(work: list[str], calls: list[Call], is_known: bool) -> list[Origins] | None:
    """The origins of each piece of work, or None if the calls cannot have launched it.

    `is_known` tells that they did, whatever the names of the libraries' kernels suggest.
    """
    fused = [call for call in calls if call.name.startswith(_GENERATED)]
    if [name for name in work if name.startswith(_GENERATED)] != [call.name for call in fused]:
        return None
    work_between: list[list[str]] = [[] for _ in range(len(fused) + 1)]
    calls_between: list[list[Call]] = [[] for _ in work_between]
    at = 0
    for name in work:
        if name.startswith(_GENERATED):
            at += 1
        else:
            work_between[at].append(name)
    at = 0
    for call in calls:
        if call.name.startswith(_GENERATED):
            at += 1
        else:
            calls_between[at].append(call)
    found: list[Origins] = []
    for at, (names, between) in enumerate(zip(work_between, calls_between, strict=True)):
        origins = _of_libraries(names, between)
        if origins is None and not is_known and not (fused and between):
            return None
        found += _either(between) * len(names) if origins is None else origins
        found += [call.origins for call in fused[at : at + 1]]
    return found


def _family(name: str) -> int:
    return next((at for at, pattern in enumerate(_FAMILIES) if pattern.search(name)), _OTHER)


def _either(calls: list[Call]) -> list[Origins]:
    if len(calls) == 1:
        return [calls[0].origins]
    origin = certain(origin for call in calls for origin in call.origins or (Origin(),))
    return [(origin,) if any(origin) else ()]


def _of_libraries(work: list[str], calls: list[Call]) -> list[Origins] | None:
    """For what lies between two generated kernels. One call can launch several kernels."""
    if not calls:
        return [()] * len(work) if all(map(_MOVING.match, work)) else None
    has_others = any(_family(call.name) == _OTHER for call in calls)
    has_copies = any(call.name.endswith(".copy_") for call in calls)
    main = [
        at
        for at, name in enumerate(work)
        if not _FINISHING.search(name)
        and (has_others or _family(name) != _OTHER)
        and (not _MOVING.match(name) or (has_copies and "cpy" in name))
    ]
    kernel_runs = [(family, list(run)) for family, run in groupby(main, lambda at: _family(work[at]))]
    call_runs = [(family, list(run)) for family, run in groupby(calls, lambda call: _family(call.name))]
    of_main: dict[int, Origins] = {}
    if [family for family, _ in kernel_runs] != [family for family, _ in call_runs]:
        return None
    for (_, kernels), (_, run) in zip(kernel_runs, call_runs, strict=True):
        if len(kernels) < len(run):
            return None
        each = [call.origins for call in run] if len(kernels) == len(run) else _either(run) * len(kernels)
        of_main.update(zip(kernels, each, strict=True))
    found, passed = [], 0
    for at, name in enumerate(work):
        owner = passed - 1 if _FINISHING.search(name) else passed
        found.append(of_main[main[min(max(owner, 0), len(main) - 1)]])
        passed += at in of_main
    return found
