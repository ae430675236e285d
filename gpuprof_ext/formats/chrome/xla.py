"""The habits of XLA's profiler, which writes JAX's traces.

Its events have no category: the names of their process and thread, and their arguments, tell what they are.
"""

import re
from typing import Any

from ...model.events import DIRECTIONS, MEMORY_KINDS, Kind, Lane, copy_name
from .classification import Classification, index_of, known_details
from .records import integer
from .slices import Form, Slices

GPU = re.compile(r"/device:GPU:(\d{1,4})")
_STREAM = re.compile(r"Stream #(\d{1,18})")
_COPY = re.compile(r"Memcpy([HDP])2([HDP])")


def wrote(slices: Slices) -> bool:
    return any("/host:CPU" in name or GPU.search(name) for name in slices.process_names.values())


def has_stray_kernels(slices: Slices) -> bool:
    """Only the names of their tracks tell where kernels ran, and scripts that join traces rename those."""
    kernels = (form for form in slices.forms if "kernel_details" in form.args)
    return any(classify(form, slices).kind != Kind.KERNEL for form in kernels)


def classify(form: Form, slices: Slices) -> Classification:
    thread = slices.thread_names.get((form.pid, form.tid), "")
    gpu = GPU.search(slices.process_names.get(form.pid, ""))
    if not gpu:
        return _on_host(form, Lane(0, None, form.tid, thread))
    if stream := _STREAM.match(thread):
        return _on_stream(form, Lane(0, int(gpu[1]), int(stream[1])))
    # Lines such as "XLA Modules" and "XLA Ops" are derived from the streams, and are not more work.
    return Classification(Kind.GPU_RANGE, form.name, Lane(0, int(gpu[1]), thread or form.tid, thread), {})


def _on_host(form: Form, lane: Lane) -> Classification:
    """Host calls are known only by their correlation ids, so they start out as ranges."""
    if form.name.startswith("$"):
        return Classification(Kind.PYTHON, form.name[1:], lane, {})
    if (step := integer(form.args.get("step_num"))) is not None:
        return Classification(Kind.STEP, f"ProfilerStep#{step}", lane, {})
    if _fields(form.args.get("memcpy_details")).get("async") == "1":
        # By its own name this would count as a wait, and as Async it would lack one: XLA records none.
        return Classification(Kind.RANGE, form.name.replace("Memcpy", "Enqueue copy "), lane, {})
    return Classification(Kind.RANGE, form.name, lane, {})


def _on_stream(form: Form, lane: Lane) -> Classification:
    graph = form.args.get("cuda_graph_id")
    if "memcpy_details" in form.args or _COPY.fullmatch(form.name):
        fields = _fields(form.args.get("memcpy_details"))
        ends = _COPY.match(form.name)
        details = known_details(bytes=fields.get("size"), graph=graph)
        route = {
            "direction": index_of(f"{ends[1]}to{ends[2]}" if ends else None, DIRECTIONS),
            "source": index_of(fields.get("kind_src"), MEMORY_KINDS),
            "destination": index_of(fields.get("kind_dst"), MEMORY_KINDS),
        }
        return Classification(Kind.MEMCPY, copy_name(**route), lane, details | route)
    if "memset_details" in form.args or re.fullmatch(r"Memset( \d+)?", form.name):
        fields = _fields(form.args.get("memset_details"))
        memory = index_of(fields.get("kind"), MEMORY_KINDS)
        details = known_details(bytes=fields.get("num_bytes"), graph=graph, destination=memory)
        return Classification(Kind.MEMSET, f"Memset ({MEMORY_KINDS[memory]})", lane, details)
    fields = _fields(form.args.get("kernel_details"))
    shared = [integer(fields.get(part)) for part in ("static_shared", "dynamic_shared")]
    details = known_details(
        grid=fields.get("grid", "").split(","),
        block=fields.get("block", "").split(","),
        registers=fields.get("regs"),
        shared_bytes=None if None in shared else sum(shared),
        graph=graph,
    )
    return Classification(Kind.KERNEL, form.name, lane, details)


def _fields(text: Any) -> dict[str, str]:
    """Text such as ``regs:32 grid:4,1,1``, taken apart."""
    return {key: value for key, _, value in (field.partition(":") for field in str(text).split())}
