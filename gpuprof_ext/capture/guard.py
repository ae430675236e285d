"""Whether this process can be traced now. If not, a Refusal says why."""

import os
import sys
from importlib.util import find_spec

from .cupti import libcupti, library
from .driver import Driver
from .python.torch_hooks import torch_is_profiling
from .settings import Refusal


def injected_tool() -> str:
    injected = os.environ.get("CUDA_INJECTION64_PATH", "")
    # Some clusters set "none" to mean that nothing is injected.
    return "" if injected.lower() == "none" or injected == library.PATH else injected


def give_way_to_other_tools() -> None:
    if injected := injected_tool():
        tool = "Nsight Systems" if "NSYS_PROFILING_SESSION_ID" in os.environ else "another tool"
        raise Refusal(
            f"{tool} is injected into this process (CUDA_INJECTION64_PATH is {injected}), "
            "and only one can use CUPTI; start Python without it to trace here"
        )
    if torch_is_profiling():
        raise Refusal("torch.profiler is active, and only one tool can use CUPTI; stop it to trace here")
    jax_state = getattr(sys.modules.get("jax._src.profiler"), "_profile_state", None)
    if getattr(jax_state, "profile_session", None):
        raise Refusal("JAX's profiler is active, and only one tool can use CUPTI; stop it to trace here")


def require_gpu() -> Driver:
    if sys.platform != "linux":
        raise Refusal("tracing needs Linux, though saved traces open anywhere")
    try:
        driver = Driver()
    except OSError:
        raise Refusal(
            "no NVIDIA driver was found (libcuda.so.1); in a container, start it with --gpus all"
        ) from None
    if not driver.has_gpu():
        raise Refusal("no GPU is visible to this process; check nvidia-smi and CUDA_VISIBLE_DEVICES")
    return driver


def require_cupti(driver_major: int | None) -> libcupti.Cupti:
    install = libcupti.install_command(driver_major)
    if not (path := libcupti.find(driver_major)):
        raise Refusal(f"CUPTI, NVIDIA's tracing library, was not found; run `{install}`")
    found = libcupti.load(path)
    if found.version < libcupti.OLDEST_VERSION:
        raise Refusal(
            f"CUPTI {libcupti.release_of(found.version)} ({path}) is older than 12.6; "
            f"use a framework built for CUDA 12.6 or later, or without one run `{install} --upgrade`"
        )
    return found


def _portable_install(found: libcupti.Cupti) -> str:
    """Commands that leave the installed CUPTI alone, since torch pins it."""
    if found.version < 130000:
        return '`pip install "cuda-bindings<13" && pip install --no-deps cupti-python==12.8.0`'
    # Not every CUPTI has a cupti-python of its own number.
    return f'`pip install "cupti-python<={libcupti.release_of(found.version)}.99"`'


def choose_collector(wanted: str, found: libcupti.Cupti) -> str:
    if wanted != "portable" and library.is_built():
        return "native"
    if wanted != "native" and find_spec("cupti"):
        return "portable"
    portable = _portable_install(found)
    if wanted == "portable":
        raise Refusal(f"the portable collector needs cupti-python; run {portable}")
    raise Refusal(
        "the native collector was not built; install a C compiler and then this package again, "
        f"or for the slower portable collector run {portable}"
    )
