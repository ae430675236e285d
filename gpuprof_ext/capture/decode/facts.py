"""What a recording knows beside its records."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from ...model.provenance import Gpu, Process


@dataclass
class Facts:
    """Stored as notes of JSON, as they become known: by the session, and by the collector in C."""

    pid: int = 0
    host: str = ""
    name: str = ""
    rank: int | None = None
    world_size: int | None = None
    gpus: list[Gpu] = field(default_factory=list)
    thread_names: dict[str, str] = field(default_factory=dict)
    epoch_offset: int = 0  # of the wall clock from the monotonic one

    collector: str = ""
    cupti: int = 0
    driver: str = ""
    runtime: str = ""
    activities: list[str] = field(default_factory=list)  # empty if unknown
    max_buffer: int = 0
    warms_up: bool = False

    labels: dict[str, str] = field(default_factory=dict)  # by path
    source: dict[str, dict[str, str]] = field(default_factory=dict)  # by path and line
    modules: list[dict[str, str]] = field(default_factory=list)  # as ModuleNames has them
    naming_pauses: list[tuple[int, int]] = field(default_factory=list)  # the same
    folding: list[tuple[int, int]] = field(default_factory=list)  # when older records were folded
    whole_stacks: bool = False
    operators: bool = False
    operator_ns: int = 0  # what naming an operator costs torch, in a tight loop
    without_source: bool = False
    autograd_understood: bool = False

    step_bounds: list[int] = field(default_factory=list)  # the first step's start, then the end of each
    step_thread: int = 0
    first_step: int = 0
    first_step_begins_window: bool = False
    no_step_came: bool = False
    # The part of the window that the steps ask for.
    not_before: int = 0
    not_after: int | None = None

    warnings: list[str] = field(default_factory=list)
    failure: str = ""  # of a call to CUPTI
    fault: int = 0
    conditional_graphs: bool = False
    dropped_by_cupti: bool = False
    no_drop_seen: bool = False
    # Why a process that is still alive has not added what only its Python knows.
    unanswered: str = ""

    def known(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value != _BLANK[key]}

    def note(self) -> bytes:
        return json.dumps(self.known()).encode()

    @classmethod
    def of(cls, notes: Iterable[str]) -> "Facts":
        """A later note's lists add to an earlier one's."""
        values: dict[str, Any] = {}
        for note in notes:
            for key, value in json.loads(note).items():
                values[key] = values.get(key, []) + value if isinstance(value, list) else value
        # The later of two notes on a GPU counts.
        values["gpus"] = list({gpu["index"]: _gpu(**gpu) for gpu in values.get("gpus", ())}.values())
        return cls(**values)

    def process(self) -> Process:
        return Process(self.pid, self.host, self.name, self.rank, self.world_size, tuple(self.gpus))


def _gpu(compute_capability: Any = None, **fields: Any) -> Gpu:
    return Gpu(compute_capability=compute_capability and tuple(compute_capability), **fields)


_BLANK = asdict(Facts())
