"""torch on the CPU, with a launch on the stand-in GPU for each operator that is no view."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_PRODUCTS = ("mm", "addmm", "bmm")


class Launching(TorchDispatchMode):
    """A product's kernel takes a nanosecond for each multiplication, and any other kernel 10."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        if operator.namespace == "aten" and not operator.is_view and name not in ("_unsafe_view", "empty"):
            self._gpu.launch(name, args[-2].numel() * args[-1].shape[-1] if name in _PRODUCTS else 10)
        return operator(*args, **kwargs or {})


# The first operator under a mode imports much of torch.
with Launching(type("Idle", (), {"launch": lambda *_: None})()):
    torch.ones(1)

# So that lines are charged to the tests, as they are to a framework's callers.
_method = getattr(Launching.__torch_dispatch__, "__wrapped__", Launching.__torch_dispatch__)
_method.__code__ = _method.__code__.replace(co_filename="/site-packages/launching.py")
