"""Runs at the start of each Python under %%gputrace or `gpuprof run`.

That may be any Python from 3.6 up, in any environment, so this imports nothing of the package before it must.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.normpath(os.path.join(_HERE, "..", "..", ".."))
# Recording starts once one of these is imported: by then the process has the CUPTI that suits it.
_GPU_LIBRARIES = frozenset(
    ("torch", "cupy", "jax", "numba.cuda", "triton", "tensorflow", "warp", "pycuda", "cuda.bindings")
)


def _module(name: str) -> "Any":
    """From the parent's copy of the package, which need not be installed here."""
    import importlib.util

    if "gpuprof_ext" not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location("gpuprof_ext", f"{_PACKAGE}/__init__.py")
        package = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(package)
        sys.modules["gpuprof_ext"] = package
    return importlib.import_module(f"gpuprof_ext.remote.{name}")


def _record() -> None:
    folder = _trace_folder()
    try:
        child = _module("spawn.child") if folder else None
    except Exception:
        # This Python is too old or has no numpy. The injected collector records it, without its lines.
        return
    if child:
        child.record(folder)


def _trace_folder() -> str:
    """Empty once the parent's trace has ended, as for a worker that a long-lived child starts later."""
    folder = os.environ.get("GPUPROF_PARENT", "")
    if folder and not os.path.isdir(folder):
        del os.environ["GPUPROF_PARENT"]
        if os.environ.pop("GPUPROF_INJECT_FOLDER", None):
            os.environ.pop("CUDA_INJECTION64_PATH", None)
        return ""
    return folder


class _ImportWatcher:
    """Starts the recording when the first import of a GPU library has ended."""

    def __init__(self) -> None:
        self._busy = False

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if self._busy or name not in _GPU_LIBRARIES:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and type(spec.loader).__name__ in ("SourceFileLoader", "SourcelessFileLoader"):
            setattr(spec.loader, "exec_module", self._execute)  # noqa: B010
        return spec

    def _execute(self, module: "Any") -> None:
        spec = module.__spec__
        del spec.loader.exec_module
        was_busy, self._busy = self._busy, True
        try:
            spec.loader.exec_module(module)
        finally:
            self._busy = was_busy
        if not was_busy:
            # Taking this out of sys.meta_path could make another thread's import skip a finder.
            self._busy = True
            spec._initializing = False
            _record()


def _run_users_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


def _begin() -> None:
    if _trace_folder():
        sys.meta_path.insert(0, _ImportWatcher())
    if os.environ.get("GPUPROF_LISTEN"):
        try:
            _module("attach.listener").listen()
        except Exception as error:
            print(f"gpuprof: process {os.getpid()} does not listen: {error}", file=sys.stderr)
    _run_users_sitecustomize()


if __name__ == "sitecustomize":
    _begin()
