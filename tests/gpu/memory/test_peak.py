"""The peak's parts, the remedies, the largest batch and leaks, against what torch itself counts."""

import gc
import sys
from functools import partial

import pytest

import gpuprof_ext as gp
from tests.support.memory.shell import GIB, MIB, fail, run

pytestmark = pytest.mark.gpu
torch = pytest.importorskip("torch")
training = pytest.importorskip("tests.support.memory.training")

MODELS = {
    "mlp": (training.mlp, 16384),
    "resnet": (training.resnet, 32),
    "gpt": (training.gpt, 8),
    "lstm": (training.lstm, 256),
    "wide": (partial(training.mlp, width=4096, depth=8, activation=torch.nn.GELU), 64),
}


@pytest.fixture(autouse=True)
def clean():
    torch.zeros(1, device="cuda")
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)
    for name in ("last_exc", "last_value", "last_traceback"):
        vars(sys).pop(name, None)
    gc.collect()
    torch.cuda.empty_cache()


def limit_to(size):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(size / torch.cuda.get_device_properties(0).total_memory)


def measured(job):
    with gp.measure_memory() as memory:
        job.run()
    return memory


def alive_at_the_peak(job):
    """By torch's own history: the bytes of gradients, and of saved tensors, that were alive at the peak."""
    saved = {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    job.optimizer.zero_grad()
    torch.cuda.memory._record_memory_history(context=None, clear_history=True)
    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            loss = job.loss()
        forward = len(torch.cuda.memory._snapshot()["device_traces"][0])
        loss.backward()
        job.optimizer.step()
        entries = torch.cuda.memory._snapshot()["device_traces"][0]
    finally:
        torch.cuda.memory._record_memory_history(None)
    signs = {"alloc": 1, "free_requested": -1}
    totals = torch.tensor([signs.get(entry["action"], 0) * entry["size"] for entry in entries]).cumsum(0)
    peak = int(totals.argmax())
    born = {entry["addr"]: at for at, entry in enumerate(entries) if entry["action"] == "alloc"}
    gradients = [each.grad for each in job.model.parameters() if born[each.grad.data_ptr()] <= peak]
    gone = {each.data_ptr() for each in job.weights}
    gone |= {entry["addr"] for entry in entries[forward:peak] if entry["action"] == "free_requested"}
    return training.storage_bytes(gradients), sum(size for at, size in saved.items() if at not in gone)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", ["mlp", "resnet", "gpt"])
def test_the_parts(name, autocast):
    job = training.Training(*MODELS[name], autocast=autocast)
    memory = measured(job)
    parts, (gradients, activations), hooks = memory.peak_parts, alive_at_the_peak(job), job.saved_bytes()
    weights = training.storage_bytes(job.weights)
    print(
        memory, parts, f"torch: {weights=} {gradients=} {job.state_bytes=} {activations=} {hooks=}", sep="\n"
    )
    assert sum(parts.values()) == memory.peak_bytes
    assert parts["parameters"] == pytest.approx(weights, rel=0.01)
    assert parts["gradients"] == pytest.approx(gradients, rel=0.01)
    assert parts["optimizer"] == pytest.approx(job.state_bytes, rel=0.01)
    assert parts["activations"] == pytest.approx(activations, rel=0.01)
    assert memory.warnings == []
    # With the peak between the passes, all that was saved is alive.
    with gp.measure_memory() as memory:
        loss = job.loss()
        torch.empty(4 * GIB, dtype=torch.uint8, device="cuda")
        loss.backward()
    assert memory.peak_parts["activations"] == pytest.approx(hooks, rel=0.01)
    assert memory.peak_parts["gradients"] == training.storage_bytes(job.model.parameters())


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("mlp", {}, {"checkpointing", "autocast"}),
        ("resnet", {}, {"checkpointing", "autocast"}),
        ("resnet", {"autocast": True}, {"checkpointing"}),
        ("resnet", {"evaluates": True}, {"no_grad"}),
        ("gpt", {}, {"checkpointing", "autocast"}),
        ("gpt", {"autocast": True, "set_to_none": False}, {"set_to_none"}),
        ("gpt", {"evaluates": True}, {"no_grad"}),
        ("lstm", {}, set()),
        ("wide", {"batch": 8192, "zeroes_late": True}, set()),
        ("wide", {"optimizer_name": "RMSprop"}, {"single_tensor_optimizer"}),
        ("wide", {}, {"fused_optimizer", "smaller_optimizer"}),
    ],
)
def test_each_remedy_saves_what_it_says(name, settings, expected):
    def peak(remedy=None):
        gc.collect()
        torch.cuda.empty_cache()
        job = training.Training(MODELS[name][0], **{"batch": MODELS[name][1]} | settings)
        if remedy:
            job.apply(remedy)
        job.run(1)
        return measured(job)

    before = peak()
    ratios = {
        each.name: each.saved_bytes / (before.peak_bytes - peak(each).peak_bytes) for each in before.remedies
    }
    print(name, settings, "stated over measured:", {key: round(ratio, 3) for key, ratio in ratios.items()})
    assert expected <= ratios.keys()
    assert ratios == pytest.approx(dict.fromkeys(ratios, 1), rel=0.15)


def test_evaluation_after_training_is_told_to_free_what_training_left():
    job = training.Training(*MODELS["gpt"])
    job.run(1)
    job.evaluates = job.no_grad = True
    before = measured(job)
    (remedy,) = (each for each in before.remedies if each.name == "free_training_state")
    job.apply(remedy)
    saved = before.peak_bytes - measured(job).peak_bytes
    print(f"stated over measured: {remedy.saved_bytes / saved:.3f}")
    assert remedy.saved_bytes == pytest.approx(saved, rel=0.15)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("name", "batch", "limit"), [("mlp", 2048, 4), ("resnet", 8, 5), ("gpt", 2, 12)])
def test_the_largest_batch(name, batch, limit, autocast):
    def fits(size):
        job.optimizer.zero_grad()
        job.load(1)
        gc.collect()
        torch.cuda.empty_cache()
        try:
            job.load(size)
            job.run(3)
        except torch.OutOfMemoryError:
            return False
        return True

    limit_to(limit * GIB)
    job = training.Training(MODELS[name][0], batch, autocast=autocast)
    said = measured(job).largest_batch(batch)
    assert fits(said)
    low, high = said, round(1.3 * said) + 1
    while high - low > max(said // 50, 1):
        low, high = (middle, high) if fits(middle := (low + high) // 2) else (low, middle)
    print(f"{name}, {autocast=}: said {said}, search {low}, {said / low:.2f}")
    assert said >= 0.85 * low


SETUP = """import torch
from tests.support.memory import training
job = training.Training(training.gpt, 2)
model, optimizer, tokens, labels, losses = job.model, job.optimizer, job.inputs, job.labels, []
job.run(1)
del job"""


def test_a_leak_is_found_and_runs_out_when_it_says(shell):
    run(shell, SETUP)
    limit_to(12 * GIB)
    body = "    loss = torch.nn.functional.cross_entropy(model(tokens), labels)\n    losses.append(loss)"
    (leak,) = run(shell, f"%%gpumem -o result\nfor step in range(6):\n{body}").leaks
    assert (leak.holder, leak.called_at or f"{leak.file}, line {leak.line}") == (
        "losses",
        "Cell In[2], line 3",
    )
    fail(shell, f"%%gpumem -o memory\nfor step in range(99):\n{body}")
    assert shell.user_ns["step"] == pytest.approx(leak.steps_left, abs=1)
    assert [leak.holder for leak in shell.user_ns["memory"].leaks] == ["losses"]
    run(shell, "%gpumem -q --release")


@pytest.mark.parametrize("batch", [64, 14, 11])
def test_the_moment_of_running_out(shell, batch, capsys):
    run(shell, f"from tests.support.memory import training\njob = training.Training(training.gpt, {batch})")
    limit_to(6 * GIB)
    assert fail(shell, "%%gpumem -o memory\njob.run()") is torch.OutOfMemoryError
    shown, parts = capsys.readouterr().out, shell.user_ns["memory"].out_of_memory.parts
    print(shown[shown.index("Out of memory on GPU") :])
    assert parts["parameters"] == training.storage_bytes(shell.user_ns["job"].weights)
    assert parts["activations"] > 2 * GIB
    assert "Checkpoint each " in shown
    run(shell, "%gpumem -q --release")


def test_compiled_code_and_graphs(shell):
    job = training.Training(partial(training.mlp, width=1024, depth=3), 8192)
    job.model = torch.compile(job.model)
    counts = torch._dynamo.utils.counters["stats"]
    cold, graphs = measured(job), counts["unique_graphs"]
    job.run()
    memory = measured(job)
    print(cold, memory, sep="\n")
    assert counts["unique_graphs"] == graphs
    assert memory.peak_parts["parameters"] == training.storage_bytes(job.weights)
    assert memory.peak_parts["activations"] >= 2 * 32 * MIB
    assert cold.warnings == memory.warnings == []


def test_a_snapshot_agrees_with_the_measurement(tmp_path):
    torch.cuda.memory._record_memory_history(stacks="python", clear_history=True)
    try:
        job = training.Training(*MODELS["gpt"])
        memory = measured(job)
        torch.cuda.memory._dump_snapshot(tmp_path / "snapshot.pickle")
    finally:
        torch.cuda.memory._record_memory_history(None)
    opened = gp.load(tmp_path / "snapshot.pickle")
    print(opened)
    assert opened.peak_parts == pytest.approx(memory.peak_parts, abs=0.01 * memory.peak_bytes)


def test_beside_a_trace(shell):
    run(shell, SETUP)
    memory = run(shell, "%%gputrace -q -o trace\n%%gpumem -o result\nmodel(tokens).sum().backward()")
    assert memory.peak_parts["activations"] > 128 * MIB
    assert shell.user_ns["trace"].summary().kernels > 100
