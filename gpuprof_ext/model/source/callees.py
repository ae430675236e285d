"""What to call the place in a library where a stack ends."""

import re
import sys
from itertools import takewhile

from ..events import Frame, own_line
from .names import INDUCTOR_FILE
from .stacks import Stack

_INSTALLED = re.compile(r".*(-packages|/lib/python3\.\d+t?)/|<frozen ")
# Other libraries are built on these, and say more about what the time was for.
_BASIC = sys.stdlib_module_names | {"torch", "jax", "numpy", "cupy", "triton", "gpuprof_ext"}
_WRAPPER = re.compile(r"^<|wrap|decorate|_call_impl|^_?(inner|fn|func|use_grad)$")
# A hash of the code is all that tells its files apart.
_GENERATED = Frame("torch.compile", 0, "generated code", "library")


def library_function(stack: Stack) -> Frame | None:
    """The function that says most about what the user's innermost line was doing. It has no line.

    That is the innermost one of a library such as transformers, or else the one that the line called.
    """
    below = reversed(list(takewhile(lambda frame: frame.role != "user", reversed(stack))))
    called = [
        _GENERATED
        if INDUCTOR_FILE.search(frame.file)
        else Frame(_INSTALLED.sub("", frame.file.replace("\\", "/")), 0, frame.function, "library")
        for frame in below
        if frame.role == "library" and not _WRAPPER.search(frame.function)
    ]
    telling = [frame for frame in called if re.split(r"[/.>]", frame.file)[0] not in _BASIC]
    return telling[-1] if telling else next(iter(called), None)


def function_label(function: Frame) -> str:
    return f"{function.function} ({function.file})"


def sample_name(stack: Stack) -> str:
    """Such as ``Sample: train.py:12 in dumps (json/__init__.py)``."""
    line, function = own_line(stack), library_function(stack)
    place = line and f"{line.file.rpartition('/')[2].removeprefix('Cell ')}:{line.line}"
    return f"Sample: {' in '.join(filter(None, (place, function and function_label(function)))) or 'unknown'}"
