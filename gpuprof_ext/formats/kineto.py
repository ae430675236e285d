"""The habits of torch.profiler and Kineto, from 2021 on, for CUDA and ROCm."""

import re
from typing import Any

from ..model.events import DIRECTIONS, GPU_KINDS, MEMORY_KINDS, Kind, Lane
from ..model.provenance import Gpu, Process, Provenance
from .meaning import Meaning, index_of, known_details
from .records import integer
from .slices import Form, Slices

CATEGORIES = {
    Kind.KERNEL: "kernel",
    Kind.MEMCPY: "gpu_memcpy",
    Kind.MEMSET: "gpu_memset",
    Kind.RUNTIME: "cuda_runtime",
    Kind.DRIVER: "cuda_driver",
    Kind.OPERATOR: "cpu_op",
    Kind.RANGE: "user_annotation",
    Kind.GPU_RANGE: "gpu_user_annotation",
    Kind.PYTHON: "python_function",
    Kind.STEP: "user_annotation",
    Kind.SYNC: "cuda_sync",
    Kind.OTHER: "other",
}
_KINDS: dict[str, Kind] = {category: kind for kind, category in CATEGORIES.items() if kind != Kind.STEP}
_KINDS |= {"memcpy": Kind.MEMCPY, "memset": Kind.MEMSET, "runtime": Kind.RUNTIME, "operator": Kind.OPERATOR}
COUNTER_MODE = "cuda_profiler_range"
_ALL_STREAMS = (-1, 2**32 - 1)
_STEP = re.compile(r"ProfilerStep#\d+")
_COPY = re.compile(r"Memcpy (\w+)(?: \((.*) -> (.*)\))?")
_MEMSET = re.compile(r"Memset \((.*)\)")


def meaning(form: Form, slices: Slices) -> Meaning | None:
    """None for the marks that the profiler leaves about itself."""
    if form.pid in ("Spans", "Traces") or form.name == "Record Window End":
        return None
    kind = _KINDS.get(form.category.lower(), Kind.OTHER)
    if kind in (Kind.RANGE, Kind.OPERATOR) and _STEP.fullmatch(form.name):
        kind = Kind.STEP
    if kind in (*GPU_KINDS, Kind.GPU_RANGE, Kind.SYNC) or form.category == COUNTER_MODE:
        return Meaning(kind, form.name, _stream(form), _details(kind, form))
    if form.category == "overhead":
        return Meaning(kind, form.name, Lane(0, None, "overhead", "profiler overhead"), {})
    name = slices.thread_names.get((form.pid, form.tid), "")
    return Meaning(kind, form.name, Lane(0, None, form.tid, name), {})


def _stream(form: Form) -> Lane:
    device = integer(form.args.get("device"), integer(form.pid, 0, bits=15), bits=15)
    stream = integer(form.args.get("stream"))
    if stream is None:
        stream = integer(str(form.tid).removeprefix("stream "), form.tid)
    if stream in _ALL_STREAMS:
        return Lane(0, max(device, 0), "all streams")
    return Lane(0, max(device, 0), stream)


def _details(kind: Kind, form: Form) -> dict[str, Any]:
    args = form.args
    if kind == Kind.KERNEL:
        return known_details(
            grid=args.get("grid"),
            block=args.get("block"),
            registers=args.get("registers per thread"),
            shared_bytes=args.get("shared memory"),
            graph=args.get("graph id"),
        )
    if kind not in GPU_KINDS:
        return {}
    details = known_details(
        bytes=args.get("bytes"),
        graph=args.get("graph id"),
        source_device=args.get("fromDevice"),
        destination_device=args.get("toDevice"),
    )
    if copy := _COPY.match(form.name):
        details["direction"] = index_of(copy[1], DIRECTIONS)
        details["source"] = index_of(copy[2], MEMORY_KINDS)
        details["destination"] = index_of(copy[3], MEMORY_KINDS)
    elif memset := _MEMSET.match(form.name):
        details["destination"] = index_of(memset[1], MEMORY_KINDS)
    return details


def process(header: dict[str, Any], pid: int, name: str) -> Process:
    job = header.get("distributedInfo")
    job = job if isinstance(job, dict) else {}
    devices = header.get("deviceProperties")
    devices = [each for each in devices if isinstance(each, dict)] if isinstance(devices, list) else []
    return Process(
        pid=pid,
        host=str(header.get("host_name", "")),
        name=name,
        rank=integer(job.get("rank")),
        world_size=integer(job.get("world_size")),
        gpus=tuple(_gpu(index, device) for index, device in enumerate(devices)),
    )


def _gpu(index: int, device: dict[str, Any]) -> Gpu:
    major, minor = integer(device.get("computeMajor")), integer(device.get("computeMinor"))
    return Gpu(
        index=integer(device.get("id"), index),
        name=str(device.get("name", "")),
        memory_bytes=integer(device.get("totalGlobalMem")),
        multiprocessors=integer(device.get("numSms")),
        compute_capability=None if major is None or minor is None else (major, minor),
    )


def provenance(header: dict[str, Any], slices: Slices) -> Provenance:
    recognised = "schemaVersion" in header or any(form.category.lower() in _KINDS for form in slices.forms)
    return Provenance(
        collector="torch.profiler" if recognised else "",
        cupti_version=str(header.get("cupti_version", "")),
        runtime_version=_cuda_version(header.get("cuda_runtime_version")),
        driver_version=_cuda_version(header.get("cuda_driver_version")),
    )


def _cuda_version(value: Any) -> str:
    number = integer(value)
    return f"{number // 1000}.{number % 1000 // 10}" if number else ""
