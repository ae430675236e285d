"""The names of the torch modules in a recording's stacks. The collector knows only their addresses."""

import gc
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from ctypes import PYFUNCTYPE, c_int, c_uint32, c_void_p
from functools import cache
from traceback import walk_stack
from typing import Any

from ..cupti import library
from ..decode.raw import FrameRole, Raw, Stream
from .threads import frames_of_others

# What torch.compile puts between a model and its children.
_WRAPPED = "_orig_mod"
_LEAST_PAUSE_NS = 100_000


class ModuleNames:
    """Holds no module: they are named while they run, since many a model does not outlive its cell."""

    def __init__(self) -> None:
        # For each outermost module, the qualified names in it, by the collector's numbers.
        self.tables: list[dict[str, str]] = []
        # The start and end of each naming that kept the GIL from the traced code for long.
        self.pauses: list[tuple[int, int]] = []
        self._named: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._sought: set[str] = set()
        self._deaths: list[weakref.finalize[Any, Any]] = []

    def name_running(self) -> None:
        for module in _outermost_running():
            began, known = time.monotonic_ns(), len(self.tables)
            self._name(module)
            if len(self.tables) > known and (ended := time.monotonic_ns()) - began >= _LEAST_PAUSE_NS:
                self.pauses.append((began, ended))

    def _name(self, root: Any) -> None:
        if self._named.get(id(root)) is root:
            return
        self._named[id(root)] = root
        try:
            children = list(root.named_modules())
        except RuntimeError:  # the code is changing the model at this moment
            del self._named[id(root)]
            return
        self.tables.append({str(_number(each)): _plain(name) for name, each in children})
        addresses = [(id(each), id(type(each))) for _, each in children]
        self._deaths.append(weakref.finalize(root, self._forget, addresses))

    def _forget(self, addresses: list[tuple[int, int]]) -> None:
        for address, kind in addresses:
            # A child can outlive its parent.
            if address not in self._named:
                _name_module()(address, kind, True)

    def names_in(self, raw: Raw) -> list[dict[str, str]]:
        """A module whose calls were too short to be caught running is looked for among all objects."""
        missed = _roots_with_children(raw).difference(*self.tables, self._sought)
        self._sought |= missed
        if missed and (module_class := getattr(sys.modules.get("torch.nn"), "Module", None)):
            for each in gc.get_objects():
                if issubclass(type(each), module_class) and str(_number(each)) in missed:
                    self._name(each)
        return list(self.tables)

    def close(self) -> None:
        for death in self._deaths:
            death.detach()


@cache
def _name_module() -> Callable[[int, int, bool], int]:
    """It keeps the GIL, which would otherwise go to and fro with the traced code for each module."""
    return PYFUNCTYPE(c_uint32, c_void_p, c_void_p, c_int)(("gp_name_module", library.load()))


def _number(module: Any) -> int:
    return int(_name_module()(id(module), id(type(module)), False))


def _plain(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != _WRAPPED)


def _outermost_running() -> Iterator[Any]:
    for innermost in frames_of_others().values():
        calls = [frame for frame, _ in walk_stack(innermost) if frame.f_code.co_name == "_wrapped_call_impl"]
        if calls and hasattr(module := calls[-1].f_locals.get("self"), "named_modules"):
            yield module


def _roots_with_children(raw: Raw) -> set[str]:
    roots: list[int | None] = [None]
    found = set()
    for parent, _, _, number, role in raw.records(Stream.FRAMES).tolist():
        root = roots[parent]
        if role == FrameRole.MODULE and root is not None:
            found.add(str(root))
        roots.append(number if role == FrameRole.MODULE and root is None else root)
    return found
