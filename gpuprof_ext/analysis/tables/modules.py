"""GPU work per torch module, and the tree in which repeated modules fold into one row."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...model.events import GPU_KINDS, UNKNOWN, Events, Frame, Indices, Kind
from ...model.source.nesting import MODULE_PREFIX
from ...model.source.stacks import Stack, as_run, is_backward, modules_of, origins
from ..attribution import Activity, Charges, Sum, by_stack, folded_by_stack
from ..chip.loads import Bound
from ..chip.measured import totals_with_use
from ..folding.rows import folded_totals
from .groups import classify, of_kind

_SUMS = {
    "kernels": Sum("count", Activity.KERNEL, "inclusive"),
    "forward_ns": Sum("time", shares="inclusive forward"),
    "backward_ns": Sum("time", shares="inclusive backward"),
    "gpu_ns": Sum("time", shares="inclusive"),
}
# As in layers.3, layer3 and Block_3.
_INDEX = re.compile(r"[0-9]+$")
# Fewer numbered names, such as fc1 and fc2 or a ResNet's four stages, stand for different things.
_LEAST_NUMBERED = 5


@dataclass(frozen=True)
class ModuleRow:
    """A module with all that it called or holds. A container that is never called has no `type`."""

    name: str
    type: str
    calls: int
    kernels: int
    forward_ns: int
    backward_ns: int
    gpu_ns: int
    model: str  # the outermost module's class, numbered if several have it
    tensor_share: float | None = None  # these three with --counters
    dram_share: float | None = None
    bound: Bound | None = None


class Place(NamedTuple):
    """A module: the outermost one around it, and its path from there."""

    model: Frame
    path: tuple[str, ...]

    @property
    def name(self) -> str:
        return ".".join(self.path) or self.model.function


# What repeated siblings share: for each level, the name without its number, and the class.
Pattern = tuple[tuple[str, str], ...]


class Modules:
    """The modules that launched work. The rows of `charges` are those, and their patterns."""

    def __init__(self, events: Events) -> None:
        self._events, work = events, of_kind(events, *GPU_KINDS)
        folded = folded_by_stack(events)
        used = np.flatnonzero(np.bincount(events.stack[work])).tolist() + [each.stack for each in folded]
        chains = {modules_of(each) for stack in used for each in origins(events.stacks[stack])} - {()}
        called = _slices(events) if chains else Counter()
        parents = {chain[0] for chain in chains if len(chain) > 1}
        # One that is made for a single call, as in nn.ReLU()(x), is known only by its class.
        self._temporary = {chain[0] for chain in chains if called[chain[:1]] == 1} - parents
        self.types = {
            self._place(chain[: at + 1]): chain[at].function for chain in chains for at in range(len(chain))
        }
        self._numbered = Counter(map(self._family, self.types))
        self.calls: Counter[Place] = Counter()
        for chain, count in called.items():
            self.calls[self._place(chain)] += count
        # Not functools.cache, whose cycle would keep the events until a garbage collection.
        self._around: dict[Stack, list[Place | Pattern]] = {}
        self._patterns: dict[Place, Pattern] = {}
        self.charges: Charges = by_stack(events, work if chains else work[:0], self._rows, _SUMS, folded)
        if chains:
            self._count_unseen_calls(work[events.launch[work] != UNKNOWN])
        for labels, sums in folded_totals(events, "calls"):
            kind, path = str(labels.get("model")), str(labels.get("name"))
            model = Frame(kind, int(labels.get("instance") or 0), kind, "module")
            self.calls[Place(model, tuple(path.split(".")) if path else ())] += sums.get("calls", 0)
        totals = totals_with_use(events, self.charges, "inclusive")
        self.totals = dict(zip(self.charges.keys, totals, strict=True))
        self.places = [key for key in self.charges.keys if isinstance(key, Place)]
        self._models: dict[Frame, str] = {}
        models = sorted({place.model for place in self.places})
        alike, so_far = Counter(model.function for model in models), Counter[str]()
        for model in models:
            so_far[kind := model.function] += 1
            self._models[model] = kind if alike[kind] == 1 else f"{kind} #{so_far[kind]}"

    def row(self, place: Place) -> ModuleRow:
        known = place.name, self.types.get(place, ""), self.calls[place]
        return ModuleRow(*known, **self.totals[place], model=self._models[place.model])

    def _place(self, chain: Stack) -> Place:
        model = chain[0]._replace(line=UNKNOWN) if chain[0] in self._temporary else chain[0]
        return Place(model, tuple(chain[-1].file.split(".")) if len(chain) > 1 else ())

    def pattern(self, place: Place) -> Pattern:
        if place not in self._patterns:
            self._patterns[place] = self._pattern(place)
        return self._patterns[place]

    def _pattern(self, place: Place) -> Pattern:
        if not place.path:
            return (("", place.model.function),)
        parent = self.pattern(place._replace(path=place.path[:-1]))
        _, name, kind = family = self._family(place)
        repeats = name in ("*", kind, f"{kind}_*") or self._numbered[family] >= _LEAST_NUMBERED
        return (*parent, (name, kind) if repeats else (place.path[-1], self.types.get(place, "")))

    def _family(self, place: Place) -> tuple[Place, str, str]:
        """Its parent, and its name and class without a number. A scope of JAX's has its name for a class."""
        name, kind = place.path[-1] if place.path else "", self.types.get(place, "")
        stem = _INDEX.sub("*", name)
        return place._replace(path=place.path[:-1]), stem, stem if kind == name else kind

    def _places_around(self, chain: Stack) -> list[Place]:
        """Those that were running and those that hold them. The innermost comes last."""
        running = [self._place(chain[: at + 1]) for at in range(len(chain))]
        held = (Place(model, path[:at]) for model, path in running for at in range(len(path) + 1))
        return list(dict.fromkeys(held))

    def _rows(self, stack: Stack) -> list[Place | Pattern]:
        if (chain := modules_of(stack)) not in self._around:
            places = self._places_around(chain)
            self._around[chain] = [*map(self.pattern, places), *places]
        return self._around[chain]

    def _count_unseen_calls(self, work: Indices) -> None:
        """Replayed and compiled modules run no Python: they ran as often as one of their kernels did."""
        events = self._events
        forms, examples = classify(events.stack[work], events.name[work])
        # All kernels of a replay have one launch.
        launches = np.bincount(forms[classify(forms, events.launch[work])[1]], minlength=len(examples))
        most = np.zeros(len(events.stacks), np.int64)
        np.maximum.at(most, events.stack[work[examples]], launches)
        sites: dict[tuple[Place, Stack | None], int] = defaultdict(int)
        for index in np.flatnonzero(most).tolist():
            if is_backward(stack := events.stacks[index]):
                continue
            ran = as_run(stack)
            site, depth = tuple(frame for frame in ran if frame.role != "library"), len(modules_of(ran))
            for chain in map(modules_of, origins(stack)):
                for at in range(len(chain)):
                    key = self._place(chain[: at + 1]), site if at >= depth else None
                    sites[key] = max(sites[key], int(most[index]))
        # Files of the first format, and slices, may lack the calls of the others too.
        without = {place for place, _ in sites if not self.calls[place]}
        for (place, where), count in sites.items():
            if where is not None or place in without:
                self.calls[place] += count


def module_calls(events: Events) -> Indices:
    """The slices that are a module's call. Their stacks end in that module."""
    slices = np.flatnonzero((events.kind == Kind.PYTHON) & (events.stack > 0))
    forms, examples = classify(events.stack[slices], events.name[slices])
    ends = ((events.names[events.name[at]], events.stacks[events.stack[at]][-1:]) for at in slices[examples])
    is_call = [
        any(
            end.role == "module" and (name == end.file or name.startswith(MODULE_PREFIX + end.function))
            for end in last
        )
        for name, last in ends
    ]
    return np.compress(np.array(is_call, bool)[forms], slices)


def _slices(events: Events) -> Counter[Stack]:
    called: Counter[Stack] = Counter()
    counts = np.bincount(events.stack[module_calls(events)])
    for stack in np.flatnonzero(counts).tolist():
        called[modules_of(events.stacks[stack])] += int(counts[stack])
    return called


def module_rows(events: Events) -> list[ModuleRow]:
    """Most GPU time first, and of equal ones the outer."""
    modules = Modules(events)
    places = sorted(modules.places, key=lambda at: (-modules.totals[at]["gpu_ns"], len(at.path), at))
    return list(map(modules.row, places))
