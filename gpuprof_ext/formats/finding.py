"""Which of a folder's files are its traces. Profilers leave one recording there in several forms."""

import re
from collections import defaultdict
from contextlib import suppress
from datetime import datetime, timedelta

from ..model.errors import TraceFileError
from .files.folders import File, files_in, is_folder, subfolder
from .registry import FORMATS

ENDINGS = [each.suffix + packing for each in FORMATS for packing in ("", ".gz")]
_TRACE = re.compile(f"({'|'.join(map(re.escape, ENDINGS))})$", re.IGNORECASE)
_XPLANE = re.compile(r"\.xplane\.pb(\.gz)?$")
# Where JAX and TensorFlow, and then Keras, put a folder for each run.
_RUNS = ("plugins/profile", "train/plugins/profile")
_IN_RUN = re.compile(r"(.*plugins[/\\]profile)[/\\]([^/\\]+)[/\\][^/\\]+(::.*)?")
# Each host names the run by its own clock.
_SAME_RUN = timedelta(minutes=1)


def trace_files(folder: str) -> tuple[list[File], list[str]]:
    """One file for each recording, and warnings."""
    runs = next((path for name in _RUNS if (path := subfolder(folder, name))), folder)
    files = files_in(runs, _TRACE) or files_in(folder, _TRACE)
    if logs := [file for file in files if _XPLANE.search(file.name)]:
        # Beside them lie the same events as JSON, cut at a million.
        stems = {_XPLANE.sub("", file.name) for file in logs}
        copies = {"perfetto_trace.json.gz", *(f"{stem}.trace.json.gz" for stem in stems)}
        latest, warnings = _latest_run(logs)
        return [*latest, *(f for f in files if f.name not in copies and not _XPLANE.search(f.name))], warnings
    paths = {file.path.removesuffix(".gz") for file in files}
    exported = {path.replace(".sqlite", ".nsys-rep") for path in paths if ".sqlite" in path}
    return [file for file in files if file.path.removesuffix(".gz") not in exported], []


def log_files(path: str) -> tuple[list[str], list[str]]:
    """As `trace_files` if the path is a log folder of JAX or TensorFlow, and otherwise nothing."""
    with suppress(TraceFileError):
        files, warnings = trace_files(path) if is_folder(path) else ([], [])
        if all(_XPLANE.search(file.name) for file in files):
            return [file.path for file in files], warnings
    return [], []


def _latest_run(files: list[File]) -> tuple[list[File], list[str]]:
    """In each log folder, as TensorBoard shows it."""
    chosen: list[File] = []
    warnings = []
    logs: defaultdict[str, list[tuple[str, File]]] = defaultdict(list)
    for file in files:
        found = _IN_RUN.fullmatch(file.path)
        logs[found[1] if found else file.path].append((found[2] if found else "", file))
    for runs in logs.values():
        last = max(run for run, _ in runs)
        by_host = {file.name: file for run, file in sorted(runs) if _is_part_of(run, last)}
        chosen += by_host.values()
        if len(by_host) < len(runs):
            warnings.append(
                f"The folder holds several runs. This is the latest, {last}: give another's folder for that."
            )
    return chosen, warnings


def _is_part_of(run: str, last: str) -> bool:
    try:
        earlier, later = (datetime.strptime(name, "%Y_%m_%d_%H_%M_%S") for name in (run, last))
    except ValueError:
        return run == last
    return later - earlier < _SAME_RUN
