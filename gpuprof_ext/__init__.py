"""The GPU profiler that lives in the notebook: ``%load_ext gpuprof_ext``, then ``%%gputrace``."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .model.version import VERSION as __version__

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from .comparison import compare as compare
    from .measurement import measure_memory as measure_memory
    from .model.errors import GpuprofError as GpuprofError
    from .recording import annotate as annotate
    from .recording import record as record
    from .recording import step as step
    from .remote.job import Job as Job
    from .remote.job import load as load
    from .remote.listener import listen as listen
    from .trace import Trace as Trace
    from .trace import last as last

# Loaded on first use, which keeps %load_ext quick.
_HOMES = {
    "GpuprofError": "model.errors",
    "Job": "remote.job",
    "Trace": "trace",
    "annotate": "recording",
    "compare": "comparison",
    "last": "trace",
    "listen": "remote.listener",
    "load": "remote.job",
    "measure_memory": "measurement",
    "record": "recording",
    "step": "recording",
}
__all__ = ["__version__", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f".{_HOMES[name]}", __name__), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)


def load_ipython_extension(shell: "InteractiveShell") -> None:
    import_module(".magics", __name__).load(shell)


def unload_ipython_extension(shell: "InteractiveShell") -> None:
    import_module(".magics", __name__).unload(shell)
