"""Each GPU's memory at this moment, split by who has it."""

from dataclasses import dataclass, field

from .backends import nvml
from .backends.pools import Pool, other_pools, torch_devices, torch_gpu, torch_pool
from .backends.shares import Family, Shares, process_name
from .errors import Unavailable

# NVML's total exceeds the sum of its processes by a few MiB for each. That is the driver's.
_OVERHEAD_PER_PROCESS = 32 * 2**20


@dataclass(frozen=True)
class Usage:
    """One GPU. The six parts add up to the total. None means unknown."""

    device: int
    name: str
    total_bytes: int | None
    tensor_bytes: int | None
    cache_bytes: int | None
    rest_bytes: int | None = None
    other_bytes: int | None = None
    driver_bytes: int | None = None
    free_bytes: int | None = None
    uuid: str = field(default="", repr=False)
    pools: tuple[Pool, ...] = field(default=(), repr=False)
    processes: tuple[tuple[str, int | None], ...] = field(default=(), repr=False)  # the others, largest first


def current_usage(warnings: list[str]) -> list[Usage]:
    """The GPUs that this process can use, in CUDA's order."""
    found: dict[int, Usage] = {}
    try:
        with nvml.opened(warnings) as devices:
            numbers = nvml.cuda_numbers(devices, warnings)
            for device in devices:
                if (number := numbers.get(device.uuid)) is not None:
                    found[number] = _usage(number, device, warnings)
        if not found:
            warnings.append("NVML lists no GPU that is visible to this process: check CUDA_VISIBLE_DEVICES.")
    except Unavailable as error:
        warnings.append(str(error))
    for number in set(torch_devices()) - found.keys():
        name, _, total = torch_gpu(number)
        tensors, cache, pools = _own_pools(number, warnings)
        found[number] = Usage(number, name, total, tensors, cache, pools=pools)
    return [found[number] for number in sorted(found)]


def _own_pools(number: int, warnings: list[str]) -> tuple[int | None, int | None, tuple[Pool, ...]]:
    try:
        torch = torch_pool(number)
    except Unavailable as error:
        warnings.append(f"{error} Its memory is part of the rest of this process.")
        return None, None, tuple(other_pools(number))
    return torch.allocated, torch.reserved - torch.allocated, (torch, *other_pools(number))


def _usage(number: int, device: nvml.Device, warnings: list[str]) -> Usage:
    tensors, cache, pools = _own_pools(number, warnings)
    total = driver = used = free = rest = other = None
    shares: Shares | None = None
    try:
        total, driver, used, free = device.memory()
    except Unavailable as error:
        warnings.append(str(error))
    try:
        shares = Family().shares(device)
    except Unavailable as error:
        warnings.append(str(error))
    processes: list[tuple[str, int | None]] = []
    if shares:
        rest = max(shares.own - (tensors or 0) - (cache or 0), 0)
        processes = [(f"its child {process_name(pid)}", size) for pid, size in shares.children.items()]
        processes += [(process_name(pid), size) for pid, size in shares.others.items()]
        processes.sort(key=lambda process: -(process[1] or 0))
    if shares and used is not None and driver is not None:
        other = max(used - shares.own, 0)
        unlisted = other - sum(size or 0 for _, size in processes)
        if 0 < unlisted <= _OVERHEAD_PER_PROCESS * (len(processes) + 1):
            other, driver = other - unlisted, driver + unlisted
    return Usage(
        number,
        device.name,
        total,
        tensors,
        cache,
        rest,
        other,
        driver,
        free,
        device.uuid,
        pools,
        tuple(processes),
    )
