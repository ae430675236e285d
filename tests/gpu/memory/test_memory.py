"""%gpumem against the real allocators of torch, CuPy and JAX."""

import gc
import json
import os
import subprocess
import sys
import threading
import time

import pytest

import gpuprof_ext as gp
from tests.support.memory.shell import GIB, MIB, fail, holders, run

pytestmark = pytest.mark.gpu
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


@pytest.fixture
def torch():
    import torch

    torch.zeros(1, device="cuda")
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return torch


@pytest.fixture
def notebook(shell, torch):
    run(shell, "import torch\ndef gpu(size): return torch.empty(size, dtype=torch.uint8, device='cuda')")
    yield shell
    run(shell, "%gpumem -q --release")


def spike(torch, size):
    torch.empty(size, dtype=torch.uint8, device="cuda")


def in_new_process(code, **env):
    done = subprocess.run(
        [sys.executable, "-c", code], env={**os.environ, **env}, capture_output=True, text=True
    )
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    return done.stdout


def test_a_brief_spike_is_exact_and_has_its_line(notebook, torch):
    spike(torch, 3 * GIB)
    cell = "%%gpumem -o result\na = gpu(512)\ntorch.empty(2**28, device='cuda').numel()\nb = gpu(512)"
    memory = run(notebook, cell)
    assert memory.backend == "torch"
    assert memory.peak_bytes - memory.start_bytes == GIB + 512
    assert memory.change_bytes == 1024
    (row,) = memory.gpus
    assert (row.peak_line.line, row.peak_line_is_exact, row.retries) == (3, True, 0)
    assert memory.warnings == []


def test_the_users_peak_is_untouched_and_measurements_nest(torch):
    reader, base = torch._C._cuda_memoryStats, torch.cuda.memory_allocated()
    spike(torch, 3 * GIB)
    before = {name: value for name, value in torch.cuda.memory_stats().items() if name.endswith("peak")}
    with gp.measure_memory() as outer:
        spike(torch, 2 * GIB)
        with gp.measure_memory() as inner:
            spike(torch, GIB)
            assert torch.cuda.max_memory_allocated() == base + 3 * GIB
    assert (outer.peak_bytes, inner.peak_bytes) == (base + 2 * GIB, base + GIB)
    assert torch.cuda.max_memory_allocated() == torch.accelerator.max_memory_allocated() == base + 3 * GIB
    assert torch.cuda.max_memory_reserved() == before["reserved_bytes.all.peak"]
    with gp.measure_memory() as memory:
        spike(torch, GIB)
        torch.cuda.reset_peak_memory_stats()
        assert torch.cuda.max_memory_allocated() == base
    assert memory.peak_bytes == base + GIB
    assert torch._C._cuda_memoryStats is reader
    assert not torch._C._cuda_isHistoryEnabled()


def test_the_users_history_is_left_alone(torch):
    try:
        with gp.measure_memory() as memory:
            torch.cuda.memory._record_memory_history(context=None)
            spike(torch, GIB)
        assert any(entry["size"] == GIB for entry in torch.cuda.memory._snapshot()["device_traces"][0])
    finally:
        torch.cuda.memory._record_memory_history(None)
    assert memory.peak_bytes - memory.start_bytes == GIB


def test_a_peak_in_backward_has_the_line_of_the_call(notebook):
    run(notebook, "w = torch.zeros(2**26, device='cuda', requires_grad=True)")
    memory = run(notebook, "%%gpumem -o result\nloss = w.exp().sum()\nloss.backward()\nw.grad = None")
    assert (memory.gpus[0].peak_line.source, memory.gpus[0].peak_line_is_exact) == ("loss.backward()", True)


def test_a_graph_capture_survives_the_sampler(torch):
    x, graph = torch.zeros(8, device="cuda"), torch.cuda.CUDAGraph()
    with (
        gp.measure_memory(interval="1ms") as memory,
        gp.measure_memory(backend="nvml"),
        torch.cuda.graph(graph),
    ):
        y = x + 1
        time.sleep(0.05)
    graph.replay()
    assert y.sum().item() == 8
    assert memory.warnings == []


def test_measuring_while_threads_allocate(torch):
    done = threading.Event()

    def churn():
        while not done.is_set():
            spike(torch, MIB)

    threads = [threading.Thread(target=churn) for _ in range(2)]
    for thread in threads:
        thread.start()
    try:
        for _ in range(50):
            with gp.measure_memory(interval="1ms") as memory:
                spike(torch, GIB)
            assert memory.peak_bytes >= GIB
            assert memory.warnings == []
    finally:
        done.set()
        for thread in threads:
            thread.join()


def test_hidden_holders_and_graphs_are_named_and_released(notebook, torch):
    run(notebook, "class Quiet(list):\n    def __repr__(self): return 'tensors'\nQuiet([gpu(2**28)])")
    output = f"Out[{max(notebook.user_ns['Out'])}]"
    fail(notebook, "def broken():\n    local = gpu(2**27)\n    raise ValueError\nbroken()")
    run(
        notebook,
        "w = torch.zeros(2**22, device='cuda', requires_grad=True)\n"
        "losses = [w.exp().sum() for _ in range(5)]\nsliver = gpu(2**26)[:8]",
    )
    run(notebook, "%gpumem")
    found = holders(notebook)
    assert found[output].counted_bytes == 256 * MIB
    assert found["the last traceback"].counted_bytes == 128 * MIB
    assert found["losses"].counted_bytes == 5 * (16 * MIB + 4)
    assert found["w"].counted_bytes == 16 * MIB
    assert "pins 64 MiB" in found["sliver"].note
    before = torch.cuda.memory_allocated()
    released = run(notebook, "%gpumem --release -o result")
    assert before - torch.cuda.memory_allocated() == 384 * MIB
    assert released.regained_bytes >= 384 * MIB
    assert set(holders(notebook)) == {"w", "losses", "sliver"}


def test_cupy_and_jax_arrays(notebook):
    run(
        notebook,
        "import cupy, jax\nc = {'a': cupy.empty(2**25, 'u1')}\nj = [jax.numpy.zeros(2**24, 'uint8')]\n"
        "t = gpu(2**26)\nborrowed = cupy.asarray(t)[:1024]",
    )
    run(notebook, "%gpumem")
    found = holders(notebook)
    sizes = {name: holder.counted_bytes for name, holder in found.items()}
    assert sizes == {"c": 32 * MIB, "j": 16 * MIB, "t": 64 * MIB, "borrowed": 0}
    fail(notebook, "%%gpumem -o memory\ncupy.empty(2**40, 'u1')")
    explanation = notebook.user_ns["memory"].out_of_memory
    assert (explanation.asked_bytes, explanation.cause) == (2**40, "size")
    fail(notebook, "%%gpumem -o memory\njax.numpy.broadcast_to(j[0][0], (2**19, 2**19)).block_until_ready()")
    explanation = notebook.user_ns["memory"].out_of_memory
    assert (explanation.asked_bytes, explanation.cause) == (2**38, "size")


def test_a_request_larger_than_the_card(notebook, torch, capsys):
    run(notebook, "kept = gpu(2**28)\ndef grow():\n    local = gpu(2**27)\n    return gpu(2**40)")
    assert fail(notebook, "%%gpumem -o memory\ngrow()") is torch.OutOfMemoryError
    shown = capsys.readouterr().out
    print(shown)
    assert shown.index("CUDA out of memory") < shown.index("Out of memory on GPU 0: asked for 1 TiB")
    explanation = notebook.user_ns["memory"].out_of_memory
    assert explanation.cause == "size"
    assert [holder.name for holder in explanation.state.holders[:2]] == ["kept", "local in grow()"]


@pytest.mark.parametrize(("kept", "cause"), [("pieces[::2]", "fragmentation"), ("pieces", "limit")])
def test_the_cause_under_a_limit(notebook, torch, kept, cause):
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 1.2 * GIB) / total)
    try:
        run(notebook, f"gpu(2**30).numel()\npieces = [gpu(2**26) for _ in range(16)]\npieces = {kept}")
        fail(notebook, "%%gpumem -o memory\ngpu(2**29)")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert notebook.user_ns["memory"].out_of_memory.cause == cause
    assert notebook.user_ns["memory"].gpus[0].retries == 1


def test_the_curve_under_a_trace(notebook, torch, tmp_path):
    base = torch.cuda.memory_allocated()
    cell = "%%gputrace --memory -q -o result\ngpu(512).zero_()\ngpu(2**30).zero_()\ngpu(512).zero_()\nNone"
    trace = run(notebook, cell)
    with open(trace.save(tmp_path / "trace.json")) as file:
        events = json.load(file)["traceEvents"]
    points = [
        (max(event["args"].values()), event["ts"])
        for event in events
        if event.get("ph") == "C" and event["name"] == "allocated"
    ]
    launches = sorted(event["ts"] for event in events if event.get("name") == "cudaLaunchKernel")
    print(points, launches, trace.summary().warnings)
    assert max(points)[0] == base + GIB
    assert launches[0] < max(points)[1] < launches[1]


ASK = """
import ctypes, sys
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
shell.run_cell("%load_ext gpuprof_ext\\nimport torch")
shell.run_cell("%gpumem -o state").raise_error()
shell.run_cell("%gpumem --release -q").raise_error()
shell.run_cell("%gpumem -q pass").raise_error()
assert [gpu.rest_bytes for gpu in shell.user_ns["state"].gpus] == [0]
assert ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 3, "CUDA was started"
shell.run_cell("%gpumem -o memory --backend torch torch.empty(2**28, device='cuda').numel()").raise_error()
shell.run_cell("%gputrace -q --memory torch.ones(9, device='cuda').numel()").raise_error()
assert "torch._inductor" not in sys.modules
assert (shell.user_ns["memory"].start_bytes, shell.user_ns["memory"].peak_bytes) == (0, 2**30)
shell.run_cell("x = torch.ones(2**20, device='cuda')\\n%gpumem").raise_error()
"""


def test_asking_starts_no_cuda_and_expandable_segments_claim_nothing(torch):
    uuid = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    shown = in_new_process(ASK, CUDA_VISIBLE_DEVICES=uuid, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
    assert "fragmentation is unknown" in shown
