"""torch.compile on the CPU, whose products launch on the stand-in GPU. They need no C++ compiler."""

import gc
import weakref
from collections import Counter

import numpy as np
import pytest

import gpuprof_ext as gp
from gpuprof_ext.model.events import Kind, own_line
from gpuprof_ext.model.source.stacks import REPLAY, is_backward, modules_of, origins

torch = pytest.importorskip("torch")

MODEL = """\
import torch
from torch import nn
class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(4, width, bias=False), nn.Linear(width, 4, bias=False)
    def forward(self, x):
        return self.down(self.up(x))
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 4, bias=False)
        self.layers = nn.ModuleList([Block(8), Block(512)])
    def forward(self, x):
        x = self.first(x)  # password = "hunter2-and-more"
        for layer in self.layers:
            x = layer(x)
        return x
model, x = Net(), torch.ones(2, 4)
compiled = torch.compile(model)
def step():
    y = compiled(x)
    y.backward(y.detach())
"""
# A product takes a nanosecond for each multiplication. The input needs no gradient.
EXPECTED = {
    ("Net first", "x = self.first(x)", False): 32,
    ("Net first", "x = self.first(x)", True): 32,
    **{
        (f"Net layers.{layer} layers.{layer}.{part}", "return self.down(self.up(x))", backward): ns
        << backward
        for layer, ns in enumerate((64, 4096))
        for part in ("up", "down")
        for backward in (False, True)
    },
}


@pytest.fixture
def run(gpu, shell, monkeypatch):
    from torch._inductor.select_algorithm import extern_kernels

    def mm(left, right, out):
        gpu.launch("sgemm", left.numel() * right.shape[-1])
        return torch.mm(left, right, out=out)

    mm.__code__ = mm.__code__.replace(co_filename="/site-packages/products.py")
    monkeypatch.setattr(extern_kernels, "mm", mm)
    torch.compiler.reset()

    def run(cell, traced=None, **options):
        shell.run_cell(cell, store_history=True).raise_error()
        if not traced:
            return None
        with gp.record(**options) as recording:
            shell.run_cell(traced, store_history=True).raise_error()
        return recording.trace

    yield run
    torch.compiler.reset()
    # Later on, dynamo would miss its globals in the shell's emptied namespace.
    torch._dynamo.utils.CleanupManager.instance.clear()


def charged(trace):
    events, times = trace._events, Counter()
    for at in np.flatnonzero(events.kind == Kind.KERNEL):
        stack = events.stacks[events.stack[at]]
        for each in origins(stack):
            modules = " ".join(frame.file for frame in modules_of(each))
            text = own_line(each).source.partition("#")[0].strip()
            times[modules, text, is_backward(each)] += events.duration[at] / len(origins(stack))
    return times


def findings(trace):
    return {each.rule: each for each in trace.findings() if each.rule in ("graph-break", "recompiling")}


def test_products_go_to_their_line_and_module_also_from_a_warm_cache(run, tmp_path):
    from torch._dynamo.utils import counters

    trace = run(MODEL + "step()", "step()")
    assert charged(trace) == EXPECTED == charged(gp.load(trace.save(tmp_path / "trace.json")))
    assert not findings(trace)
    assert "hunter2" not in repr(trace._events.stacks)

    counters.clear()
    trace = run("#\n#\n" + MODEL + "step()", "step(); step()")
    assert counters["inductor"]["fxgraph_cache_hit"] == 2
    assert counters["stats"]["unique_graphs"] == 1
    assert charged(trace) == {key: 2 * ns for key, ns in EXPECTED.items()}
    assert {(row.file, row.line) for row in trace.lines() if row.gpu_ns} == {
        ("Cell In[3]", 10),
        ("Cell In[3]", 17),
    }


def test_a_cached_file_serves_code_whose_variables_were_renamed(run):
    cell = """import torch
@torch.compile
def f(x, u, v):
    {0} = x.mm(u)
    {1} = {0} @ v
    return {1}
args = torch.ones(1, 2), torch.ones(2, 3), torch.ones(3, 5)
f(*args)"""
    for first, second in ("ab", "ba", "cd"):
        assert charged(run(cell.format(first, second), "f(*args)")) == {
            ("", f"{first} = x.mm(u)", False): 6,
            ("", f"{second} = {first} @ v", False): 15,
        }


def test_a_copy_of_the_gradient_is_not_the_first_layers(run, gpu):
    from gpuprof_ext.capture.compilers.inductor.programs import all_compiled

    def copying(inputs):
        gpu.launch("copy", 7)
        return call(inputs)

    copying.__code__ = copying.__code__.replace(co_filename="/site-packages/runtime.py")
    run(MODEL + "step()")
    (backward,) = (each.graph for each in all_compiled() if each.wrapper.is_backward)
    call, backward.current_callable = backward.current_callable, copying
    found = charged(run("pass", "step()"))
    assert {key: found.pop(key) for key in EXPECTED} == EXPECTED
    assert [(modules, ns) for (modules, _, _), ns in found.items()] == [("Net", 7)]


def test_no_source_is_kept_on_request_and_no_model_ever(run, shell):
    trace = run(MODEL + "step()", "step()", source=False)
    assert {frame.source for stack in trace._events.stacks for frame in stack} == {""}
    assert max(trace.lines(), key=lambda row: row.gpu_ns).line == 8
    model = weakref.ref(shell.user_ns["model"])
    run("del model, compiled")
    gc.collect()
    assert model() is None


def test_layers_that_share_their_compiled_code_keep_their_own_names(run):
    setup = "model.layers[1] = Block(8); compiled = model\nfor layer in model.layers: layer.compile()\nstep()"
    found = charged(run(MODEL + setup, "step()"))
    assert found == {key: 64 << key[2] for key in EXPECTED if "layers" in key[0]}


@pytest.mark.parametrize(
    ("setup", "names"),
    [
        ("f = torch.compile(lambda x: model(x))", "Net layers.1 layers.1.up"),
        ("f = torch.compile(nn.Sequential(Block(8), Block(512)))", "Sequential 1 1.up"),
    ],
)
def test_modules_are_named_as_they_are_in_eager_code(run, setup, names):
    found = charged(run(f"{MODEL}{setup}\nwith torch.no_grad(): f(x)", "with torch.no_grad(): f(x)"))
    assert found[names, "return self.down(self.up(x))", False] == 4096


def test_inference_needs_no_printed_graph_which_torch_2_7_lacks(run):
    from gpuprof_ext.capture.compilers.inductor import programs

    run(f"{MODEL}with torch.no_grad(): compiled(x)")
    for each in programs.all_compiled():
        del each.graph.inductor_post_grad_graph_str
    programs._programs.clear()
    found = charged(run("pass", "with torch.no_grad(): compiled(x)"))
    assert found == {key: ns for key, ns in EXPECTED.items() if not key[2]}


@pytest.mark.parametrize("is_seen", [False, True])
@pytest.mark.parametrize("in_partitions", [False, True])
def test_graphs_that_torch_replays(run, gpu, monkeypatch, is_seen, in_partitions):
    from torch._inductor import config, scheduler, utils

    from gpuprof_ext.capture.compilers.inductor.programs import all_compiled

    def replay_like_torch(call):
        captured = {}

        def replaying(inputs):
            if not captured:
                captured["replay"] = gpu.capture(lambda: captured.update(results=call(inputs)))
            captured["replay"]()
            return [each if each is None else each.clone() for each in captured["results"]]

        return replaying

    def relocate(code):
        constants = tuple(relocate(each) if hasattr(each, "co_code") else each for each in code.co_consts)
        return code.replace(co_filename="/site-packages/graphs.py", co_consts=constants)

    replay_like_torch.__code__ = relocate(replay_like_torch.__code__)
    with monkeypatch.context() as patch:
        if in_partitions:  # as on a GPU, where each is a graph
            patch.setattr(scheduler.Scheduler, "should_partition", lambda *_, **__: None)
            patch.setattr(utils._unstable_customized_partition_wrapper, "wrapper", lambda call, _: call)
        with config.patch(force_disable_caches=in_partitions):
            run(MODEL + "step()")
    for _, _, graph, _ in all_compiled():
        if in_partitions:
            (_,) = graph.compiled_fn_runner.partitions
            graph.recursively_apply_fns([replay_like_torch])
        else:
            graph.current_callable = replay_like_torch(graph.current_callable)
        graph.fx_kwargs = {**graph.fx_kwargs, "cudagraphs": True}
    if is_seen:
        run("pass", "step()")
    trace = run("pass" if is_seen else "step()", "step()")
    assert charged(trace) == EXPECTED
    events = trace._events
    assert all(REPLAY in events.stacks[at] for at in events.stack[events.kind == Kind.KERNEL])

    # The same kernels in a graph of the user's own are not taken for the model's.
    other = gpu.capture(lambda: [gpu.launch("sgemm") for _ in range(5)])
    with gp.record() as recording:
        other()
    assert charged(recording.trace) == {("", "other()", False): 5000}


BROKEN = """\
import torch
@torch.compile
def f(x):
    y = {}
    print(end="")
    return y @ y
x = torch.ones(4, 4)
f(x)
"""


@pytest.mark.parametrize("before", ["x @ x", "x"])
def test_a_graph_break_that_was_compiled_earlier_is_a_finding(run, tmp_path, before):
    trace = run(BROKEN.format(before), "for _ in range(3): f(x)")
    for each in (gp.load(trace.save(tmp_path / "trace.json")), trace):
        (finding,) = findings(each).values()
        assert (finding.rule, finding.line) == ("graph-break", 5)
        assert "builtin" in finding.message
    assert finding.source.strip() == 'print(end="")'
    assert charged(trace)["", "return y @ y", False] == 3 * 64
    assert not findings(run("g = torch.compile(lambda x: x @ x); g(x)", "g(x)"))


def test_a_recompile_is_a_finding_only_in_its_own_window(run):
    setup = "import torch\n@torch.compile(dynamic=False)\ndef f(x):\n    return x @ x\nx = torch.ones(4, 4)"
    assert not findings(run(setup, "f(x); f(x)"))
    trace = run("pass", "f(x); f(torch.ones(8, 8))")
    (finding,) = findings(trace).values()
    assert (finding.rule, finding.file, finding.line) == ("recompiling", "Cell In[1]", 2)
    assert "again 1 time," in finding.message
    assert "size mismatch" in finding.message
    assert "first-call" not in [each.rule for each in trace.findings()]
    assert not findings(run("pass", "f(x); f(torch.ones(8, 8))"))


def test_an_unknown_torch_loses_the_origins_with_a_sentence(run, monkeypatch):
    run(MODEL + "step()")
    with monkeypatch.context() as patch:
        patch.delattr("torch._dynamo.utils.CleanupManager")
        trace = run("pass", "step()")
    assert any("is not understood" in each for each in trace._events.warnings)
    assert sum(charged(trace).values()) == sum(EXPECTED.values())
