"""Which line launched what, read from the interpreter's frames."""

import os
import random
import subprocess
import sys
import threading
import traceback

import pytest

import gpuprof_ext as gp
from gpuprof_ext.capture.python import frames
from gpuprof_ext.model.events import Kind
from tests import standin
from tests.support.traces import line_holding, traced


def kernels_by_place(trace):
    return {(row.file, row.line): row.kernels for row in trace.lines() if row.kernels}


def test_own_and_inclusive_time_across_cells(gpu, shell):
    shell.user_ns["gpu"] = gpu
    shell.run_cell("def f():\n    gpu.launch(ns=700)\n    yield\n    gpu.launch(ns=300)", store_history=True)
    shell.run_cell(
        "%%gputrace -q\nlist(f())\ngpu.launch(ns=2_000_000)\n\ngpu.synchronize()", store_history=True
    )
    rows = {(row.file, row.line): row for row in gp.last().lines()}
    assert {place: (row.gpu_ns, row.inclusive_gpu_ns) for place, row in rows.items()} == {
        ("Cell In[1]", 2): (700, 700),
        ("Cell In[1]", 4): (300, 300),
        ("Cell In[2]", 2): (0, 1000),
        ("Cell In[2]", 3): (2_000_000, 2_000_000),
        ("Cell In[2]", 5): (0, 0),
    }
    assert rows["Cell In[2]", 5].blocked_ns > 0


def test_code_that_takes_the_place_of_freed_code_keeps_its_own_line(gpu):
    def work():
        for line in range(1, 200):
            exec(compile("\n" * (line - 1) + "gpu.launch()", "made→up.py", "exec"), {"gpu": gpu})

    assert kernels_by_place(traced(work)) == {("made→up.py", line): 1 for line in range(1, 200)}


INDUCTOR_FILE = f"/data/cache/ab/c{'ab' * 25}c.py"


@pytest.mark.parametrize("stacks", [False, True])
@pytest.mark.parametrize("file", ["<string>", "<eval_with_key>.7", "<@beartype(f) at 0x1>", INDUCTOR_FILE])
def test_generated_code_is_never_the_users_line(gpu, tmp_path, file, stacks):
    scope = {"gpu": gpu}
    exec(compile("def launcher(): gpu.launch()\ndef call(): launcher()", file, "exec"), scope)
    trace = traced(lambda: scope["call"](), stacks=stacks, export=tmp_path / "run.json")
    for each in (trace, gp.load(tmp_path / "run.json")):
        assert [row.kernels for row in each.lines() if "call" in row.source] == [1]
        assert file not in {row.file for row in each.lines()}
    assert trace._events.is_kind(Kind.PYTHON).any() == stacks


def test_a_program_given_as_a_string_keeps_its_lines():
    program = """import gpuprof_ext as gp; from tests.standin import Gpu
gpu = Gpu(); exec("def launcher(): gpu.launch()")
def step():
    launcher()
with gp.record() as recording:
    step()
print([(row.file, row.line) for row in recording.trace.lines() if row.kernels])"""
    shown = subprocess.check_output(
        [sys.executable, "-c", program], env=os.environ | standin.environment(), text=True
    )
    assert shown == "[('<string>', 4)]\n"


def test_beside_a_debugger_and_deep_recursion(gpu):
    def dive(depth):
        return dive(depth - 1) if depth else gpu.launch("deep")

    def tracer(*_):
        return tracer

    before = sys.gettrace()
    sys.settrace(tracer)
    try:
        trace = traced(lambda: dive(600))
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(before)
    assert line_holding(trace, '"deep"').kernels == 1


def test_a_thread_keeps_its_own_line(gpu):
    def work():
        thread = threading.Thread(target=lambda: gpu.launch("theirs"))
        thread.start()
        thread.join()

    row = line_holding(traced(work), '"theirs"')
    assert row.kernels == row.inclusive_kernels == 1


def test_autograd_threads_work_for_the_caller_of_backward(gpu):
    torch = pytest.importorskip("torch")
    x = torch.ones(1, requires_grad=True)
    # On the CPU, autograd starts no thread of its own.
    x.register_hook(lambda _: gpu.launch_from_thread("pt_autograd_0"))

    def work():
        x.sum().backward()
        x.mean().backward()
        gpu.launch_from_thread("pt_autograd_0")

    trace = traced(work)
    assert line_holding(trace, "x.sum().backward()").kernels == line_holding(trace, "x.mean()").kernels == 1
    assert [row.kernels for row in trace.lines() if not row.line] == [1]
    assert torch.autograd.graph.Variable is torch.autograd.Variable


def test_stacks_and_module_names(gpu):
    torch = pytest.importorskip("torch")

    class Block(torch.nn.Module):
        def forward(self, x):
            gpu.launch()

    model = torch.nn.Sequential(Block(), Block())
    events = traced(lambda: model(None), ops=True, stacks=True)._events
    slices = {events.names[name] for name in events.name[events.is_kind(Kind.PYTHON)]}
    assert {"nn.Module: Sequential_0", "nn.Module: Block_0", "nn.Module: Block_1"} <= slices
    assert any(name.startswith("torch/nn/modules/container.py(") for name in slices)
    assert not any("gpuprof_ext/" in name for name in slices)


@pytest.mark.parametrize("options", [{}, {"stacks": True}], ids=["default", "stacks"])
def test_stacks_within_modules_are_pythons_own(gpu, options):
    """The collector reads the frames outside a module's call only once."""
    torch, chance, expected = pytest.importorskip("torch"), random.Random(5), {}

    def launch():
        stack = [(each.f_code, line, each) for each, line in traceback.walk_stack(sys._getframe().f_back)]
        expected[name := f"k{len(expected)}"] = [
            line if code.co_filename == __file__ else type(each.f_locals["self"]).__name__
            for code, line, each in stack[::-1]
            if code.co_filename == __file__ or code.co_name == "_wrapped_call_impl"
        ]
        gpu.launch(name)

    class Wanderer(torch.nn.Module):
        def forward(self, depth):
            for choice in chance.choices(range(6), k=4):
                if choice == 0:
                    gpu.synchronize(7)
                elif choice == 1 and depth:
                    chance.choice(wanderers)(depth - 1)
                elif choice == 2 and depth:
                    with gp.annotate("range"):
                        chance.choice(wanderers)(depth=depth - 1)
                elif choice == 3:
                    launch()
                else:
                    launch()

    def work():
        for _ in range(20):
            wanderers[0](5)
            launch()
            wanderers[0](5)

    wanderers = [type(name, (Wanderer,), {})() for name in ("One", "Other", "Third")]
    for _ in range(2):
        expected.clear()
        events = traced(work, **options)._events
        kernels = events.is_kind(Kind.KERNEL)
        found = {
            events.names[name]: [
                frame.function if frame.role == "module" else frame.line
                for frame in events.stacks[stack]
                if frame.role == "module" or frame.file.endswith("test_lines.py")
            ][:-1]
            for name, stack in zip(events.name[kernels], events.stack[events.launch[kernels]], strict=True)
        }
        assert len(found) > 500
        assert found == expected


def test_no_lines_and_no_source(gpu, tmp_path):
    def work():
        gpu.launch()  # a secret

    assert kernels_by_place(traced(work, lines=False)) == {("(no line)", 0): 1}
    trace = traced(work, source=False, export=tmp_path / "run.json")
    assert all(row.line and not row.source for row in trace.lines())
    assert "secret" not in (tmp_path / "run.json").read_text()


@pytest.mark.parametrize("field", frames.Offsets._fields)
def test_a_wrong_offset_turns_lines_off_and_does_not_crash(gpu, monkeypatch, field):
    right = frames.OFFSETS[sys.version_info[:2]]
    if getattr(right, field) == frames.ABSENT or field == "owner":
        pytest.skip("no check tells a wrong value of this field from the right one")
    monkeypatch.setitem(
        frames.OFFSETS, sys.version_info[:2], right._replace(**{field: getattr(right, field) + 16})
    )
    frames.verified_offsets.cache_clear()
    try:
        summary = traced(gpu.launch).summary()
    finally:
        frames.verified_offsets.cache_clear()
    assert summary.kernels == 1
    assert "Lines and stacks were not recorded" in summary.warnings[0]
