"""Charges that follow from each event's stack: to lines and to modules."""

from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np

from ...model.beyond.folded import Work
from ...model.events import UNKNOWN, Events, Frame, Indices, user_frames
from ...model.source.stacks import Stack, are_backward, origins
from .charges import Activity, Charges, Shares, Sum, classes_of

NO_LINE = Frame("(no line)", 0, "")


def by_stack(
    events: Events,
    charged: Indices,
    rows_of: Callable[[Stack], Sequence[Hashable]],
    sums: Mapping[str, Sum],
    folded: Sequence[Work] = (),
) -> Charges:
    """Events go to the last row that their stack gives and, inclusively, to all that it gives.

    A fused kernel is shared equally among the distinct last rows of its origins.
    """
    classes, examples, activities = classes_of(events, charged, events.stack[charged])
    stacks = [events.stacks[stack] for stack in events.stack[charged[examples]].tolist()]
    stacks += [events.stacks[each.stack] for each in folded]
    activities = np.append(activities, np.full(len(folded), Activity.KERNEL, np.uint8))
    keys: dict[Hashable, int] = {}
    entries = []
    for number, stack in enumerate(stacks):
        # A recursive call passes one row many times, and is charged to it once.
        parts: dict[int, set[int]] = {}
        for origin in reversed(origins(stack)):
            rows = [keys.setdefault(key, len(keys)) for key in rows_of(origin)]
            parts.setdefault(rows[-1] if rows else UNKNOWN, set()).update(rows)
        for part, (last, around) in enumerate(parts.items()):
            entries += [(number, number + 1, row, part, len(parts), row == last) for row in around]
    *columns, is_own = np.array(entries, np.intp).reshape(-1, 6).T
    inclusive, backward = Shares(*columns), are_backward(stacks)
    shares = {"own": inclusive.where(is_own > 0), "inclusive": inclusive}
    for name, both in list(shares.items()):
        shares[f"{name} forward"] = both.where(~backward[both.first])
        shares[f"{name} backward"] = both.where(backward[both.first])
    used = {column.shares: shares[column.shares] for column in sums.values()}
    return Charges(list(keys), charged, classes, activities, used, sums, folded)


def folded_by_stack(events: Events) -> list[Work]:
    """The GPU work of the records that were folded into totals, whatever its kernels."""
    totals: dict[int, Work] = {}
    for stack, _, kernels, gpu_ns in (work for each in events.folded for work in each.work):
        known = totals.get(stack, Work(stack, "", 0, 0))
        totals[stack] = Work(stack, "", known.kernels + kernels, known.gpu_ns + gpu_ns)
    return list(totals.values())


class Lines(dict[tuple[str, int], Frame]):
    """The user's distinct lines. A comprehension has a frame of its own, on its function's line."""

    def of(self, stack: Stack) -> list[Frame]:
        """Outermost first, for a stack without origins."""
        return [self.setdefault((frame.file, frame.line), frame) for frame in user_frames(stack) or [NO_LINE]]
