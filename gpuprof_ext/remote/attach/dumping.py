"""Writing this process's flight recorder to a file, with what torch's own dump leaves out."""

import os
import pickle
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any

from ...capture.settings import Refusal

# A job that started a collective more recently than this may just be on its way.
_QUIET_NS = 10**9


def write_dump(folder: Path) -> int:
    """Returns this process's rank. Raises Refusal."""
    distributed = sys.modules.get("torch.distributed")
    if not (distributed and hasattr(distributed, "is_initialized") and distributed.is_initialized()):
        raise Refusal("it has no torch.distributed process group")
    # The clock is read first, since a snapshot with stacks can take seconds.
    now_ns, dump = time.time_ns(), _snapshot()
    if (quiet_ns := now_ns - _newest_ns(dump)) < _QUIET_NS:
        time.sleep((_QUIET_NS - max(quiet_ns, 0)) / 1e9)
        now_ns, before, dump = time.time_ns(), dump, _snapshot()
        dump["still_moving"] = _newest_ns(dump) > _newest_ns(before)
    dump["quiet_ns"] = max(now_ns - _newest_ns(dump), 0)
    # gloo's dump names neither its groups nor their members.
    for group, name in list(distributed.distributed_c10d._world.pg_names.items()):
        members = distributed.get_process_group_ranks(group)
        dump["pg_config"].setdefault(name, {"name": name, "desc": group.group_desc, "ranks": str(members)})
    dump["main_thread_frames"] = _main_thread_frames()
    rank: int = distributed.get_rank()
    partial = folder / f".{os.getpid()}"
    partial.write_bytes(pickle.dumps(dump, protocol=2))
    partial.rename(folder / f"{os.getpid()}.dump")
    return rank


def _snapshot() -> dict[str, Any]:
    """NCCL has a recorder of its own, and the other back ends share one."""
    c10d = sys.modules["torch"]._C._distributed_c10d
    names = [name for name in ("_dump_nccl_trace", "_dump_fr_trace") if hasattr(c10d, name)]
    if not names:
        raise Refusal("its torch has no flight recorder for this back end; upgrade torch")
    dumps = [pickle.loads(getattr(c10d, name)()) for name in names]
    merged: dict[str, Any] = max(dumps, key=lambda dump: len(dump.get("entries", ()))).copy()
    merged["entries"] = [entry for dump in dumps for entry in dump.get("entries", ())]
    merged["pg_config"] = {name: group for name, group in merged.get("pg_config", {}).items() if name}
    return merged


def _newest_ns(dump: dict[str, Any]) -> int:
    return max((int(entry["time_created_ns"]) for entry in dump["entries"]), default=0)


def _main_thread_frames() -> list[dict[str, Any]]:
    """Innermost first, as in torch's entries."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return [
        {"name": level.f_code.co_name, "filename": level.f_code.co_filename, "line": line or 0}
        for level, line in (traceback.walk_stack(frame) if frame else ())
    ]
