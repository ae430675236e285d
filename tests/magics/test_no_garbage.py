"""A measurement keeps nothing of the code's alive, not even until the next garbage collection.

A tensor would keep its memory, and a CUDA graph that is collected during a capture breaks that capture.
"""

import gc
import time
import weakref
from pathlib import Path

import pytest

import gpuprof_ext as gp


class Owned:
    pass


@pytest.fixture(autouse=True)
def without_collection():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize(
    "options",
    [{}, {"duration": "1ms"}, {"warmup": "1ms"}, {"stacks": True}, {"memory": True}, {"ops": True}],
    ids=str,
)
def test_a_function_that_records_frees_its_locals(gpu, options):
    if "ops" in options:
        pytest.importorskip("torch")  # importing it leaves garbage of its own

    def work():
        owned = Owned()
        with gp.record(**options):
            for _ in range(20):
                gpu.launch()
                time.sleep(0.002)
        return weakref.ref(owned)

    assert [work()() for _ in range(2)] == [None, None]


def test_a_module_frees_its_input(gpu):
    torch = pytest.importorskip("torch")

    class Slow(torch.nn.Module):
        def forward(self, owned):
            gpu.launch()
            time.sleep(0.1)
            gpu.launch()
            return weakref.ref(owned)

    with gp.record() as recording:
        reference = torch.nn.Sequential(Slow())(Owned())
    assert [row.type for row in recording.trace.modules()] == ["Sequential", "Slow"]
    assert reference() is None


@pytest.mark.parametrize("magic", ["%%gputrace", "%%gputrace --duration 1ms", "%%gpumem"])
def test_a_cell_frees_its_functions_locals(shell, gpu, magic):
    shell.user_ns.update(gpu=gpu, Owned=Owned, weakref=weakref, time=time)
    shell.run_cell(
        "def work():\n owned = Owned(); gpu.launch(); time.sleep(0.05)\n return weakref.ref(owned)"
    )
    assert shell.run_cell(f"{magic}\nreference = work()").success
    assert shell.user_ns["reference"]() is None


def test_a_trace_that_was_shown_and_replayed_frees_its_events(capsys):
    trace = gp.load(Path(__file__).parents[2] / "notebooks" / "recordings" / "gpt_written.json.gz")
    trace.show()
    assert trace.what_if(*trace.findings()).trace.modules()
    assert trace.critical_path()
    events = weakref.ref(trace._events.start)
    del trace
    assert events() is None
