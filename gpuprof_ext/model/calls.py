"""What a host call does, told from its name. CUDA's runtime and driver and HIP all follow one pattern."""

import re

import numpy as np

from .events import CALL_KINDS, UNKNOWN, Events, Mask

_SYNCHRONIZE = re.compile(r"(Device|Ctx|Thread|Stream|Event)Synchronize")
_PAGEABLE = 1
_DEVICE_TO_HOST = 2


def calls_named(events: Events, pattern: re.Pattern[str]) -> Mask:
    matching = np.array([bool(pattern.search(name)) for name in events.names], bool)
    return events.is_kind(*CALL_KINDS) & matching[events.name]


def blocking_calls(events: Events) -> Mask:
    """Host calls that return only when the GPU has caught up.

    These are the synchronising calls, and copies to pageable memory, which wait even if named Async.
    """
    blocking = calls_named(events, _SYNCHRONIZE)
    blocking |= calls_named(events, re.compile(r"^(?!.*Async).*Memcpy"))
    downloads = (events.details["direction"] == _DEVICE_TO_HOST) & (
        events.details["destination"] == _PAGEABLE
    )
    launches = events.launch[downloads[events.detail]]
    blocking[launches[launches != UNKNOWN]] = True
    return blocking
