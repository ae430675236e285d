"""Whether NVTX ranges reach the collector."""

import os
import sys

from . import library

# Each of these holds its own copy of NVTX: a name for it, its module, and its push and pop.
_PROBES = (
    ("torch", "torch._C._nvtx", "rangePushA", "rangePop"),
    ("CuPy", "cupy_backends.cuda.libs.nvtx", "RangePush", "RangePop"),
    ("the nvtx package", "nvtx", "push_range", "pop_range"),
)


def unseen_ranges() -> list[str]:
    """Warnings on ranges that will be missing. Call it before recording: it pushes ranges of its own."""
    library.offer_to_nvtx()
    if (tool := os.environ[library.NVTX_VARIABLE]) != library.PATH:
        return [
            f"NVTX ranges are missing: {library.NVTX_VARIABLE} sends them to {tool}. Unset it to see them."
        ]
    deaf = [name for name, *probe in _PROBES if not _arrives(*probe)]
    return [
        f"NVTX ranges from {name} are missing: it made its first NVTX call before gpuprof_ext was loaded. "
        "Restart the kernel and load the extension first."
        for name in deaf
    ]


def _arrives(module_name: str, push: str, pop: str) -> bool:
    module = sys.modules.get(module_name)
    if not hasattr(module, push):
        return True
    before = library.load().gp_nvtx_pushes()
    getattr(module, push)("gpuprof")
    getattr(module, pop)()
    return bool(library.load().gp_nvtx_pushes() > before)
