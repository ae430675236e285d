"""What the replay assumes about a remedy's speed. docs/reference/replay.md says which were measured."""

import re
from collections.abc import Iterable

from ...model.provenance import Gpu

# The part of a kernel that no faster arithmetic shortens.
RAMP_NS = 4_000
# In a CUDA graph: the host's time for a node, and the pause between two kernels.
GRAPH_NODE_NS, GRAPH_GAP_NS = 100, 200
# Pinned against pageable memory, where a trace gives no sizes.
PINNING = 3.0
# float32 against float64.
FLOAT32, FLOAT32_INDEXING = 1.8, 1.2
# Rounding to TF32 without a change of layout, against both in one kernel.
ROUNDING_ALONE = 1.45
# Kernels that are faster with the channels last.
CHANNELS_LAST = (
    ("cuDNN's batch norm", re.compile(r"bn_(fw_tr|bw)_1C11"), 3.0),
    (
        "torch's batch norm",
        re.compile(r"batch_norm_(backward|collect_statistics|transform_input)_kernel"),
        2.5,
    ),
)

# Bytes per ns between pinned memory and the GPU, from a compute capability on: PCIe 3, 4 and 5.
_PINNED_RATES = {(0, 0): 12.0, (8, 0): 24.0, (9, 0): 45.0}
# Products on tensor cores against float32: float16 before Ampere, then TF32. Smaller cards have far less.
_TENSOR_CORES = {(7, 0): 5.0, (8, 0): 6.0, (8, 6): 1.6, (9, 0): 7.0, (10, 0): 10.0, (12, 0): 1.6}
# Convolutions gain this power of that: they also convert their operands.
_CONVOLUTIONS = 0.65


def pinned_rate(gpus: Iterable[Gpu]) -> float:
    return _for(max((gpu.compute_capability or (0, 0) for gpu in gpus), default=(0, 0)), _PINNED_RATES)


def tensor_cores(capability: tuple[int, int], convolving: bool) -> float:
    return round(float(_for(capability, _TENSOR_CORES) ** (_CONVOLUTIONS if convolving else 1)), 1)


def _for(capability: tuple[int, int], table: dict[tuple[int, int], float]) -> float:
    return table[max(key for key in table if key <= capability)]
