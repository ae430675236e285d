"""Who is being traced."""

import os
import socket
import sys
from typing import Any


def process_note() -> dict[str, Any]:
    rank, world_size = _rank()
    script = os.path.basename(sys.argv[0]) if sys.argv else ""
    return {
        "pid": os.getpid(),
        "host": socket.gethostname(),
        "name": script if script.endswith(".py") and not script.startswith(("ipykernel", "__")) else "python",
        "rank": rank,
        "world_size": world_size,
    }


def _rank() -> tuple[int | None, int | None]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and hasattr(distributed, "is_initialized") and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    for names in (
        ("RANK", "WORLD_SIZE"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("SLURM_PROCID", "SLURM_NTASKS"),
    ):
        rank, size = (os.environ.get(name, "") for name in names)
        if rank.isdecimal():
            return int(rank), int(size) if size.isdecimal() else None
    return None, None
