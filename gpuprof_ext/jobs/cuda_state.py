"""Whether this process has any use for the GPU."""

import ctypes
import os

from ..capture.driver import Driver


def has_started_cuda() -> bool:
    """Asks without loading the driver into a launcher or a helper."""
    try:
        ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return Driver().device_count() is not None
