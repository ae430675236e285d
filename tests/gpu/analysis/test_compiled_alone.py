"""torch.compile's kernels on their lines and modules. Exports and inductor's files are kept."""

import importlib
from collections import Counter

import pytest

import gpuprof_ext as gp
from gpuprof_ext.model.events import GPU_KINDS
from tests.support.notebooks import results_folder
from tests.support.traces import line_holding, traced

pytestmark = pytest.mark.gpu
torch = pytest.importorskip("torch")


class Lopsided(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = torch.nn.Linear(32, 4096, bias=False), torch.nn.Linear(4096, 32, bias=False)
        self.heavy = torch.nn.Linear(4096, 4096, bias=False)

    def forward(self, x):
        x = self.first(x)
        x = x.sin()
        x = x * 3
        x = self.heavy(x)
        return self.last(x)


@pytest.fixture(scope="module", autouse=True)
def cold_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        # A pool of compilers takes longer to start than these few kernels take to compile.
        with importlib.import_module("torch._inductor.config").patch(compile_threads=1):
            yield


@pytest.fixture(autouse=True)
def counters():
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    return torch._dynamo.utils.counters


@pytest.fixture
def keep(request):
    folder = results_folder() / "compiled" / "".join(filter(str.isalnum, request.node.name))
    folder.mkdir(parents=True, exist_ok=True)

    def keep(trace):
        from gpuprof_ext.capture.compilers.inductor.programs import all_compiled

        trace.save(folder / "trace.json.gz")
        print("", *trace.lines(), *trace.modules(), *trace.findings(), *trace.summary().warnings, sep="\n")
        print([(row.name[:60], row.count) for row in trace.kernels()])
        for number, (_, module, graph, _) in enumerate(all_compiled()):
            (folder / f"{number}-{graph.cache_key}.py").write_text(graph.source_code)
            printed = module.print_readable(False), graph.inductor_post_grad_graph_str, graph.cache_linemap
            (folder / f"{number}.txt").write_text("\n\n".join(map(str, printed)))
        return trace

    return keep


def training_step(mode=None):
    model, x = Lopsided().cuda(), torch.ones(4096, 32, device="cuda")
    compiled = torch.compile(model, mode=mode)

    def step():
        model.zero_grad()
        compiled(x).backward(x)

    return step


def repeat(action, times):
    for _ in range(times):
        action()
    torch.cuda.synchronize()


def check(trace, counters):
    total = sum(row.gpu_ns for row in trace.lines())
    heavy, modules = line_holding(trace, "self.heavy(x)"), {row.name: row for row in trace.modules()}
    print(f"{heavy.gpu_ns / total:.1%} of the GPU time is on the heavy line")
    assert heavy.gpu_ns > 0.8 * total
    assert heavy.forward_ns < heavy.backward_ns < 4 * heavy.forward_ns
    assert modules["heavy"].gpu_ns == pytest.approx(heavy.gpu_ns, rel=0.001)
    assert modules.keys() == {"Lopsided", "first", "heavy", "last"}
    for text in ("self.first(x)", "x.sin()", "x * 3", "self.last(x)"):
        row = line_holding(trace, text)
        assert row.forward_ns > 0, text
        assert row.backward_ns > 0, text
    events = trace._events
    assert total == events.duration[events.is_kind(*GPU_KINDS)].sum()
    assert trace.summary().warnings == []
    assert not {"graph-break", "recompiling"} & {each.rule for each in trace.findings()}
    assert (counters["stats"]["unique_graphs"], counters["graph_break"]) == (1, Counter())


@pytest.mark.parametrize("cache", ["cold", "warm"])
def test_the_heavy_layer_has_the_time(cache, keep, counters):
    if cache == "warm":
        training_step()()
        torch.compiler.reset()
        counters.clear()
    step = training_step()
    repeat(step, 2)
    check(keep(traced(lambda: repeat(step, 2))), counters)
    assert bool(counters["inductor"]["fxgraph_cache_hit"]) == (cache == "warm")


@pytest.mark.parametrize("captured", ["unseen", "in an earlier trace", "in a warm-up"])
def test_the_heavy_layer_has_the_time_with_graphs(captured, keep, counters):
    step = training_step("reduce-overhead")
    # The first call runs the kernels, and the second captures them.
    repeat(step, 1)
    if captured == "in a warm-up":
        trace = traced(lambda: (repeat(step, 3), gp.step(), repeat(step, 2)), warmup=1)
    else:
        repeat(step, 3) if captured == "unseen" else traced(lambda: repeat(step, 3))
        trace = traced(lambda: repeat(step, 2))
    check(keep(trace), counters)
    assert (trace._events.details["graph"] > 0).any()


def test_under_autocast_backward_work_stays_on_its_layer(keep):
    layer = torch.nn.TransformerEncoderLayer(2048, 16, 8192, batch_first=True, device="cuda", dropout=0)
    compiled, x = torch.compile(layer), torch.ones(16, 1024, 2048, device="cuda")

    def step():
        layer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            result = compiled(x)
        result.backward(x)

    repeat(step, 2)
    backward = {row.name: row.backward_ns for row in keep(traced(lambda: repeat(step, 2))).modules()}
    whole = backward.pop("TransformerEncoderLayer")
    assert sum(backward.values()) > 0.75 * whole


def broken(x):
    y = x @ x
    print(end="")
    return y.mm(x)


def test_a_graph_break_is_a_finding(keep):
    compiled, x = torch.compile(broken), torch.ones(512, 512, device="cuda")
    compiled(x)
    trace = keep(traced(lambda: repeat(lambda: compiled(x), 3)))
    (finding,) = [each for each in trace.findings() if each.rule == "graph-break"]
    assert finding.source.strip() == 'print(end="")'
    assert "3 times" in finding.message
    assert line_holding(trace, "x @ x").kernels == line_holding(trace, "y.mm(x)").kernels >= 3


def square(x):
    return x @ x


def test_a_recompile_is_a_finding(keep):
    compiled = torch.compile(square, dynamic=False)
    small, large = (torch.ones(size, size, device="cuda") for size in (64, 128))
    compiled(small)
    trace = keep(traced(lambda: (compiled(small), compiled(large))))
    (finding,) = [each for each in trace.findings() if each.rule == "recompiling"]
    assert "square" in finding.source
    assert "size mismatch" in finding.message
