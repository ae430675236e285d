"""Collectives on whose operation or size the members of a group disagree."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from ...model.flight import Call

_LONGEST_CONTEXT = 64


@dataclass(frozen=True)
class Variant:
    call: str  # such as "nccl:all_reduce of 4,096 Float"
    ranks: list[int]
    place: str


@dataclass(frozen=True)
class Mismatch:
    group: str
    description: str
    seq: int
    kind: str  # "operation" or "size"
    variants: list[Variant]  # the commonest first
    suspects: list[int]  # all of them if nothing tells which side is wrong


def first_mismatch(calls: Mapping[int, Mapping[int, Call]], description: str) -> Mismatch | None:
    """From each rank's collectives of one group, by number. Later mismatches only follow from the first."""
    for seq in sorted({seq for own in calls.values() for seq in own}):
        ranks_of: dict[tuple[str, str], list[int]] = defaultdict(list)
        for rank, own in calls.items():
            if call := own.get(seq):
                ranks_of[_signature(call)].append(rank)
        if len(ranks_of) < 2:
            continue
        sides = sorted(map(sorted, ranks_of.values()), key=lambda ranks: (-len(ranks), ranks))
        largest = [ranks for ranks in sides if len(ranks) == len(sides[0])]
        if len(largest) > 1:
            largest = [ranks for ranks in largest if _keeps_the_pattern(calls[ranks[0]], seq)]
        right = largest[0] if len(largest) == 1 else []
        examples = [calls[ranks[0]][seq] for ranks in sides]
        return Mismatch(
            examples[0].group,
            description,
            seq,
            "operation" if len({call.op for call in examples}) > 1 else "size",
            [
                Variant(" of ".join(filter(None, _signature(call))), ranks, call.place)
                for call, ranks in zip(examples, sides, strict=True)
            ],
            sorted(rank for ranks in sides if ranks is not right for rank in ranks),
        )
    return None


def _signature(call: Call) -> tuple[str, str]:
    return call.op, call.payload


def _keeps_the_pattern(own: Mapping[int, Call], seq: int) -> bool:
    """Whether this collective is what came next the last time that the rank's history read most alike."""
    history = [_signature(own[number]) for number in sorted(own) if number < seq]

    def likeness(position: int) -> int:
        longest = min(position, _LONGEST_CONTEXT)
        differing = (back for back in range(longest) if history[position - 1 - back] != history[-1 - back])
        return next(differing, longest)

    likest = max(reversed(range(len(history))), key=likeness, default=None)
    return likest is not None and history[likest] == _signature(own[seq])
