"""Names for modules of which a file tells only the class, as ``nn.Module: Linear_0``."""

import re

from ..events import Frame
from .stacks import Stack

MODULE_PREFIX = "nn.Module: "
_INSTANCE = re.compile(r"(.*?)(?:_([0-9]{1,9}))?", re.S)


def named_by_nesting(stack: Stack) -> Stack:
    """The outermost module goes by its class, and those within by a path such as ``Block_1.Linear_2``."""
    frames: list[Frame] = []
    path: list[str] = []
    for frame in stack:
        if frame.role == "module" and not frame.file:
            label = frame.function.removeprefix(MODULE_PREFIX)
            kind, number = match.groups() if (match := _INSTANCE.fullmatch(label)) else (label, None)
            if kind == "OptimizedModule":  # torch.compile's wrapper
                continue
            path.append(label)
            frame = Frame(".".join(path[1:]) or kind, int(number or 0), kind, "module")
        frames.append(frame)
    return tuple(frames)
