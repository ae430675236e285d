"""Steps that nobody marked."""

import pytest

import gpuprof_ext as gp
from tests.support.traces import traced

torch = pytest.importorskip("torch")
from tests.support.launching import Launching  # noqa: E402
from tests.support.models import PRODUCT_NS, Net, batch  # noqa: E402

# As in transformers: set-up, a prefill, and tokens that launch more kernels than the prefill did.
GENERATION = """
def generate(model, prompt, tokens):
    prompt.cumsum(0).cos().sin()
    x = model(prompt)[:1].tanh()
    for _ in range(tokens - 1):
        x = model(x)[:1].tanh()
"""


@pytest.fixture
def run(gpu):
    with Launching(gpu):
        yield traced


def training(steps, accumulated=1, marked=False, hidden=128):
    model, x = Net([hidden] * 3), batch()
    optimizer = torch.optim.SGD(model.parameters(), 0)

    def train():
        x.detach().cos()
        for _ in range(steps):
            for _ in range(accumulated):
                model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            if marked:
                gp.step()

    return train


@pytest.mark.parametrize("accumulated", [1, 2])
def test_steps_end_with_the_optimizers(run, capsys, accumulated):
    trace = run(training(4, accumulated))
    assert [(row.gpu_ns // PRODUCT_NS, row.inferred_from) for row in trace.steps()] == [
        (18 * accumulated, "the optimizer's steps")
    ] * 4
    trace.show()
    assert "4 inferred steps of" in capsys.readouterr().out


def test_marked_steps_overrule(run):
    assert [row.inferred_from for row in run(training(3, marked=True)).steps()] == [""] * 3


@pytest.mark.parametrize(("calls", "steps"), [(2, 0), (5, 5)])
def test_steps_begin_with_a_models_calls(run, calls, steps):
    model, x = Net(), batch()
    trace = run(lambda: [model(x).sum() for _ in range(calls)])
    assert [(row.kernels, row.inferred_from, row.phase) for row in trace.steps()] == [
        (7, "the calls of Net", "")
    ] * steps


def test_a_first_call_that_launches_less_is_a_step(run):
    def work():
        for step in range(4):
            model(x)
            if step:
                x.cos().sin()

    model, x = Net(), batch()
    assert [row.kernels for row in run(work).steps()] == [6, 8, 8, 8]


@pytest.mark.parametrize("options", [{}, {"stacks": True}])
def test_each_generation_has_a_prefill(run, capsys, options):
    library, model, prompt = {}, Net(), batch()
    exec(compile(GENERATION, "/site-packages/generation.py", "exec"), library)
    model.generate = lambda: library["generate"](model, prompt, 6)
    trace = run(lambda: [model.generate() for _ in range(2)], **options)
    assert [(row.phase, row.gpu_ns // PRODUCT_NS) for row in trace.steps()] == [
        ("prefill", 6),
        *[("token", 0)] * 5,
    ] * 2
    trace.show()
    assert "In generate(), the prefill took" in capsys.readouterr().out


def test_only_windows_are_compared_by_inferred_steps(run):
    traces = run(training(4)), run(training(6, hidden=256))
    assert not gp.compare(*traces).per_step
    found = gp.compare(*(trace.between(0, trace.steps()[-1].start_ns + 1) for trace in traces))
    assert (found.before_steps, found.after_steps, round(found.busy_ns.fraction, 1)) == (3, 5, 1)
    assert "Before: No steps were marked, so they are inferred from the optimizer's steps." in found.warnings
