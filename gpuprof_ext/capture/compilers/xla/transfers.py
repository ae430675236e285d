"""Lines for JAX's uploads and reads. XLA copies on threads of its own, and waits without calling CUDA."""

from dataclasses import replace

import numpy as np

from ....model.calls import WAITING_FOR_JAX
from ....model.combine import intern
from ....model.events import CALL_KINDS, DIRECTIONS, UNKNOWN, Events, Indices, Kind, Mask, own_line
from ....model.projection import positions_by
from ....model.source.stacks import Stack, common_start
from .places import Places

_READS = ("_value", "device_get", "_device_get", "copy_to_host_async")
_WAITS = ("_value", "block_until_ready", "try_to_block", "effects_barrier")
_UPLOADS = ("device_put", "batched_device_put", "_batched_device_put_impl", "asarray", "array", "shard_args")


def _is_in(stack: Stack, functions: tuple[str, ...]) -> bool:
    return any(
        frame.function in functions and "jax/" in frame.file for frame in stack if frame.role == "library"
    )


def _is_waiting(stack: Stack, places: Places) -> bool:
    # The array's method is written in C++, and so has no frame.
    on_line = bool(stack) and stack[-1].role == "user" and ".block_until_ready(" in places.text_of(stack[-1])
    return on_line or _is_in(stack[-1:], _WAITS)


def with_transfer_lines(events: Events, places: Places) -> Events:
    samples = np.flatnonzero(events.is_kind(Kind.SAMPLE))
    used, which = np.unique(events.stack[samples], return_inverse=True)
    sampled = [events.stacks[stack] for stack in used.tolist()]
    stack, stacks = events.stack.copy(), list(events.stacks)
    has_line = np.array([bool(own_line(each)) for each in stacks])[events.stack]
    own_calls = np.flatnonzero(events.is_kind(*CALL_KINDS) & has_line)
    own_calls = own_calls[np.argsort(events.start[own_calls], kind="stable")]
    for direction, functions in (("HtoD", _UPLOADS), ("DtoH", _READS)):
        is_copy = events.detail_of("direction") == DIRECTIONS.index(direction)
        copies = np.flatnonzero(is_copy & (events.stack == 0) & (events.launch != UNKNOWN))
        if not len(copies) or not len(own_calls):
            continue
        calls = events.launch[copies]
        evidence = samples[np.array([_is_in(each, functions) for each in sampled], bool)[which]]
        found = _sampled_at(events, evidence, calls)
        if direction == "HtoD":
            found = np.where(found > 0, found, _first_users(events, own_calls, calls))
        stack[copies] = stack[calls] = _from_neighbours(events, own_calls, calls, found, stacks)
    waits: Mask = np.array([_is_waiting(each, places) for each in sampled], bool)[which]
    name, names = events.name.copy(), {name: at for at, name in enumerate(events.names)}
    name[samples[waits]] = intern(names, [WAITING_FOR_JAX] * int(waits.any()))
    return replace(events, stack=stack, stacks=tuple(stacks), name=name, names=tuple(names))


def _sampled_at(events: Events, samples: Indices, calls: Indices) -> Indices:
    """The stack of the sample that each call lies in or ends. None while threads were on different ones."""
    found, clash = np.zeros(len(calls), np.intp), np.zeros(len(calls), bool)
    for part in positions_by(events.lane[samples]).values():
        own = samples[part[np.argsort(events.start[samples[part]])]]
        # Samples leave out the time of a copy's call, so one of them touches either of its ends.
        latest = np.searchsorted(events.start[own], events.end[calls], "right") - 1
        touches = (latest >= 0) & (events.end[own[latest]] >= events.start[calls])
        stack = events.stack[own[latest]]
        clash |= touches & (found > 0) & (found != stack)
        found[touches] = stack[touches]
    return found * ~clash


def _first_users(events: Events, own_calls: Indices, uploads: Indices) -> Indices:
    """The stack of the first call that waited for the event which was recorded after each upload."""
    waits = own_calls[events.linked[own_calls] != UNKNOWN][::-1]
    user = np.zeros(len(events), np.intp)
    user[events.linked[waits]] = events.stack[waits]
    records = np.flatnonzero(np.array(["EventRecord" in name for name in events.names])[events.name])
    records = records[np.argsort(events.start[records], kind="stable")]
    found, records_on = np.zeros(len(uploads), np.intp), positions_by(events.lane[records])
    for lane, part in positions_by(events.lane[uploads]).items():
        own = records[records_on[lane]]
        found[part] = np.append(user[own], 0)[np.searchsorted(events.start[own], events.end[uploads[part]])]
    return found


def _from_neighbours(
    events: Events, own_calls: Indices, calls: Indices, found: Indices, stacks: list[Stack]
) -> Indices:
    """Fills in the copies that were over too soon for a sample. `stacks` grows.

    They get the stack of the others between the same two calls if those agree, or else what the two share.
    """
    if len(np.unique(events.lane[own_calls])) > 1:
        return found
    following = np.searchsorted(events.start[own_calls], events.start[calls])
    around = np.r_[0, events.stack[own_calls], 0].astype(np.int64)
    found = found.copy()
    for pair, part in positions_by(around[following] * len(events.stacks) + around[following + 1]).items():
        seen = [stacks[stack] for stack in np.unique(found[part]).tolist() if stack]
        ends = [stacks[stack] for stack in divmod(pair, len(events.stacks))]
        lines = {own_line(each) for each in seen}
        shared = seen[0] if len(lines) == 1 else tuple(f for f in common_start(*ends) if f.role == "user")
        if shared not in stacks:
            stacks.append(shared)
        found[part[found[part] == 0]] = stacks.index(shared)
    return found
