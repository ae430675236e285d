"""From a raw recording to Events."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...model.events import CALL_KINDS, Events
from ...model.projection import with_gpu_ranges
from ...model.provenance import Gpu, Losses, Process, Provenance
from ...model.source.names import short_path
from ..cupti.libcupti import release_of
from .builder import Builder
from .gpu import add_gpu_work
from .host import Window, add_calls, add_ranges, add_steps, read_calls, read_ranges
from .raw import UNCOUNTED, CloseReason, Raw, Stream, read_file
from .stacks import add_python_slices, read_stacks
from .warnings import Status, warnings_of


def read_recording(path: str | os.PathLike[str]) -> Events:
    """Decode the file of a native collector, even one whose process was killed."""
    return decode(read_file(path))


def decode(raw: Raw) -> Events:
    notes, strings = raw.notes(), raw.texts(Stream.STRINGS)
    notes.setdefault("labels", {text: short_path(text) for text in strings if text.startswith("/")})
    status = _status(raw)
    window = Window(
        max(status.opened, notes.get("not_before", 0)),
        min(status.closed, notes.get("not_after", status.closed)),
    )
    system_names = {
        thread: strings[name] for thread, name in raw.records(Stream.THREADS).tolist() if name < len(strings)
    }
    autograd = {thread: name for thread, name in system_names.items() if name.startswith("pt_autograd")}
    python_names = {int(id): name for id, name in notes.get("thread_names", {}).items() if id.isdecimal()}
    builder = Builder(system_names | python_names | autograd)

    calls = read_calls(raw, strings, window)
    ranges = read_ranges(raw, window, calls)
    stacks, stack = read_stacks(raw, strings, notes, calls, ranges, list(autograd))
    tally = add_gpu_work(builder, raw, calls, stack, window)
    add_calls(builder, calls, stack)
    add_ranges(builder, ranges, strings)
    add_steps(builder, notes, window)
    if any(frame.role != "user" for frames in stacks for frame in frames):
        add_python_slices(builder, calls, stacks, stack)

    # After the cap or a cut, nobody counted what came.
    uncounted = not status.complete or status.reason == CloseReason.CAP or status.dropped == UNCOUNTED
    events = builder.finish(
        stacks=stacks,
        processes=(_process(notes),),
        provenance=_provenance(notes, status),
        losses=Losses(*tally[:3], None if uncounted else status.dropped),
        warnings=(*notes.get("warnings", ()), *warnings_of(notes, status, calls, tally)),
    )
    events = with_gpu_ranges(events)
    # Calls are always collected, since they define the window.
    if not {"driver", "runtime"} & set(notes.get("activities", ["driver"])):
        events = events.take(~events.is_kind(*CALL_KINDS))
    origin = int(events.start.min()) if len(events) else window.closed
    return replace(
        events,
        start=events.start - origin,
        end=events.end - origin,
        origin_ns=origin + notes.get("epoch_offset", 0),
    )


def _status(raw: Raw) -> Status:
    if len(records := raw.records(Stream.STATUS)):
        status = Status(True, *records[0].tolist())
        return status if status.opened else status._replace(opened=status.closed, never_opened=True)
    times = np.concatenate([raw.records(Stream.CALLS)["start"], raw.records(Stream.RETURNS)["end"]])
    return Status(False, int(times.min()), int(times.max()) + 1) if len(times) else Status(False, 0, 0)


def _process(notes: dict[str, Any]) -> Process:
    # The later of two notes on a GPU counts.
    gpus = {gpu["index"]: Gpu(**gpu) for gpu in notes.get("gpus", ())}.values()
    return Process(
        **{key: notes[key] for key in ("pid", "host", "name", "rank", "world_size") if key in notes},
        gpus=tuple(replace(gpu, compute_capability=_pair(gpu.compute_capability)) for gpu in gpus),
    )


def _pair(values: Sequence[int] | None) -> tuple[int, int] | None:
    return (values[0], values[1]) if values else None


def _provenance(notes: dict[str, Any], status: Status) -> Provenance:
    return Provenance(
        collector=notes.get("collector", ""),
        cupti_version=release_of(notes["cupti"]) if "cupti" in notes else "",
        runtime_version=notes.get("runtime", ""),
        driver_version=notes.get("driver", ""),
        activities=tuple(notes.get("activities", ())),
        ends_early=not status.complete or status.reason != CloseReason.REQUEST or "not_after" in notes,
        cut_short=not status.complete
        or status.reason in (CloseReason.CAP, CloseReason.FAILURE)
        or bool(status.gave_up or status.fault or notes.get("fault")),
    )
