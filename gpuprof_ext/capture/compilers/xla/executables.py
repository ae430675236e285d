"""The programs that JAX has compiled for GPUs, and still holds."""

import re
import sys
from collections.abc import Hashable
from contextlib import suppress
from functools import cached_property
from typing import Any

from .hlo import Module, kernel_name

_FUSION = re.compile(r"^ +(?:ROOT )?%?(\S+) = .*? fusion\(", re.MULTILINE)


class Program:
    """Most programs did not run in the trace, so each part is read only once it is needed."""

    def __init__(self, executable: Any) -> None:
        # A copy, which does not keep the executable and its memory on the GPU alive.
        self._hlo = executable.hlo_modules()[0]
        self.name: str = self._hlo.name
        frames = executable.traceback.frames if executable.traceback else ()
        # What was running when it was compiled: files, each with a function and with a line.
        self.callers: set[tuple[str, str | int]] = {
            (frame.file_name, place)
            for frame in frames
            for place in (frame.function_name.rpartition(".")[2], frame.line_num)
        }

    @cached_property
    def fusions(self) -> frozenset[str]:
        return frozenset(map(kernel_name, _FUSION.findall(self._hlo.to_string())))

    @cached_property
    def module(self) -> Module:
        return Module(self._hlo.to_string())


_known: dict[Hashable, Program] = {}


def gpu_backends() -> list[Any]:
    # The public ways to the backends would start them.
    jax = sys.modules.get("jax")
    started = sys.modules["jax._src.xla_bridge"]._backends if hasattr(jax, "jit") else {}
    return [backend for platform, backend in list(started.items()) if platform != "cpu"]


def live_programs() -> list[Program]:
    live = {
        # An address is reused, and a fingerprint leaves out scopes and lines.
        (id(each), each.fingerprint, hash(each.traceback)): each
        for backend in gpu_backends()
        for each in backend.live_executables()
    }
    for key in _known.keys() - live.keys():
        del _known[key]
    for key in [key for key in live if key not in _known]:
        # XLA raises this for an executable that has no HLO.
        with suppress(RuntimeError):
            _known[key] = Program(live[key])
    return list(_known.values())
