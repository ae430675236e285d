"""Events with their indices looked up, so that two can be compared whatever their order."""

import numpy as np


def resolved(events, sources=True):
    """Everything that an export keeps."""
    names = np.argsort(np.argsort(np.array(events.names, object)))[events.name]
    events = events.take(
        np.lexsort((names, events.correlation, events.lane, events.kind, events.end, events.start))
    )
    stacks = events.stacks
    if not sources:
        stacks = [tuple(frame._replace(source="") for frame in stack) for stack in stacks]
    return {
        "start": events.start.tolist(),
        "end": events.end.tolist(),
        "kind": events.kind.tolist(),
        "correlation": events.correlation.tolist(),
        "name": [events.names[index] for index in events.name],
        "lane": [events.lanes[index] for index in events.lane],
        "args": [events.arg_sets[index] for index in events.args],
        "stack": [stacks[index] for index in events.stack],
        "detail": events.details[events.detail].tobytes(),
        "sequence": events.sequence.tolist(),
        "linked": [
            None if at < 0 else (events.start[at], events.end[at], events.lane[at]) for at in events.linked
        ],
        "counters": [
            (c.name, c.process, c.device, c.unit, c.track, c.time.tolist(), c.value.tolist())
            for c in events.counters
        ],
        "processes": events.processes,
        "origin_ns": events.origin_ns,
        "provenance": vars(events.provenance) | {"file": ""},
        "losses": events.losses,
        "warnings": events.warnings,
    }
