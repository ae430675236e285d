"""Who is being traced."""

import os
import socket
import sys
from contextlib import suppress
from dataclasses import replace

from .decode.facts import Facts


def process_facts() -> Facts:
    script = os.path.basename(sys.argv[0]) if sys.argv else ""
    name = script if script.endswith(".py") and not script.startswith(("ipykernel", "__")) else "python"
    return replace(rank_facts(), pid=os.getpid(), host=socket.gethostname(), name=name)


def rank_facts() -> Facts:
    distributed = sys.modules.get("torch.distributed")
    # Another thread may be importing torch, or destroying the group, at this moment.
    with suppress(AttributeError, ValueError, RuntimeError):
        if distributed and distributed.is_initialized():
            return Facts(rank=distributed.get_rank(), world_size=distributed.get_world_size())
    for names in (
        ("RANK", "WORLD_SIZE"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("SLURM_PROCID", "SLURM_NTASKS"),
    ):
        rank, size = (os.environ.get(name, "") for name in names)
        if rank.isdecimal():
            return Facts(rank=int(rank), world_size=int(size) if size.isdecimal() else None)
    return Facts()
