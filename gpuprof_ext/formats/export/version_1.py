"""Brings the tables of format version 1 up to date. That version told some facts only in its warnings."""

import re
from typing import Any

_CUT_SHORT = re.compile(
    "at the buffer cap of|This trace is incomplete|Recording failed|The GPU faulted|The GPU was still working"
    "|Some records|The file lacks|The file is cut off"
)
_WAITED_IN_VAIN = re.compile("No step came|The window never opened")
_WITHOUT_KERNEL = re.compile(r"No kernel was recorded for (\d[\d,]{0,20})")
_THREAD_OF_PROCESS = re.compile(r", process (.+)$")


def upgrade(tables: dict[str, Any]) -> None:
    provenance, losses, said = tables["provenance"], tables["losses"], "\n".join(tables["warnings"])
    # The portable collector may be unable to count drops even in a whole trace.
    stopped_counting = provenance.get("collector") != "portable" and losses.get("dropped", 0) is None
    cut_short = (stopped_counting and provenance.get("ends_early")) or _CUT_SHORT.search(said)
    provenance.setdefault("cut_short", bool(cut_short))
    provenance["waited_in_vain"] = bool(_WAITED_IN_VAIN.search(said))
    losses["without_kernel"] = sum(int(count.replace(",", "")) for count in _WITHOUT_KERNEL.findall(said))
    for lane in tables["lanes"]:
        if owner := _THREAD_OF_PROCESS.search(lane[3]):
            lane.append(int(owner[1]) if owner[1].isdecimal() else owner[1])
    tables["counters"] = [
        {"name": name, "process": process, "device": device, "unit": "memory", "track": "GPU memory"}
        for name, process, device in tables["counters"]
    ]
    tables["links"] = [(0, -1)]
