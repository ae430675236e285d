"""Which framework made a trace, so that advice can speak its language."""

import re
from collections import Counter
from typing import Literal

import numpy as np

from ...model.events import Events, Frame

Framework = Literal["torch", "jax", "cupy", "other"]

# In the names of kernels, operators and ranges.
_NAMES: dict[Framework, re.Pattern[str]] = {
    "torch": re.compile(
        r"\bat::|at_cuda_detail|\bc10d?::|^(aten|autograd)::|^triton_(poi|red|per|tem|for)_|pytorch"
        r"|^Optimizer\.step#|^enumerate\(DataLoader\)"
    ),
    "jax": re.compile(
        r"^Xla[A-Z]|^Thunk:|^(Pjit|jit\()|^(loop|input|gemm)_\w*fusion|^wrapped_|^fusion(_\d+)?$"
    ),
    "cupy": re.compile(r"^cupyx?_"),
    "other": re.compile(r"tensorflow::|cudapy"),
}
# In the files and lines of stacks. They decide where only a library such as cuBLAS ran.
_CODE: dict[Framework, re.Pattern[str]] = {
    "torch": re.compile(r"\btorch[./]|\.(cuda|cpu|backward|pin_memory)\(|non_blocking"),
    "jax": re.compile(r"\b(jax|jnp)[./]"),
    "cupy": re.compile(r"\b(cupyx?|cp)[./]"),
}


def framework_of(events: Events) -> Framework:
    """The one that left the most marks."""
    votes: Counter[Framework] = Counter()
    uses = np.bincount(events.name)
    for name in np.flatnonzero(uses):
        votes.update(
            {who: int(uses[name]) for who, mark in _NAMES.items() if mark.search(events.names[name])}
        )
    if not votes:
        code = [f"{frame.file} {frame.source}" for frame in frames_of(events)]
        code += events.listing.lines if events.listing else ()
        votes.update(who for text in code for who, mark in _CODE.items() if mark.search(text))
    if votes:
        return max(sorted(votes), key=votes.__getitem__)
    return "torch" if events.provenance.collector == "torch.profiler" else "other"


def frames_of(events: Events) -> set[Frame]:
    return {frame for stack in np.flatnonzero(np.bincount(events.stack)) for frame in events.stacks[stack]}
