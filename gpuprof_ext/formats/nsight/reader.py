"""Events from an SQLite export of Nsight Systems, or from the report that it is made of."""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from dataclasses import replace

import numpy as np

from ...model.causes.links import latest_before, with_latest_links, with_operator_links
from ...model.events import CALL_KINDS, GPU_KINDS, UNKNOWN, Events
from ...model.provenance import Losses, Provenance
from ..files import limits
from ..files.storage import is_url
from ..files.unpack import Source
from ..finishing import untimed_warning, with_waited_streams
from . import gpu, host
from .database import Columns, Database, connected
from .gathering import ID_BITS, Gathering
from .machine import with_processes

is_export = re.compile(rb"SQLite format 3\0").match
is_report = re.compile(rb"NVIDIA Tegra Profiler Report").match
_LOSS = re.compile(r"^(?=.*\bCU(DA|PTI)\b).*\b(dropped|lost|not all)\b", re.IGNORECASE | re.DOTALL)
_SINCE_EPOCH_NS = 10**18


def read_export(source: Source) -> Events:
    with source.local_path() as path:
        return _read(path)


def read_report(source: Source) -> Events:
    """Its format is NVIDIA's secret."""
    export = ["export", "--type", "sqlite", "--output"]
    if not (nsys := shutil.which("nsys")):
        name = "report.nsys-rep" if is_url(source.path) else source.path
        raise limits.Unusable(
            "it is a report of Nsight Systems, and `nsys` is not installed here. Where it is, run "
            f"`{shlex.join(['nsys', *export, os.path.splitext(name)[0] + '.sqlite', name])}`, and open that."
        )
    with source.local_path(".nsys-rep") as report, tempfile.TemporaryDirectory(prefix="gpuprof-") as folder:
        command = [nsys, *export, path := os.path.join(folder, "export.sqlite"), os.path.abspath(report)]
        done = subprocess.run(command, input="", capture_output=True, text=True, errors="replace")
        if done.returncode or not os.path.isfile(path):
            said = " ".join((done.stderr.strip() or done.stdout).split())[-300:].rstrip(".")
            raise limits.Unusable(
                f"`nsys export` failed: {said or f'status {done.returncode}'}. "
                "It must be as new as the nsys that recorded the report."
            )
        if os.path.getsize(path) > limits.UNPACKED_BYTES:
            raise limits.too_large()
        return _read(path)


def _read(path: str) -> Events:
    with connected(path) as database:
        if "StringIds" not in database.tables:
            raise limits.Unusable(
                "it is from nvprof, which is not read. Record with `nsys profile`."
                if "StringTable" in database.tables
                else "it is an SQLite database, but not an export of Nsight Systems."
            )
        return _events(database)


def _events(database: Database) -> Events:
    into = Gathering(database)
    for add in (gpu.add_kernels, gpu.add_copies, gpu.add_memsets):
        add(into)
    warnings, waits = gpu.add_whole_graphs(into), gpu.add_syncs(into)
    for add in (host.add_calls, host.add_library_calls, host.add_overhead):
        add(into)
    operators, rows = host.add_nvtx(into)
    # Its own words are not passed on, since they may quote the command.
    if lost := any(_LOSS.search(text) for (text,) in database.rows("DIAGNOSTIC_EVENT", "$text")):
        warnings.append("Nsight Systems says that it may have missed CUDA events. Its diagnostics tell more.")
    events = into.finish(
        provenance=Provenance(collector="Nsight Systems"),
        losses=Losses(without_time=into.without_time, dropped=None if lost else 0),
    )
    if len(events) and not events.is_kind(*GPU_KINDS).any():
        warnings.append("The file holds no GPU work. Record with `nsys profile --trace=cuda,nvtx`.")
    events = _with_event_links(events, waits, database)
    events = with_operator_links(with_processes(events, database), operators, rows["sequence"])
    first = int(events.start.min()) if len(events) else 0
    began = database.numbers("TARGET_INFO_SESSION_START_TIME", "utcEpochNs")["utcEpochNs"]
    # With --ts-normalize, times already count from the epoch.
    origin = first + int(began[began < 2**62].max(initial=0)) * (first < _SINCE_EPOCH_NS)
    events = replace(events, start=events.start - first, end=events.end - first, origin_ns=origin)
    return with_waited_streams(events).warn(*warnings, *untimed_warning(into.without_time))


def _with_event_links(events: Events, waits: Columns, database: Database) -> Events:
    """From each call that waits for a CUDA event to the call that last recorded it."""
    records = database.numbers("CUPTI_ACTIVITY_KIND_CUDA_EVENT", "globalPid correlationId eventId")
    if not len(records["eventId"]):
        return events
    both = {name: np.append(column, waits[name]) for name, column in records.items()}
    # Of a runtime call and the driver's call within it, the outer one is found.
    calls = np.flatnonzero(events.is_kind(*CALL_KINDS) & (events.correlation != UNKNOWN))
    calls = calls[np.argsort(-events.start[calls], kind="stable")]
    keys = np.append(events.process_of(calls), both["globalPid"] >> ID_BITS)
    process = np.unique(keys, return_inverse=True)[1].astype(np.int64) << 33
    ids = process + np.append(events.correlation[calls], both["correlationId"])
    place = np.arange(len(ids))
    call = latest_before(ids, place, place < len(calls))[len(calls) :]
    known = (call != UNKNOWN) & (both["eventId"] >= 0)
    is_record = np.arange(len(call)) < len(records["eventId"])
    event = process[len(calls) :] + both["eventId"]
    return with_latest_links(events, calls[call[known]], event[known], is_record[known])
