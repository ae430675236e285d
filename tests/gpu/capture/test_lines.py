"""Lines, ranges, operators and steps."""

import threading

import pytest

import gpuprof_ext as gp
from gpuprof_ext.model.events import Kind
from tests.support.traces import line_holding, traced

pytestmark = pytest.mark.gpu
torch = pytest.importorskip("torch")

FOUR_LINES = {
    "torch": (
        "import torch; a = torch.randn(8192, 8192, device='cuda'); s = torch.ones(1, device='cuda')\n"
        "h = torch.ones(1000).pin_memory()",
        "u = h.cuda(non_blocking=True)\np = a @ a\nt = s + 1\nt.item()",
    ),
    "CuPy": (
        "import cupy, cupyx; a = cupy.ones((8192, 8192), 'f'); s = cupy.ones(1, 'f')\n"
        "h = cupyx.zeros_pinned(1000, 'f')",
        "u = cupy.asarray(h)\np = a @ a\nt = s + 1\nt.item()",
    ),
}


@pytest.mark.parametrize("framework", FOUR_LINES)
def test_each_line_is_charged_for_what_it_launched(shell, framework):
    setup, cell = FOUR_LINES[framework]
    for source in (setup, cell, cell, f"%%gputrace -o trace\n{cell}"):
        shell.run_cell(source, store_history=True).raise_error()
    rows = {row.line: row for row in shell.user_ns["trace"].lines()}
    upload, product, add, item = (rows.pop(line) for line in (2, 3, 4, 5))
    assert not rows
    assert [row.kernels for row in (upload, product, add, item)] == [0, 1, 1, 0]
    assert [row.memcpy_bytes for row in (upload, product, add, item)] == [4000, 0, 0, 4]
    assert product.gpu_ns > 100 * add.gpu_ns
    assert item.blocked_ns > 0.5 * product.gpu_ns
    assert product.blocked_ns == add.blocked_ns == 0


def test_backward_and_threads_keep_their_lines():
    w, g = torch.ones(64, device="cuda", requires_grad=True), torch.ones(64, device="cuda")
    first, second = w.sin(), w.cos()

    def work():
        first.backward(g)
        second.backward(g)
        thread = threading.Thread(target=lambda: g.mul_(1))
        thread.start()
        thread.join()

    trace = traced(work)
    print(trace.lines())
    assert line_holding(trace, "first.backward").kernels == 2
    assert line_holding(trace, "second.backward").kernels == 4
    assert line_holding(trace, "g.mul_").kernels == 1
    assert all(row.line for row in trace.lines())


def test_ranges_from_every_source():
    import cupy
    import nvtx

    x = torch.ones(64, device="cuda")

    def work():
        with gp.annotate("ours"), torch.cuda.nvtx.range("torch's"):
            x.add_(1)
            cupy.cuda.nvtx.RangePush("CuPy's")
            x.add_(1)
            cupy.cuda.nvtx.RangePop()
            with nvtx.annotate("the package's", domain="mine"):
                x.add_(1)

    for _ in range(2):
        trace = traced(work)
        kernels = {row.name: row.kernels for row in trace.ranges()}
        assert kernels == {"ours": 3, "torch's": 3, "CuPy's": 1, "the package's": 1}
        assert trace._events.is_kind(Kind.GPU_RANGE).sum() == 4
        assert trace.summary().warnings == []


def test_operators_shapes_modules_and_stacks():
    model = torch.nn.Sequential(torch.nn.Linear(4096, 4096), torch.nn.ReLU(), torch.nn.Linear(4096, 8)).cuda()
    x = torch.ones(2048, 4096, device="cuda")
    model(x)

    def work():
        with torch.profiler.record_function("forward"):
            model(x)

    trace = traced(work, shapes=True, stacks=True)
    trace.show()
    product = trace.operators()[0]
    assert (product.name, product.shapes) == ("aten::addmm", "[[4096], [2048, 4096], [4096, 4096], [], []]")
    assert 1 < product.tflops < 1000
    assert [row.name for row in trace.ranges()] == ["forward"]
    names = trace._events.names
    assert {"nn.Module: Sequential_0", "nn.Module: Linear_0", "nn.Module: Linear_1"} <= set(names)
    assert any(name.startswith("torch/nn/modules/linear.py(") for name in names)
    assert not torch._C._autograd._profiler_enabled()


@pytest.mark.parametrize("marked", [False, True])
@pytest.mark.parametrize("warmup", [0, 2, "1ms"])
def test_three_iterations_hold_three_steps(marked, warmup):
    model = torch.nn.Linear(64, 64).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    x = torch.ones(8, 64, device="cuda")

    def train(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()
            if marked:
                gp.step()

    train(2)
    one = traced(lambda: train(1)).summary().kernels
    trace = traced(lambda: train(200), iterations=3, warmup=warmup)
    assert (trace.summary().kernels, trace.summary().warnings) == (3 * one, [])
    assert [row.kernels for row in trace.steps()] == [one] * 3
