"""Each GPU's memory at this moment, split by who has it."""

from dataclasses import dataclass, field, replace

from .backends import nvml
from .backends.pools import Pool, other_pools, torch_devices, torch_gpu, torch_pool
from .backends.shares import Family, process_name
from .errors import Unavailable, noted_in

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
    with noted_in(warnings), nvml.opened(warnings) as devices:
        numbers = nvml.cuda_numbers(devices, warnings)
        for device in devices:
            if (number := numbers.get(device.uuid)) is not None:
                found[number] = _with_nvml(_from_pools(number, device.name, None, warnings), device, warnings)
        if not found:
            warnings.append("NVML lists no GPU that is visible to this process: check CUDA_VISIBLE_DEVICES.")
    for number in set(torch_devices()) - found.keys():
        name, _, total = torch_gpu(number)
        found[number] = _from_pools(number, name, total, warnings)
    return [found[number] for number in sorted(found)]


def _from_pools(number: int, name: str, total: int | None, warnings: list[str]) -> Usage:
    pools = tuple(other_pools(number))
    try:
        pool = torch_pool(number)
    except Unavailable as error:
        warnings.append(f"{error} Its memory is part of the rest of this process.")
        return Usage(number, name, total, None, None, pools=pools)
    return Usage(number, name, total, pool.allocated, pool.reserved - pool.allocated, pools=(pool, *pools))


def _with_nvml(gpu: Usage, device: nvml.Device, warnings: list[str]) -> Usage:
    gpu, memory = replace(gpu, uuid=device.uuid), None
    with noted_in(warnings):
        memory = device.memory()
        gpu = replace(gpu, total_bytes=memory.total, driver_bytes=memory.driver, free_bytes=memory.free)
    with noted_in(warnings):
        shares = Family().shares(device)
        rest = max(shares.own - (gpu.tensor_bytes or 0) - (gpu.cache_bytes or 0), 0)
        processes = [(process_name(pid), size) for pid, size in shares.others.items()]
        processes[:0] = [(f"its child {process_name(pid)}", size) for pid, size in shares.children.items()]
        processes.sort(key=lambda process: -(process[1] or 0))
        gpu = replace(gpu, rest_bytes=rest, processes=tuple(processes))
        if memory:
            other = max(memory.used - shares.own, 0)
            unlisted = other - sum(size or 0 for _, size in processes)
            overhead = unlisted if 0 < unlisted <= _OVERHEAD_PER_PROCESS * (len(processes) + 1) else 0
            gpu = replace(gpu, other_bytes=other - overhead, driver_bytes=memory.driver + overhead)
    return gpu
