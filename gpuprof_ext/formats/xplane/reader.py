"""Events from an .xplane.pb file."""

import re
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ...model.events import Events
from ...model.provenance import Gpu, Process, Provenance
from ...model.units import format_memory
from ..chrome.reader import assemble
from ..chrome.records import integer
from ..chrome.xla import GPU
from ..files.limits import MESSAGE_BYTES, Unusable
from ..files.unpack import Source

if TYPE_CHECKING:
    from .planes import Plane

# The first plane's length, perhaps its id, and how its name begins.
recognises = re.compile(
    rb"\n[\x80-\xff]{0,4}[\0-\x7f](\x08[\x80-\xff]{0,9}[\0-\x7f])?\x12[\0-\x7f](/|#|Task|Host)"
).match
_LOSS = re.compile(r"drop|too many|discard", re.IGNORECASE)
_MOST_REMARKS = 5


def read(source: Source) -> Events:
    # Importing protobuf takes longer than reading a small trace of another format.
    from google.protobuf.message import DecodeError

    from .planes import HOST, Plane, slices_of, text
    from .schema import messages

    try:
        space = messages()["Space"].FromString(_content(source))
        planes = list(map(Plane, space.planes))
        slices = slices_of(planes)
    except DecodeError:
        raise Unusable("its XPlane data is cut off or damaged. Copy the file again.") from None
    events = assemble(slices, {}, source.warnings)
    remarks = list(dict.fromkeys(map(text, (*space.errors, *space.warnings))))
    source.warnings.extend(
        f"Its profiler said: {each[:300].rstrip('. ')}." for each in remarks[:_MOST_REMARKS]
    )
    if others := [name for name in slices.process_names.values() if name != HOST and not GPU.search(name)]:
        source.warnings.append(f"Only GPUs' work is counted: that of {others[0]} is shown as a host's.")
    facts = {key: value for plane in planes for key, value in plane.stats.items()}
    # Older releases count each line's time from the epoch.
    began = integer(facts.get("profile_start_time"), 0, bits=62)
    lost = any(map(_LOSS.search, remarks))
    host = text(space.hostnames[0]) if space.hostnames else ""
    return replace(
        events,
        origin_ns=events.origin_ns + began * (events.origin_ns < began // 2),
        processes=(Process(integer(facts.get("process_id"), 0), host, gpus=_gpus(planes)),),
        provenance=Provenance(
            collector="JAX" if "jax_version" in facts else "XLA's profiler", cut_short=lost
        ),
        losses=replace(events.losses, dropped=None if lost else 0),
    )


def _content(source: Source) -> bytes:
    blocks, size = [], 0
    for block in source.blocks:
        if (size := size + len(block)) > MESSAGE_BYTES:
            raise Unusable(
                f"it is over {format_memory(MESSAGE_BYTES)}, protobuf's limit. Record a shorter window."
            )
        blocks.append(block)
    return b"".join(blocks)


def _gpus(planes: "list[Plane]") -> tuple[Gpu, ...]:
    return tuple(_gpu(int(found[1]), plane.stats) for plane in planes if (found := GPU.search(plane.name)))


def _gpu(index: int, stats: dict[str, Any]) -> Gpu:
    major, minor = integer(stats.get("compute_cap_major")), integer(stats.get("compute_cap_minor"))
    return Gpu(
        index=index,
        name=str(stats.get("gpu_device_name", "")),
        memory_bytes=integer(stats.get("memory_size")),
        multiprocessors=integer(stats.get("core_count")),
        compute_capability=None if major is None or minor is None else (major, minor),
    )
