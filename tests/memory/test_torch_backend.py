import random
import sys
import threading
import traceback
from dataclasses import field, make_dataclass

import pytest

import gpuprof_ext as gp
from gpuprof_ext.memory.sampling import line_watch
from gpuprof_ext.model.source import user_code
from tests.support.memory.shell import GIB, MIB, await_sampler_end, fail, run

torch = pytest.importorskip("torch")


@pytest.fixture
def notebook(shell, allocator, monkeypatch):
    # A loaded machine would use up the watch's budget.
    monkeypatch.setattr(line_watch, "_ALLOWANCE_S", 60)
    shell.user_ns["gpu"] = allocator
    monkeypatch.setattr(
        user_code, "_is_library", lambda file: not file.startswith(("<ipython-input", "<string>"))
    )
    return shell


exact_lines = pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10 gets sampled lines")


def hooks():
    monitoring = getattr(sys, "monitoring", None)
    tools = monitoring and [monitoring.get_tool(tool) for tool in range(6)]
    await_sampler_end()
    return sys.gettrace(), tools, torch._C._cuda_memoryStats


@exact_lines
def test_start_peak_end_and_line(notebook, allocator, capsys):
    allocator.add(GIB)
    allocator.spike(9 * GIB)
    memory = run(
        notebook, "%%gpumem -o result\ngpu.add(512)\ngpu.spike(2**30)\ngpu.retries += 2\ngpu.add(512)"
    )
    assert memory.backend == "torch"
    assert (memory.start_bytes, memory.peak_bytes, memory.end_bytes) == (GIB, 2 * GIB + 512, GIB + 1024)
    (row,) = memory.gpus
    assert (row.peak_active_bytes, row.peak_reserved_bytes, row.retries) == (2 * GIB + 512, 10 * GIB, 2)
    shown = capsys.readouterr().out
    for expected in (
        "Peak 2 GiB (+1 GiB)",
        "at Cell In[1], line 3",
        "gpu.spike(2**30)",
        "2 allocator retries",
        "Backend torch",
    ):
        assert expected in shown


@pytest.mark.parametrize(
    ("statement", "source"),
    [
        ("inner(9)", "gpu.spike(size)"),
        ("gpu.spike(inner(1) + 9)", "gpu.spike(inner(1) + 9)"),
        ("inner(gpu.spike(9) or 1)", "inner(gpu.spike(9) or 1)"),
    ],
)
@exact_lines
def test_the_line_in_and_around_a_function(notebook, statement, source):
    run(notebook, "def inner(size):\n    gpu.spike(size)\n    return size")
    for _ in range(2):
        (row,) = run(notebook, f"%%gpumem -o result\n{statement}\nx = 1").gpus
        assert (row.peak_line.source, row.peak_line_is_exact) == (source, True)


@exact_lines
@pytest.mark.parametrize("header", ["%%gpumem -o memory", "%%gpumem -o outer\n%%gpumem -o memory"])
@pytest.mark.parametrize(
    ("body", "source"),
    [
        ("gpu.spike(9)", "gpu.spike(9)"),
        ("gpu.spike(9)\nx = 1", "gpu.spike(9)"),
        ("x = 1\nx = gpu.spike(9)", "x = gpu.spike(9)"),
        ("x = 1\nx = gpu.spike(9) or 1 / 0\nx = 2", "x = gpu.spike(9) or 1 / 0"),
    ],
)
def test_a_peak_on_the_first_or_last_line_is_not_the_headers(notebook, header, body, source):
    notebook.run_cell(f"{header}\n{body}")
    (row,) = notebook.user_ns["memory"].gpus
    assert (row.peak_bytes, row.peak_line.source, row.peak_line_is_exact) == (9, source, True)


@exact_lines
@pytest.mark.parametrize("sizes", [(9, 1), (1, 9)])
def test_the_line_of_a_with_statement_may_be_the_peaks(notebook, allocator, sizes):
    class Other:
        __enter__, __exit__ = (lambda *_, size=size: allocator.spike(size) for size in sizes)

    notebook.user_ns.update(gp=gp, other=Other())
    memory = run(notebook, "with gp.measure_memory() as result, other:\n    gpu.spike(5)")
    assert memory.gpus[0].peak_line.line == 1


def test_the_wrappers_go_once_the_earlier_peak_is_passed(notebook, allocator):
    before = hooks()
    allocator.spike(5)
    run(notebook, "%gpumem gpu.spike(4)")
    assert hooks() != before
    run(notebook, "%gpumem gpu.spike(6)")
    assert hooks() == before


@exact_lines
def test_a_generated_method_is_no_line_of_the_users(notebook, allocator):
    batch = make_dataclass("Batch", [("x", int, field(default_factory=lambda: allocator.spike(9)))])
    notebook.user_ns["Batch"] = batch
    memory = run(notebook, "%%gpumem -o result\nx = 1\nBatch()\nx = 2")
    assert [row.peak_line.source for row in memory.gpus] == ["Batch()"]


@exact_lines
def test_a_statement_and_a_cell_given_as_text(notebook):
    assert run(notebook, "%gpumem -o result gpu.spike(5)").gpus[0].peak_line.source == "gpu.spike(5)"
    run(notebook, r"get_ipython().run_cell_magic('gpumem', '-o memory', 'x = 1\ngpu.spike(7)\nx = 2')")
    assert notebook.user_ns["memory"].gpus[0].peak_line.line == 3


@exact_lines
def test_a_hot_function_counts_as_the_line_that_called_it(notebook, monkeypatch):
    monkeypatch.setattr(line_watch, "_ALLOWANCE_S", 0.2)
    run(notebook, "def hot():\n    for _ in range(2_000_000):\n        pass\n    gpu.spike(9)")
    (row,) = run(notebook, "%%gpumem -o result\nhot()\nx = 1").gpus
    assert row.peak_line.source == "hot()"


@exact_lines
def test_a_hot_cell_given_as_text_counts_as_the_line_that_ran_it(notebook, monkeypatch):
    monkeypatch.setattr(line_watch, "_ALLOWANCE_S", 0.2)
    notebook.user_ns["text"] = "for _ in range(2_000_000):\n    pass\nx = gpu.spike(9)"
    cell = "get_ipython().run_cell_magic('gpumem', '-o result', text)"
    assert run(notebook, cell).gpus[0].peak_line.source == cell


@exact_lines
@pytest.mark.parametrize(
    ("body", "source"),
    [
        ("gpu.spike(10)\n    if step == 40:\n        gpu.spike(99)", "gpu.spike(99)"),
        ("gpu.spike(99 if step == 40 else 10)", "gpu.spike(99 if step == 40 else 10)"),
    ],
)
def test_a_loop_is_spared_yet_a_late_peak_has_its_line(notebook, allocator, body, source):
    cell = f"%%gpumem -o result --interval 1h\nfor step in range(50):\n    {body}" + "\n    x = 1" * 10
    (row,) = run(notebook, cell).gpus
    assert (row.peak_line.source, row.peak_line_is_exact) == (source, True)
    assert allocator.reads < 50 * 4


def test_a_hot_cell_gets_a_sampled_line_and_an_exact_peak(notebook, monkeypatch, capsys):
    monkeypatch.setattr(line_watch, "_ALLOWANCE_S", 0.001)
    cell = "%%gpumem -o result\nfor _ in range(200_000):\n    pass\ngpu.spike(9); gpu.await_reads(5)"
    (row,) = run(notebook, cell).gpus
    assert (row.peak_bytes, row.peak_line.line, row.peak_line_is_exact) == (9, 4, False)
    assert "at or just before" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_is_not_watched(notebook):
    cell = """%%gpumem
import os
if not (child := os.fork()):
    before = gpu.reads
    os._exit(gpu.reads - before)
result = os.waitpid(child, 0)[1]"""
    assert run(notebook, cell) == 0


def test_compiled_code_is_not_disturbed(notebook):
    run(
        notebook,
        "import torch\ngraphs = []\n"
        "@torch.compile(fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)\n"
        "def double(x):\n    return x * 2",
    )
    assert run(notebook, "%%gpumem\nresult = [double(torch.ones(1)).item() for _ in range(2)]") == [2, 2]
    assert len(notebook.user_ns["graphs"]) == 1


@pytest.mark.parametrize("seed", range(20))
def test_every_window_and_the_user_see_their_own_peak(allocator, seed):
    chance, level, users_peak, open_ = random.Random(seed), 0, 0, []
    for _ in range(40):
        match chance.choice(["allocate", "allocate", "free", "open", "close", "reset"]):
            case "allocate" | "free" as action:
                change = chance.randint(1, 99) if action == "allocate" else -chance.randint(0, level)
                allocator.add(change)
                level += change
                users_peak = max(users_peak, level)
                open_ = [(memory, max(peak, level)) for memory, peak in open_]
            case "open":
                open_.append((gp.measure_memory().__enter__(), level))
            case "close" if open_:
                memory, peak = open_.pop(chance.randrange(len(open_)))
                memory.__exit__(None, None, None)
                assert memory.peak_bytes == peak
            case "reset":
                torch.cuda.reset_peak_memory_stats(0)
                users_peak = level
        assert torch.cuda.max_memory_allocated(0) == users_peak
    for memory, peak in open_:
        memory.__exit__(None, None, None)
        assert memory.peak_bytes == peak


@pytest.mark.parametrize("magic", ["%reload_ext", "%unload_ext"])
def test_unloading_keeps_torchs_peaks(notebook, allocator, magic):
    before = hooks()
    allocator.spike(GIB)
    stats = torch.cuda.memory_stats(0)
    run(notebook, "%gpumem gpu.spike(1)")
    run(notebook, f"{magic} gpuprof_ext")
    assert torch.cuda.max_memory_allocated(0) == GIB
    peaks = [name for name in stats if name.endswith(".peak")]
    assert [torch.cuda.memory_stats(0)[name] for name in peaks] == [stats[name] for name in peaks]
    torch.cuda.reset_peak_memory_stats(0)
    assert hooks() == before


def test_an_interrupt_leaves_no_thread_or_hook(notebook):
    before = hooks()
    assert fail(notebook, "%%gpumem -o memory\ngpu.spike(7)\nraise KeyboardInterrupt") is KeyboardInterrupt
    assert hooks() == before
    assert notebook.user_ns["memory"].peak_bytes == 7


@pytest.mark.parametrize("caller", ["open", pytest.param("_look_between_lines", marks=exact_lines), "stop"])
def test_an_interrupt_while_starting_looking_or_stopping(notebook, allocator, monkeypatch, caller):
    callers = [caller]

    def stats(device):
        if callers and caller in [frame.name for frame in traceback.extract_stack()]:
            callers.clear()
            raise KeyboardInterrupt
        return allocator.stats(device)

    monkeypatch.setattr(torch._C, "_cuda_memoryStats", stats)
    before = hooks()
    assert fail(notebook, "%%gpumem --interval 1h\ngpu.add(1)\nx = 1") is KeyboardInterrupt
    assert hooks() == before


@exact_lines
@pytest.mark.parametrize("after", ["", "\nwent_on = True"])
@pytest.mark.parametrize("block", ["", "with lock:\n    ", "with lock:\n  with held():\n    "])
def test_an_interrupt_at_the_end_of_a_with_block_does_not_skip_its_exit(
    notebook, allocator, monkeypatch, block, after
):
    def stats(device):
        if notebook.user_ns.pop("interrupt", False):
            raise KeyboardInterrupt
        return allocator.stats(device)

    monkeypatch.setattr(torch._C, "_cuda_memoryStats", stats)
    locks = {"lock": threading.Lock(), "other": threading.Lock()}
    notebook.user_ns.update(locks)
    held = "def held():\n    other.acquire()\n    yield\n    other.release()"
    run(notebook, f"import contextlib\n@contextlib.contextmanager\n{held}")
    before = hooks()
    assert fail(notebook, f"%%gpumem --interval 1h\n{block}interrupt = True{after}") is KeyboardInterrupt
    assert not any(lock.locked() for lock in locks.values())
    assert "went_on" not in notebook.user_ns
    assert hooks() == before


def test_each_gpu_has_its_row(allocator):
    allocator.add(MIB)
    with gp.measure_memory() as memory:
        allocator.spike(GIB, device=1)
    assert [(row.device, row.peak_bytes) for row in memory.gpus] == [(0, MIB), (1, GIB)]
    assert memory.peak_bytes == GIB + MIB
    assert [trace.name for trace in memory.figure().data][:2] == ["GPU 0: allocated", "GPU 0: reserved"]


def test_cuda_may_start_inside_the_measurement(allocator):
    allocator.initialized = False
    with gp.measure_memory(backend="torch") as memory:
        allocator.initialized = True
        allocator.add(GIB)
    assert (memory.start_bytes, memory.end_bytes) == (0, GIB)


def test_an_allocator_without_statistics(allocator, monkeypatch):
    def refuse(device):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats")

    monkeypatch.setattr(torch._C, "_cuda_memoryStats", refuse)
    with gp.measure_memory() as memory:
        pass
    assert memory.peak_bytes is None
    assert "use --backend nvml" in memory.warnings[0]
