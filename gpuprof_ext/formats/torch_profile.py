"""Events from a finished ``torch.profiler.profile``, by way of a temporary file."""

import json
import os
import re
import tempfile
from typing import Any
from weakref import WeakKeyDictionary

from ..model.errors import OptionError
from ..model.events import Events
from .registry import read_file

_FROM_EVENT_LIST = (
    "torch exports a profile only once, and this one was already exported, so it was read from its list of "
    "events, which may lack stacks, copy sizes, grids and memory. Open the exported file for those."
)
_PYTHON_FUNCTION = re.compile(r"<built-in |nn\.Module: |.*\(\d+\): ")
# What has been read, by the inner profiler, which torch replaces for each cycle of a schedule.
_read: WeakKeyDictionary[Any, Events] = WeakKeyDictionary()


def read_profile(profile: Any) -> Events:
    if not hasattr(profile, "export_chrome_trace"):
        raise OptionError(
            f"Cannot open an object of type {type(profile).__name__}: "
            "give a path, a URL or a finished torch.profiler.profile."
        )
    inner = getattr(profile, "profiler", profile)
    results = getattr(inner, "kineto_results", None)
    if results is None:
        raise OptionError(
            "This profile has not finished recording: open it after its `with` block or stop()."
        )
    if inner not in _read:
        with tempfile.TemporaryDirectory(prefix="gpuprof-") as folder:
            path = os.path.join(folder, "profile.json")
            try:
                profile.export_chrome_trace(path)
            except RuntimeError:
                _write_event_list(results, path)
                _read[inner] = read_file(path).warn(_FROM_EVENT_LIST)
            else:
                _read[inner] = read_file(path)
    return _read[inner]


def _write_event_list(results: Any, path: str) -> None:
    events = [event for event in results.events() if event.name() != "[memory]"]
    base = min((event.start_ns() for event in events if event.start_ns() > 0), default=0)
    with open(path, "w", encoding="utf-8") as file:
        file.write(f'{{"schemaVersion": 1, "baseTimeNanoseconds": {base}, "traceEvents": [\n')
        file.write(",\n".join(_event_json(event, base) for event in events))
        file.write("\n]}")


def _event_json(event: Any, base: int) -> str:
    category = _category(event)
    args = {"Input Dims": event.shapes(), "Input type": event.dtypes()} if event.shapes() else {}
    if category not in ("cpu_op", "user_annotation", "gpu_user_annotation", "python_function"):
        args["correlation"] = event.correlation_id()
    # The members of a JSON object, without its braces. Older releases lack them.
    metadata = event.metadata_json().strip(", \n") if hasattr(event, "metadata_json") else ""
    fields = {
        "ph": "X",
        "cat": category,
        "name": event.name(),
        "pid": event.device_index(),
        "tid": event.device_resource_id(),
        "ts": (event.start_ns() - base) / 1000,
        "dur": event.duration_ns() / 1000,
    }
    members = ", ".join(filter(None, (json.dumps(args)[1:-1], metadata)))
    return f'{json.dumps(fields)[:-1]}, "args": {{{members}}}}}'


def _category(event: Any) -> str:
    name = event.name()
    on_gpu = event.device_type().name != "CPU"
    if event.is_user_annotation():
        return "gpu_user_annotation" if on_gpu else "user_annotation"
    if on_gpu:
        if name.startswith(("Memcpy ", "Memset ")):
            return f"gpu_{name[:6].lower()}"
        return "cuda_sync" if re.fullmatch(r"\w+ Sync|Stream Wait Event", name) else "kernel"
    if _PYTHON_FUNCTION.match(name):
        return "python_function"
    if call := re.match(r"(cuda|hip|cu)[A-Z]\w*$", name):
        return "cuda_driver" if call[1] == "cu" else "cuda_runtime"
    return "overhead" if event.device_index() < 0 else "cpu_op"
