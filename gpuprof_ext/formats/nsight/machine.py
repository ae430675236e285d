"""The processes, threads and GPUs of an export.

Its tables on these also hold the environment, command lines and the machine's other processes. None is read.
"""

import hashlib
from dataclasses import replace

from ...model.combine import intern
from ...model.events import UNKNOWN, Events, Lane
from ...model.provenance import Gpu, Process
from .database import Database
from .gathering import ID_BITS, own_part
from .host import THREAD_NAME

# Linux keeps no more of a thread's name. A longer one was made of something else.
_LONGEST_SYSTEM_NAME = 15


def with_processes(events: Events, database: Database) -> Events:
    """From the keys that the lanes have so far."""
    keys = sorted({lane.process for lane in events.lanes} - {UNKNOWN})
    # A table that was cut down may no longer tell the process, which is no matter if there is just one.
    keys += [UNKNOWN] * (
        not keys or (len(keys) > 1 and any(lane.process == UNKNOWN for lane in events.lanes))
    )
    places, names, host = {key: at for at, key in enumerate(keys)}, _thread_names(database), _host(database)

    def placed(lane: Lane) -> Lane:
        is_thread = lane.device is None and isinstance(lane.id, int)
        name = names.get(lane.process << ID_BITS | int(lane.id), "") if is_thread else lane.name
        return lane._replace(process=places.get(lane.process, 0), name=name)

    lanes: dict[Lane, int] = {}
    lane = intern(lanes, map(placed, events.lanes))[events.lane]
    gpus, seen = _gpus(database), _devices_seen(database)
    used = sorted({(each.process, each.device) for each in lanes if each.device is not None})
    own: dict[int, list[Gpu]] = {at: [] for at in range(len(keys))}
    for process, device in used:
        if gpu := gpus.get(seen.get((own_part(keys[process]), device), device)):
            own[process].append(replace(gpu, index=device))
    processes = (Process(own_part(key), host, gpus=tuple(own[at])) for at, key in enumerate(keys))
    return replace(events, lane=lane, lanes=tuple(lanes), processes=tuple(processes))


def _thread_names(database: Database) -> dict[int, str]:
    threads = database.numbers("ThreadNames", "globalTid nameId")
    texts, which = database.strings(threads["nameId"])
    given = zip(threads["globalTid"].tolist(), (texts[at] for at in which), strict=True)
    names = {thread: name for thread, name in given if len(name) <= _LONGEST_SYSTEM_NAME}
    by_nvtx = database.rows("NVTX_EVENTS", "globalTid eventType $text", f"eventType = {THREAD_NAME}")
    return names | {thread: name for thread, _, name in by_nvtx if name}


def _host(database: Database) -> str:
    """Only a digest of the name, which is enough to tell the files that share a clock."""
    for _, name in database.rows("TARGET_INFO_SYSTEM_ENV", "$name $value", "name = 'Hostname'"):
        return f"host-{hashlib.sha256(name.encode()).hexdigest()[:6]}"
    return ""


def _gpus(database: Database) -> dict[int, Gpu]:
    """By the machine's own numbers."""
    rows = database.rows("TARGET_INFO_GPU", "id $name $uuid totalMemory smCount computeMajor computeMinor")
    return {
        id: Gpu(
            index=id,
            name=name,
            uuid=uuid and f"GPU-{uuid.removeprefix('GPU-')}",
            memory_bytes=memory if memory > 0 else None,
            multiprocessors=multiprocessors if multiprocessors > 0 else None,
            compute_capability=(major, minor) if major > 0 and minor >= 0 else None,
        )
        for id, name, uuid, memory, multiprocessors, major, minor in rows
    }


def _devices_seen(database: Database) -> dict[tuple[int, int], int]:
    """The machine's number for each pid and device, which differ under CUDA_VISIBLE_DEVICES."""
    return {
        (pid, device): gpu
        for table in ("TARGET_INFO_CUDA_GPU", "TARGET_INFO_CUDA_DEVICE")
        for pid, device, gpu in database.rows(table, "pid cudaId gpuId", "gpuId >= 0")
    }
