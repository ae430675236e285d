"""Lines and modules on real models, through backward and CUDA graphs, beside torch.profiler."""

import gc
import weakref
from collections import Counter

import numpy as np
import pytest

import gpuprof_ext as gp
from tests.support.traces import line_holding, traced

pytestmark = pytest.mark.gpu
torch = pytest.importorskip("torch")


def resnet():
    import torchvision

    model = torchvision.models.resnet50().cuda().to(memory_format=torch.channels_last)
    images = torch.randn(64, 3, 224, 224, device="cuda").to(memory_format=torch.channels_last)
    return model, lambda: model(images).float().logsumexp(1).mean()


def gpt():
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device("cuda"):
        model, tokens = GPT2LMHeadModel(GPT2Config()), torch.randint(50_000, (8, 512))
    return model, lambda: model(tokens, labels=tokens).loss


def by_torch_profiler(model, step):
    """Each module's forward and backward time, from a range around each module and the sequence numbers."""
    hooks, opened = [], []
    for name, module in model.named_modules():
        label = f"module {name or type(model).__name__}"
        hooks += [
            module.register_forward_pre_hook(
                lambda *_, label=label: opened.append(torch.profiler.record_function(label).__enter__())
            ),
            module.register_forward_hook(lambda *_: opened.pop().__exit__(None, None, None)),
        ]
    with torch.profiler.profile() as profile:
        step()
        torch.cuda.synchronize()
    for hook in hooks:
        hook.remove()

    def chain(event):
        return [event, *chain(event.cpu_parent)] if event else []

    events = [event for event in profile.events() if event.device_type.name == "CPU"]
    forward_of = {event.sequence_nr: event for event in events if "Backward" not in event.name}
    forward, backward = Counter(), Counter()
    for event in events:
        if not (
            time := sum(kernel.duration * 1000 for kernel in event.kernels if "module " not in kernel.name)
        ):
            continue
        node = next((each for each in chain(event) if "evaluate_function" in each.name), None)
        source = event if node is None else node.sequence_nr >= 0 and forward_of.get(node.sequence_nr)
        for each in chain(source):
            if each.name.startswith("module "):
                (backward if node else forward)[each.name.removeprefix("module ")] += time
    return forward, backward


@pytest.mark.parametrize("build", [resnet, gpt])
def test_backward_goes_to_its_modules(build):
    model, loss_of = build()
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = loss_of()
        loss.backward()
        optimizer.step()

    for _ in range(3):
        step()
    trace = traced(lambda: [step() for _ in range(4)])
    trace.show()
    total = sum(row.gpu_ns for row in trace.lines())
    left = line_holding(trace, "loss.backward()").gpu_ns / total
    print(f"{left:.2%} of the GPU time stays on backward()")
    forward, backward = by_torch_profiler(model, step)
    # A container that is never called has no range.
    costliest = [row for row in sorted(trace.modules(), key=lambda row: -row.gpu_ns) if row.name in forward][
        :10
    ]
    ratios = {
        row.name: (row.forward_ns / 4 / forward[row.name], row.backward_ns / 4 / backward[row.name])
        for row in costliest
    }
    print({name: np.round(pair, 3).tolist() for name, pair in ratios.items()})
    assert left < 0.05
    assert np.abs(np.array(list(ratios.values())) - 1).max() < 0.05
    assert (len(ratios), costliest[0].calls, trace.summary().warnings) == (10, 4, [])
    assert len(trace.steps()) >= 3


class Lopsided(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.heavy = torch.nn.Linear(64, 4096), torch.nn.Linear(4096, 4096)
        self.last = torch.nn.Linear(4096, 8)

    def forward(self, x):
        x = self.first(x)
        x = self.heavy(x)
        return self.last(x)


@pytest.mark.parametrize("captured", ["in an earlier trace", "in a warm-up", "unseen"])
def test_a_replayed_kernel_goes_to_the_line_that_captured_it(captured, capsys):
    model, x = Lopsided().cuda(), torch.ones(4096, 64, device="cuda")
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        model(x).sum().backward()
    model.zero_grad()

    def capture():
        with torch.cuda.graph(graph, stream=side):
            model(x).sum().backward()

    def replay():
        graph.replay()

    if captured == "in a warm-up":
        trace = traced(lambda: (capture(), gp.step(), replay()), warmup=1)
    else:
        capture() if captured == "unseen" else traced(capture)
        traced(x.neg_)
        trace = traced(replay)
    trace.show()
    report = capsys.readouterr().out
    print(report)
    total = sum(row.gpu_ns for row in trace.lines())
    assert line_holding(trace, "graph.replay()").inclusive_gpu_ns == total
    if captured == "unseen":
        assert "its capture was not seen" in report
        return
    heavy = line_holding(trace, "self.heavy(x)")
    assert heavy.gpu_ns > 0.8 * total
    assert 1.5 * heavy.forward_ns < heavy.backward_ns < 2.5 * heavy.forward_ns
    assert {row.name: row.gpu_ns for row in trace.modules()}["heavy"] == heavy.gpu_ns


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_goes_to_its_lines_and_no_module_is_kept(reentrant):
    def work():
        model = Lopsided().cuda()
        models.append(weakref.ref(model))
        x = torch.ones(4096, 64, device="cuda", requires_grad=True)
        torch.utils.checkpoint.checkpoint(model, x, use_reentrant=reentrant).sum().backward()

    models = []
    work()
    trace = traced(work)
    gc.collect()
    heavy = line_holding(trace, "self.heavy(x)")
    print(trace.lines(), trace.modules())
    assert 2.5 * heavy.forward_ns < heavy.backward_ns < 3.5 * heavy.forward_ns
    assert {row.name for row in trace.modules()} == {"Lopsided", "first", "heavy", "last"}
    assert [model() for model in models] == [None, None]


def test_the_line_that_starves_the_gpu():
    x, values = torch.ones(2048, 2048, device="cuda"), np.random.default_rng(0).random(3_000_000)
    x @ x

    def work():
        for _ in range(10):
            x @ x
            np.sort(values)
            x.neg_()

    trace = traced(work)
    trace.show()
    slow = line_holding(trace, "np.sort")
    assert slow.idle_ns > 0.8 * sum(row.idle_ns for row in trace.lines())
    assert [(each.rule, each.line) for each in trace.findings()][:1] == [("idle-gap", slow.line)]


def test_generate_shows_its_prefill_and_its_tokens():
    from benchmarks.loops import workloads

    run = workloads.gpt(tokens=8)
    run()
    trace = traced(run)
    trace.show()
    assert len(trace.steps()) == 8
