"""C++ kernel names, as their source spells them."""

import ctypes
from ctypes import c_char_p, c_void_p
from functools import cache, lru_cache
from typing import Any


@cache
def _runtime() -> tuple[Any, Any]:
    runtime = ctypes.CDLL("libstdc++.so.6")
    demangler = ctypes.CFUNCTYPE(c_void_p, c_char_p, c_void_p, c_void_p, c_void_p)(
        ("__cxa_demangle", runtime)
    )
    return demangler, ctypes.CFUNCTYPE(None, c_void_p)(("free", runtime))


@lru_cache(4096)
def demangle(name: str) -> str:
    if not name.startswith("_Z"):
        return name
    demangler, free = _runtime()
    if not (address := demangler(name.encode(), None, None, None)):
        return name
    plain = ctypes.string_at(address).decode(errors="replace")
    free(address)
    return plain
