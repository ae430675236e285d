"""What the CUDA driver knows, if this process has already started it.

Nothing here starts it: that would fix CUDA_VISIBLE_DEVICES for good, and break later forks.
"""

import ctypes
import os
import sys
import uuid


def _started_driver() -> ctypes.CDLL | None:
    try:
        if sys.platform == "win32":
            driver = ctypes.CDLL("nvcuda.dll")
        else:
            driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return None
    return driver if driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0 else None


def visible_uuids() -> list[str] | None:
    """The devices in CUDA's order, or None before it has started. A MIG instance has its own UUID."""
    if not (driver := _started_driver()):
        return None
    count, raw = ctypes.c_int(), ctypes.create_string_buffer(16)
    driver.cuDeviceGetCount(ctypes.byref(count))
    uuids = []
    for device in range(count.value):
        failed = driver.cuDeviceGetUuid_v2(raw, device)
        uuids.append("" if failed else str(uuid.UUID(bytes=raw.raw)))
    return uuids


def has_context(device: int) -> bool:
    """Whether this process has the device's primary context, the one that all frameworks share."""
    flags, active = ctypes.c_uint(), ctypes.c_int()
    if driver := _started_driver():
        driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active))
    return bool(active.value)


def bare_uuid(text: str) -> str:
    """NVML and DCGM put a prefix before a UUID, and CUDA does not."""
    return text.removeprefix("GPU-").removeprefix("MIG-").lower()
