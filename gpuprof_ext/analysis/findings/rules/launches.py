"""Rules about how the user's own kernels are launched. A library's authors have tuned theirs."""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

import numpy as np

from ....model.events import Indices
from ....model.kernel_names import is_own, short_name
from ....model.provenance import Gpu
from ....model.units import counted, format_duration, format_memory, format_share
from ...chip.configurations import ConfigurationRow, configuration_charges, configuration_rows
from ...chip.loads import ATTAINABLE, Use
from ...chip.measured import uses_of
from ...chip.occupancy import WARP
from ...chip.peaks import gpu_of
from ...tables.groups import durations
from .. import remedies, speeds
from ..evidence import COSTLY_KERNEL_NS, Evidence
from ..finding import Fault

# A call of sin() or printf() needs a small stack, which costs nothing.
_LEAST_SPILL = 64
# Kernels on the tensor cores do well with few warps, since each has many registers' worth of work under way.
_FEW_WARPS, _FEW_REGISTERS = 0.125, 64
# With counters, any kernel that has up to so many warps, and uses less than so much of the chip.
_SOME_WARPS, _LITTLE_USE = 0.25, 0.3
# With fewer blocks it is `small-grid`.
_LEAST_BLOCKS = 64


class _Launch(NamedTuple):
    name: str
    row: ConfigurationRow
    use: Use | None
    gpu: Gpu


def register_spills(evidence: Evidence) -> Fault | None:
    def said(launch: _Launch) -> tuple[str, str]:
        row = launch.row
        local = format_memory(row.local_bytes or 0)
        return (
            f"keeps {local} of each thread in local memory, beside {row.registers} registers",
            remedies.SPILL_LESS,
        )

    def factor(launch: _Launch) -> float | None:
        """Its DRAM traffic is largely the spills, so only the tensor cores tell what it gets done."""
        tensor = launch.use and launch.use.tensor
        return ATTAINABLE / tensor if tensor and tensor >= 0.02 else None

    return _fault(evidence, "register-spills", _spills, factor, said)


def low_occupancy(evidence: Evidence) -> Fault | None:
    def said(launch: _Launch) -> tuple[str, str]:
        row, threads = launch.row, prod(launch.row.block)
        limit = "block size" if threads <= WARP else row.limited_by or "block size"
        warps = f"{format_share(row.occupancy or 0, 1)} of a multiprocessor's warps"
        return f"has blocks of {counted(threads, 'thread')} and fills {warps}", remedies.MORE_WARPS[limit]

    def factor(launch: _Launch) -> float | None:
        use = launch.use
        return ATTAINABLE / max(use.compute, use.dram, 0.01) if use and use.bound else None

    return _fault(evidence, "low-occupancy", _starves, factor, said)


def _spills(launch: _Launch) -> bool:
    return (launch.row.local_bytes or 0) >= _LEAST_SPILL


def _is_light(launch: _Launch) -> bool:
    return (launch.row.registers or 0) <= _FEW_REGISTERS


def _starves(launch: _Launch) -> bool:
    row, use = launch.row, launch.use
    if not row.occupancy or _spills(launch) or prod(row.grid) < _LEAST_BLOCKS:
        return False
    if prod(row.block) <= WARP:
        return True
    if row.limited_by == "grid":
        return False
    is_idle = bool(use and use.bound and max(use.compute, use.dram) < _LITTLE_USE)
    return (_is_light(launch) and row.occupancy <= _FEW_WARPS) or (is_idle and row.occupancy <= _SOME_WARPS)


def _fault(
    evidence: Evidence,
    rule: str,
    has_it: Callable[[_Launch], bool],
    by_counters: Callable[[_Launch], float | None],
    said: Callable[[_Launch], tuple[str, str]],
) -> Fault | None:
    sequence, events = evidence.sequence, evidence.events
    costly = sequence.named(is_own) & (sequence.times >= COSTLY_KERNEL_NS)
    if not evidence.matters(
        int(sequence.times[costly & (events.detail_of("registers", sequence.work) > 0)].sum())
    ):
        return None
    charges = configuration_charges(events)
    described = zip(charges.keys, configuration_rows(events, charges), uses_of(events, charges), strict=True)
    launches = {
        at: _Launch(name, row, use, gpu_of(events, int(events.lane[kernel])))
        for at, (kernel, row, use) in enumerate(described)
        if row and row.mean_ns >= COSTLY_KERNEL_NS and is_own(name := events.names[events.name[kernel]])
    }
    faulty = {at: each for at, each in launches.items() if has_it(each)}
    sound = (each for each in launches.values() if not _spills(each) and not _starves(each))
    fastest = {each.name: each.row for each in sorted(sound, key=lambda each: -each.row.mean_ns)}
    factors, reasons = np.ones(len(charges.keys)), {}
    for at, launch in faulty.items():
        factor, reasons[at] = _speedup(launch, by_counters(launch), fastest.get(launch.name))
        factors[at] = min(max(factor, 1), speeds.MOST_BY_LAUNCH)
    own = charges.shares["own"]
    rows: Indices = own.rows[charges.classes]
    work, rows = charges.charged[factors[rows] > 1], rows[factors[rows] > 1]
    times = durations(events, work)
    saved = (times - times / factors[rows]).astype(np.int64)
    if not evidence.matters(int(saved.sum())):
        return None
    worst = faulty[at := int(np.argmax(np.bincount(rows, saved)))]
    fact, advice = said(worst)
    others = len(set(rows.tolist())) - 1
    return evidence.fault(
        rule,
        f"{short_name(worst.name)} {fact}, and took {format_duration(worst.row.mean_ns)} a launch"
        + f". {counted(others, 'other configuration has', 'other configurations have')} the same fault"
        * bool(others)
        + f", for {evidence.of_the_trace(int(times.sum()))} in all.",
        advice,
        cost_ns=int(saved.sum()),
        change=lambda plan: plan.hold_to(work, times - saved),
        assuming=reasons[at],
        culprits=work[rows == at],
        weights=saved[rows == at],
    )


def _speedup(launch: _Launch, by_counters: float | None, sound: ConfigurationRow | None) -> tuple[float, str]:
    """With what it assumes."""
    if by_counters:
        return by_counters, f"it then comes up to {ATTAINABLE:.0%} of the chip's peak"
    if sound and sound.mean_ns < launch.row.mean_ns:
        other = f"its launches with blocks of {prod(sound.block)} threads and {sound.registers} registers"
        return (
            launch.row.mean_ns / sound.mean_ns,
            f"it can match the {format_duration(sound.mean_ns)} of {other}",
        )
    if _spills(launch):
        factor = speeds.unspilled(launch.row.local_bytes or 0, launch.gpu)
    else:
        factor = speeds.more_warps(_is_light(launch), launch.gpu)
    return factor, f"it then runs {factor:.2g} times as fast, which --counters would tell better"
