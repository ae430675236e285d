"""Giving back the GPU memory that the user never asked to keep."""

import gc
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..backends.pools import other_pools, torch_devices, torch_pool
from ..errors import Unavailable
from . import roots
from .search import search


@dataclass(frozen=True)
class Released:
    cleared: tuple[str, ...]
    array_bytes: int  # of tensors and arrays that died
    regained_bytes: int  # given back to the driver, so free for any process


def release(shell: Any, devices: list[int], warnings: list[str]) -> Released:
    allocated, reserved = _held(devices)
    cleared = _forget_hidden_holders(shell, warnings)
    gc.collect()
    try:
        if torch_devices():
            sys.modules["torch"].cuda.empty_cache()
    except RuntimeError as error:
        warnings.append(
            f"torch could not empty its cache ({str(error).splitlines()[0]}): restart the kernel."
        )
    allocated_now, reserved_now = _held(devices)
    return Released(cleared, max(allocated - allocated_now, 0), max(reserved - reserved_now, 0))


def _forget_hidden_holders(shell: Any, warnings: list[str]) -> tuple[str, ...]:
    """Outputs that hold no GPU memory stay."""
    hidden = roots.hidden_holders(shell)
    reaches = search([root.value for root in hidden], roots.boundary(shell), warnings)
    holding = [root for root, reach in zip(hidden, reaches, strict=True) if reach.routes]
    for root in holding:
        roots.forget(shell, root)
    return tuple(root.names[0] for root in holding)


def _held(devices: list[int]) -> tuple[int, int]:
    pools = [pool for device in devices for pool in other_pools(device)]
    with suppress(Unavailable):  # the report that follows says so
        pools += map(torch_pool, devices)
    return sum(pool.allocated for pool in pools), sum(pool.reserved for pool in pools)
