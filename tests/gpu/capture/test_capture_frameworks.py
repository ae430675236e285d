"""Each framework, in a real kernel that had used CUDA before %load_ext."""

import pytest

from tests.support.notebooks import run_cells, text_of

pytestmark = pytest.mark.gpu

# The set-up defines run(), which launches this many kernels, one of them with this in its name.
FRAMEWORKS = {
    "torch.compile": (1, "triton_poi_fused", """
import torch
x, f = torch.ones(4096, device="cuda"), torch.compile(lambda x: (x * 2).sin() + 1)
def run(): f(x)"""),
    "CuPy": (2, "cupy_add", """
import cupy
x = cupy.ones(4096)
def run(): (x + x) * 2"""),
    "JAX": (1, "fusion", """
import jax
x, f = jax.numpy.ones(4096), jax.jit(lambda x: jax.numpy.sin(x * 2) + 1)
def run(): f(x).block_until_ready()"""),
    "Triton": (1, "double_it", """
import torch, triton, triton.language as tl
@triton.jit
def double_it(x):
    tl.store(x + tl.arange(0, 64), tl.load(x + tl.arange(0, 64)) * 2)
x = torch.ones(64, device="cuda")
def run(): double_it[(1,)](x)"""),
    "Numba": (1, "increment", """
import numpy
numpy.row_stack = numpy.vstack  # numba-cuda still names it
from numba import cuda
@cuda.jit
def increment(x):
    x[cuda.grid(1)] += 1
x = cuda.to_device(numpy.zeros(256 * 256))
def run(): increment[256, 256](x)"""),
}  # fmt: skip


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    from concurrent.futures import ThreadPoolExecutor

    def report(setup, folder):
        cells = (
            f"{setup}\nrun()",
            "%load_ext gpuprof_ext",
            "%%gputrace -o trace\nfor _ in range(10):\n    run()",
        )
        answer = "print(trace.summary().kernels, sum(r.kernels for r in trace.lines() if r.line), trace.kernels()[0].name, trace.kernels()[-1].name)"  # noqa: E501
        return [text_of(cell) for cell in run_cells(*cells, answer, folder=folder)]

    with ThreadPoolExecutor() as pool:
        return {
            name: pool.submit(report, setup, tmp_path_factory.mktemp("kernel"))
            for name, (_, _, setup) in FRAMEWORKS.items()
        }


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_framework_is_traced_with_its_lines(reports, framework):
    *_, report, answer = reports[framework].result()
    print(report, answer)
    kernels, name, _ = FRAMEWORKS[framework]
    assert answer.startswith(f"{10 * kernels} {10 * kernels} ")
    assert name in answer
    assert f"{10 * kernels} kernels" in report


def test_cell_that_imports_torch_and_starts_cuda(tmp_path):
    cells = run_cells(
        "%load_ext gpuprof_ext",
        "%%gputrace -q\npass",
        "import ctypes; ctypes.CDLL('libcuda.so.1').cuDeviceGetCount(ctypes.byref(ctypes.c_int()))",
        "%%gputrace -o trace\nimport torch\n"
        "w = torch.ones(9, device='cuda', requires_grad=True)\n(w * w).sum().backward()",
        "[row.line for row in trace.lines() if row.kernels], trace.summary().warnings",
        folder=tmp_path,
    )
    print(*map(text_of, cells), sep="\n")
    not_initialized = "3"
    assert text_of(cells[2]) == not_initialized
    assert text_of(cells[4]) in ("([3, 4], [])", "([4, 3], [])")
