"""GPU time by kind of work, told from the kernels' names."""

import re
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from ...model.causes.projection import autograd_lanes, scope_around
from ...model.events import GPU_KINDS, UNKNOWN, Events, Indices, Kind, Mask
from ...model.kernel_names import is_communication, short_name
from ...model.source.stacks import OPTIMIZER, is_backward, modules_of
from ..attribution import Activity, Charges, Sum, by_column
from ..folding.rows import with_folded
from .groups import named, of_kind

KINDS = (
    *("matmul", "attention", "convolution", "elementwise", "reduction"),
    *("optimizer", "communication", "copy", "other"),
)
# In a kernel's short name. The first that fits counts.
_SIGNS = {
    # A compiler names a kernel after all operations around it, but begins with its form.
    "elementwise": r"^triton_poi_|^(loop|wrapped)_(?!.*reduce)",
    "reduction": r"^triton_(red|per)_|^(input|loop|wrapped)_\w*reduce",
    "copy": r"cache_(flash_|mla_)?kernel|CatArray|copyBuffer|^copy_device|^mem(cpy|set)"
    r"|^input_(transpose|concat)|^roll_cuda",
    "attention": r"att(ention|n)|fmha|flash|sdpa|(?<![a-z])m[hl]a|dot_do_o|convert_dq|Batch(Prefill|Decode)",
    "convolution": r"conv(?!ert)|fprop|[dw]grad|scudnn|winograd|im\w*2col|col2im|fft2d|igemm|ImplicitGemm"
    r"|nchwToNhwc|nhwcToNchw|convertTensor|compute\w*Offsets|scalePackedTensor",
    "matmul": r"gem[mv]|nvjet|^Cijk_|matmul|(?<![a-z])(b|add)?mm(?![a-z])|^dot_|marlin"
    r"|splitKreduce|ReduceSplitK",
    "optimizer": r"adam|sgd|(?<![a-z])lamb(?![a-z])|rmsprop|adafactor",
}
_NORM = re.compile(r"norm(?!al)", re.IGNORECASE)
_REDUCES = re.compile(
    r"reduce|softmax|\bbn_|Moments|GammaBeta|nll_?loss|ClassNLL|pool(?!ed)|scan|FusedParams"
    r"|InternalGradients|cross_entropy",
    re.IGNORECASE,
)
_ELEMENTWISE = re.compile(
    r"elem(ent)?wise|multi_tensor_apply|dropout|^cupy_|rotary|act_and_mul|quant|[gs][ei]lu|swiglu",
    re.IGNORECASE,
)
_PATTERNS = {kind: re.compile(sign, re.IGNORECASE) for kind, sign in _SIGNS.items()}
_SUMS = {"kernels": Sum("count", Activity.KERNEL), "gpu_ns": Sum("time")}


@dataclass(frozen=True)
class KindRow:
    kind: str
    kernels: int
    gpu_ns: int  # of its kernels; "copy" has the copies and memsets too


@lru_cache(maxsize=2**16)
def kind_of(name: str) -> str:
    if is_communication(name):
        return "communication"
    short = short_name(name)
    if kind := next((kind for kind, pattern in _PATTERNS.items() if pattern.search(short)), None):
        return kind
    # torch's generic kernels have their operation as their short name.
    function = re.split(r"[<(]", name.replace("(anonymous namespace)", ""), maxsplit=1)[0]
    if _NORM.search(short) or ("elementwise" not in function and _REDUCES.search(f"{function} {short}")):
        return "reduction"
    return "elementwise" if _ELEMENTWISE.search(function) else "other"


def kind_charges(events: Events) -> Charges:
    work = of_kind(events, *GPU_KINDS)
    return by_column(events, work, kinds_of(events, work), KINDS, _SUMS)


def kinds_of(events: Events, work: Indices) -> Indices:
    """Into KINDS."""
    is_kernel = events.kind[work] == Kind.KERNEL
    of_name = np.zeros(len(events.names), np.intp)
    for name in np.flatnonzero(np.bincount(events.name[work[is_kernel]])).tolist():
        of_name[name] = KINDS.index(kind_of(events.names[name]))
    kinds = np.where(is_kernel, of_name[events.name[work]], KINDS.index("copy"))
    kinds[_by_optimizer(events, work) & is_kernel & (kinds != KINDS.index("communication"))] = KINDS.index(
        "optimizer"
    )
    return kinds


@with_folded("breakdown", KindRow, order=lambda row: -row.gpu_ns)
def kind_rows(events: Events) -> list[KindRow]:
    """Longest first. They add up to the time of all kernels, copies and memsets."""
    rows = (
        KindRow(kind, **sums) for kind, sums in zip(KINDS, kind_charges(events).totals(events), strict=True)
    )
    return sorted((row for row in rows if row.kernels or row.gpu_ns), key=lambda row: -row.gpu_ns)


def _by_optimizer(events: Events, work: Indices) -> Mask:
    """Whether each was launched in a torch optimizer's step, whose kernels are mostly ordinary ones.

    With a closure, as under Lightning, that step begins with the whole forward and backward pass.
    """
    own = [OPTIMIZER in stack and not (modules_of(stack) or is_backward(stack)) for stack in events.stacks]
    found: Mask = np.array(own)[events.stack[work]]
    ranges = of_kind(events, Kind.RANGE)
    if len(steps := ranges[named(events, ranges, lambda name: name.startswith("Optimizer.step#"))]):
        calls = events.launch[work]
        step = scope_around(events, steps, calls)
        backward = np.sort(
            events.start[calls[autograd_lanes(events)[events.lane[calls]] & (calls != UNKNOWN)]]
        )
        later = np.searchsorted(backward, events.end[step]) - np.searchsorted(backward, events.start[calls])
        found |= (step != UNKNOWN) & (later == 0)
    return found
