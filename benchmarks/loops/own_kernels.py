"""Kernels of known character, in Triton and CuPy. Each function returns one that launches its kernel once."""

import cupy
import torch
import triton
import triton.language as tl

SOURCE = """
extern "C" __global__ void spin(long long cycles) {
    for (long long began = clock64(); clock64() - began < cycles;) {}
}
extern "C" __global__ void add(const float4 *a, const float4 *b, float4 *sum) {
    size_t at = (size_t)blockIdx.x * blockDim.x + threadIdx.x;
    float4 x = a[at], y = b[at];
    sum[at] = make_float4(x.x + y.x, x.y + y.y, x.z + y.z, x.w + y.w);
}
"""


@triton.jit
def product(a, b, c, SIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, SIZE, DEPTH):
        inner = first + tl.arange(0, DEPTH)
        left, right = tl.load(a + rows * SIZE + inner[None, :]), tl.load(b + inner[:, None] * SIZE + columns)
        total = tl.dot(left, right, total)
    tl.store(c + rows * SIZE + columns, total.to(tl.bfloat16))


@triton.jit
def add(a, b, c, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(c + at, tl.load(a + at) + tl.load(b + at))


@triton.jit
def spin(x, rounds):
    value = tl.load(x)
    for _ in range(rounds):
        value = value * 0.5 + 0.25
    tl.store(x, value)


def matrices(size):
    return [torch.randn(size, size, device="cuda", dtype=torch.bfloat16) for _ in range(3)]


def vectors(size=2**28):
    return [torch.randn(size, device="cuda") for _ in range(3)]


def triton_product(rows=128, columns=256, warps=8, stages=3, size=4096, depth=64):
    operands, grid = matrices(size), (size // rows, size // columns)
    return lambda: product[grid](*operands, size, rows, columns, depth, num_warps=warps, num_stages=stages)


def triton_add(block=1024, warps=4, size=2**28):
    operands = vectors(size)
    return lambda: add[(size // block,)](*operands, block, num_warps=warps)


def triton_spin(rounds=400_000):
    x = torch.zeros(1, device="cuda")
    return lambda: spin[(1,)](x, rounds)


def cupy_add(threads=256, size=2**28, shared_bytes=0):
    kernel, operands = cupy.RawKernel(SOURCE, "add"), tuple(map(cupy.asarray, vectors(size)))
    return lambda: kernel((size // 4 // threads,), (threads,), operands, shared_mem=shared_bytes)


def cupy_spin(cycles=2 * 10**6):
    kernel = cupy.RawKernel(SOURCE, "spin")
    return lambda: kernel((1,), (32,), (cupy.int64(cycles),))
