"""A finished measurement as plain data. This is what a saved file holds, so fields are only ever added."""

from collections.abc import Sized
from dataclasses import dataclass, field
from typing import Literal

from ..model.events import Frame

# From the narrowest to the widest. The first that a GPU has gives its start, peak and end.
_COURSES = ("allocated", "active", "reserved", "this process", "whole device")


def _check_lengths(*columns: Sized) -> None:
    if len(set(map(len, columns))) > 1:
        raise ValueError("its lists differ in length")


@dataclass(frozen=True)
class LineRow:
    """What a line of the user's had allocated that was still alive. Without such a line, `line` is 0."""

    file: str
    line: int
    function: str
    source: str
    held_bytes: int
    tensors: int
    kind: str  # of most of those bytes


@dataclass(frozen=True)
class ModuleRow:
    """What a module and its children had allocated that was still alive, and their own weights."""

    name: str
    type: str
    held_bytes: int
    parameter_bytes: int
    model: str  # the outermost module's class, numbered if several have it


@dataclass(frozen=True)
class TensorRow:
    """Tensors of one shape and kind from one line. What was there before the measurement has no line."""

    held_bytes: int  # of them all
    count: int
    shape: tuple[int, ...] | None
    dtype: str
    kind: str
    module: str  # of the first
    file: str
    line: int
    source: str


@dataclass(frozen=True)
class Moment:
    """What was alive on one GPU. The parts add up to the total."""

    total_bytes: int
    parts: dict[str, int]
    earlier_bytes: int  # allocated before the measurement
    earlier_other_bytes: int  # what of that is listed as other
    lines: list[LineRow]
    modules: list[ModuleRow]
    tensors: list[TensorRow]


@dataclass(frozen=True)
class Remedy:
    """`saved_bytes` is an estimate, for this remedy alone, of how much lower the peak would be."""

    name: str
    device: int
    saved_bytes: int
    advice: str
    modules: tuple[str, ...] = field(default=(), repr=False)  # to checkpoint


@dataclass(frozen=True)
class Leak:
    device: int
    step_bytes: int  # the growth in each step
    held_bytes: int
    file: str
    line: int
    source: str
    called_at: str  # the line that called the model, if it is another
    holder: str | None
    steps_left: int | None  # until the GPU is full
    keeps_graphs: bool = field(repr=False)


@dataclass(frozen=True)
class Lifetimes:
    """The blocks of a step that repeats, for working out another batch. The lists have an entry for each.

    A block that is born at 0 is there before the first step. One that dies after `length` does so in the next
    step, and one that dies at -1 is made once and stays.
    """

    other_bytes: int
    length: int
    born: list[int]
    died: list[int]
    size: list[int]
    # A block grows with the batch if that is its `rows`, or divides its `elements`. -1 is neither.
    rows: list[int]
    elements: list[int]

    def __post_init__(self) -> None:
        _check_lengths(self.born, self.died, self.size, self.rows, self.elements)


@dataclass(frozen=True)
class Course:
    """Bytes over time. A value holds until the next, and -1 is a gap."""

    start: int | None
    peak: int | None
    end: int | None
    seconds: list[float]
    sizes: list[int]

    def __post_init__(self) -> None:
        _check_lengths(self.seconds, self.sizes)

    @property
    def change(self) -> int | None:
        return None if self.start is None or self.end is None else self.end - self.start


@dataclass(frozen=True)
class Stack:
    """The bytes of each kind over time."""

    seconds: list[float]
    parts: dict[str, list[int]]

    def __post_init__(self) -> None:
        _check_lengths(self.seconds, *self.parts.values())


@dataclass
class GpuSummary:
    device: int | None
    name: str
    uuid: str
    courses: dict[str, Course]
    retries: int | None = None
    peak_line: Frame | None = None
    peak_line_is_exact: bool = False
    limit_bytes: int | None = None  # that torch could have reserved
    is_expandable: bool = False
    peak: Moment | None = None
    failure: Moment | None = None
    failed_bytes: int | None = None  # the request
    stack: Stack | None = None
    remedies: list[Remedy] = field(default_factory=list)
    leaks: list[Leak] = field(default_factory=list)
    steps: list[Lifetimes] = field(default_factory=list)

    def __post_init__(self) -> None:
        # A tool that rewrites JSON can sort its keys.
        self.courses = {name: self.courses[name] for name in _COURSES if name in self.courses} | self.courses

    @property
    def main(self) -> Course:
        return next(iter(self.courses.values()), Course(None, None, None, [], []))


@dataclass
class Summary:
    backend: str
    sees: str
    duration_ns: int
    gpus: list[GpuSummary]
    warnings: list[str]
    unexplained: str = ""  # why the peak has no parts

    def total(self, figure: Literal["start", "peak", "end", "change"]) -> int | None:
        values = [getattr(gpu.main, figure) for gpu in self.gpus]
        return None if not values or None in values else sum(values)

    @property
    def peaks(self) -> list[Moment] | None:
        """Of the GPUs on which anything was held, or None if any is unknown."""
        known = [gpu.peak for gpu in self.gpus if gpu.peak]
        return known if known and all(gpu.peak or gpu.main.peak == 0 for gpu in self.gpus) else None
