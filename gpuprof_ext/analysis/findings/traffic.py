"""The bytes that a float32 product moves, told from its kernel's name, grid and length."""

import re

import numpy as np
from numpy.typing import NDArray

from ...model.events import Events, Indices
from ...model.provenance import Gpu
from ..chip.peaks import OPERAND_BYTES, peak_flops
from ..tables.groups import by_name, durations, named
from . import speeds

_TILE = re.compile(r"(?:xmma_gemm_f32f32\w+tilesize|sgemm_)(\d+)x(\d+)")


def moving_ns(events: Events, gpu: Gpu, kernels: Indices) -> NDArray[np.float64]:
    """The time to read each one's operands and store its result. 0 where that is not known."""
    grid = events.detail_of("grid", kernels).clip(0)
    rows = grid[:, 0] * by_name(events, kernels, lambda name: _tile(name)[0], float)
    columns = grid[:, 1] * by_name(events, kernels, lambda name: _tile(name)[1], float)
    area = rows * columns
    # CUTLASS deals its tiles out in another shape, so only their area is known. A square reads least.
    is_cutlass = named(events, kernels, lambda name: "cutlass" in name)
    edges = np.where(is_cutlass, 2 * np.sqrt(area), rows + columns)
    rate = speeds.FLOAT32_OF_PEAK * (peak_flops(gpu, "float32") or 0) / 2e9  # multiplications a ns
    depth = rate * durations(events, kernels) / np.maximum(area, 1)  # summed over a batch
    elements = edges * depth * (area > 0) + area * grid[:, 2]
    bytes_a_ns = speeds.STREAMING_OF_PEAK * (gpu.memory_bandwidth or np.inf) / 1e9
    return np.asarray(OPERAND_BYTES["float32"] * elements / bytes_a_ns)


def _tile(name: str) -> tuple[int, int]:
    tile = _TILE.search(name)
    return (int(tile[1]), int(tile[2])) if tile else (0, 0)
