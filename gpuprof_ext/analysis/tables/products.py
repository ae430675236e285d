"""The arithmetic in one call of a matrix product, from the shapes and types of its inputs."""

import re
from collections.abc import Mapping
from math import prod
from typing import Any

# Where the two matrices are among each product's inputs.
_FIRST_MATRIX = dict.fromkeys(("mm", "bmm", "_int_mm", "_scaled_mm", "_scaled_mm_v2"), 0)
_FIRST_MATRIX |= dict.fromkeys(("_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2"), 0)
_FIRST_MATRIX |= dict.fromkeys(("addmm", "baddbmm", "addbmm", "_addmm_activation"), 1)
# Quantised weights are transposed, packed or tiled: the input and the axis that count the output's columns.
_COLUMNS = {
    "_weight_int8pack_mm": (1, 0),
    "_weight_int4pack_mm": (3, 1),
    "_weight_int4pack_mm_with_scales_and_zeros": (1, 0),
    "_mixed_dtypes_linear": (2, 0),
}
# As in Float4_e2m1fn_x2, quint4x2 and bits1x8.
_PACKED = re.compile(r"[\d_]x([248])$")


def operations(name: str, args: Mapping[str, Any]) -> int:
    """0 for anything but a product of known shapes."""
    if not name.startswith("aten::"):
        return 0
    name, dims = name.removeprefix("aten::").removesuffix("_"), args.get("Input Dims")
    if name in _COLUMNS:
        left, (place, axis) = _shape(dims, 0), _COLUMNS[name]
        return 2 * prod(left) * sum(_shape(dims, place)[axis : axis + 1]) if left else 0
    if (first := _FIRST_MATRIX.get(name)) is None:
        return 0
    left, right = _shape(dims, first), _shape(dims, first + 1)
    if len(left) < 2 or len(right) < 2:
        return 0
    if "grouped" in name and len(right) == 2:
        left = left[-2:]  # the groups share out the columns
    if isinstance(kind := _entry(args.get("Input type"), first), str) and kind:
        packing = int(packed[1]) if (packed := _PACKED.search(kind)) else 1
    else:
        packing = 2 if name.startswith("_scaled_mm") and _has_fp4_scales(left, _entry(dims, 2)) else 1
    return 2 * prod(left) * right[-1] * packing


def _has_fp4_scales(left: list[int], scales: Any) -> bool:
    """NVTX gives no types. But fp4 has a scale for each 8 or 16 bytes of a row, and fp8 for 32 or more.

    Rows are padded to 128, and a row's scales to 4.
    """
    shape = _shape(scales, 0) or _shape([scales], 0)  # the second version takes a list of tensors
    rows = -(-left[-2] // 128) * 128
    nvfp4, mxfp4, mxfp8 = (rows * -(-left[-1] // (4 * block)) * 4 for block in (8, 16, 32))
    return bool(shape) and prod(shape) in {nvfp4, mxfp4} - {mxfp8}


def _entry(values: Any, place: int) -> Any:
    return values[place] if isinstance(values, list | tuple) and place < len(values) else None


def _shape(dims: Any, place: int) -> list[int]:
    sizes = _entry(dims, place)
    sound = isinstance(sizes, list | tuple) and len(sizes) <= 8
    return list(sizes) if sound and all(isinstance(size, int) and 0 <= size < 2**63 for size in sizes) else []
