"""What torch's flight recorder knows of one rank."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple


class Call(NamedTuple):
    """A collective, or a send or receive, that a rank enqueued."""

    group: str
    # The members of a group number its collectives alike. Sends and receives are counted apart.
    seq: int
    op: str  # such as "nccl:all_reduce" or "nccl:send 0->1"
    point_to_point: bool
    finished: bool
    payload: str  # such as "4,096 Float"; empty where the members' tensors may differ
    place: str  # the user's line, if the dump has stacks

    @property
    def backend(self) -> str:
        return self.op.partition(":")[0]


class Group(NamedTuple):
    description: str
    members: tuple[int, ...]  # empty if unknown
    last_enqueued: int | None = None


@dataclass(frozen=True)
class Dump:
    rank: int
    calls: tuple[Call, ...]  # oldest first
    groups: Mapping[str, Group]
    # Only `gpuprof attach` knows these:
    place: str = ""  # of the main thread
    still_moving: bool = False  # whether collectives still start
    quiet_ns: int | None = None  # since the last one started
