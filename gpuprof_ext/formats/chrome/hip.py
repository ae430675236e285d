"""The sizes of ROCm's kernels, which Kineto takes from the arguments of their launches."""

from dataclasses import replace

import numpy as np

from ...model.events import UNKNOWN, Events, Kind

# These take a global work size where the other launches take a number of blocks.
_IN_THREADS = ("hipExtModuleLaunchKernel", "hipHccModuleLaunchKernel")


def with_grids_in_blocks(events: Events) -> Events:
    """Give each kernel its grid in blocks. The call keeps the one it was given, so this is done only once."""
    by_hip = np.array([name.startswith("hip") for name in events.names], bool)
    if not by_hip.any():
        return events
    kernels = np.flatnonzero((events.kind == Kind.KERNEL) & (events.launch != UNKNOWN))
    kernels = kernels[by_hip[events.name[events.launch[kernels]]]]
    calls, count = events.launch[kernels], len(events.details)
    in_threads = np.array([name.startswith(_IN_THREADS) for name in events.names], bool)[events.name[calls]]
    keys = (events.detail[kernels] * np.int64(count) + events.detail[calls]) * 2 + in_threads
    _, example, which = np.unique(keys, return_index=True, return_inverse=True)
    ran, asked = (events.details[events.detail[each[example]]] for each in (kernels, calls))
    # Older releases write the sizes on the call alone.
    for field in ("grid", "block"):
        ran[field] = np.where(ran[field] == UNKNOWN, asked[field], ran[field])
        asked[field] = np.where(asked[field] == UNKNOWN, ran[field], asked[field])
    ran["shared_bytes"] = np.where(ran["shared_bytes"] == UNKNOWN, asked["shared_bytes"], ran["shared_bytes"])
    threads = in_threads[example] & (ran["grid"] == asked["grid"]).all(axis=1)
    grid, block = ran["grid"][threads], ran["block"][threads]
    ran["grid"][threads] = np.where((grid >= 0) & (block > 0), -(-grid // np.maximum(block, 1)), UNKNOWN)
    detail = events.detail.copy()
    detail[kernels] = count + which
    detail[calls[in_threads]] = count + len(example) + which[in_threads]
    return replace(events, detail=detail, details=np.concatenate((events.details, ran, asked)))
