"""What the peak is made of, with real torch. Its CPU tensors stand in for a GPU's."""

import gc
import threading
import weakref
from functools import partial

import pytest

import gpuprof_ext as gp
from gpuprof_ext.memory.ledger import recorder
from tests.support.memory.shell import MIB, fail, run

torch = pytest.importorskip("torch")
training = pytest.importorskip("tests.support.memory.training")

GPT = partial(training.gpt, words=200, width=64, depth=4, length=64)
MLP = partial(training.mlp, width=128, depth=8)
WIDE = partial(training.mlp, width=512, depth=4)
SETUP = """import torch
from torch import nn
model = nn.Sequential(nn.Linear(64, 4096), nn.ReLU(), nn.Linear(4096, 64), nn.Tanh())
optimizer = torch.optim.AdamW(model.parameters())
x = torch.randn(256, 64)"""
WEIGHTS = 4 * (2 * 64 * 4096 + 4096 + 64)


def measured(action, *arguments):
    with gp.measure_memory() as memory:
        action(*arguments)
    return memory


@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.parametrize(("build", "autocast"), [(GPT, False), (MLP, False), (MLP, True)])
def test_the_parts_at_a_peak_between_the_passes(blocks, build, autocast, is_warm):
    job = training.Training(build, 8 if build is GPT else 512, "cpu", autocast)
    job.run(is_warm)
    with gp.measure_memory() as memory:
        job.run(1)
        loss = job.loss()
        torch.empty(64 * MIB, dtype=torch.uint8)
        loss.backward()
    parts = memory.peak_parts
    assert sum(parts.values()) == memory.peak_bytes
    assert parts["parameters"] == parts["gradients"] == training.storage_bytes(job.weights)
    assert (parts["optimizer"], parts["activations"]) == (job.state_bytes, job.saved_bytes())
    assert memory.warnings == []


def test_a_peak_in_the_optimizer_has_no_activations(blocks):
    job = training.Training(WIDE, 64, "cpu")
    parts = measured(job.run, 3).peak_parts
    weights = training.storage_bytes(job.weights)
    assert [parts[kind] for kind in ("parameters", "gradients", "activations")] == [weights, weights, 0]
    assert parts["optimizer"] == job.state_bytes
    assert parts["other"] == pytest.approx(weights + job.inputs.nbytes, rel=0.01)


@pytest.mark.parametrize("on_thread", [False, True])
def test_a_model_that_dies_before_the_end_is_known_and_not_kept(blocks, on_thread):
    alive = []

    def train():
        job = training.Training(GPT, 16, "cpu")
        job.run()
        alive.extend(map(weakref.ref, (job.model, job.optimizer, job.inputs)))
        alive.append(training.storage_bytes(job.weights))

    with gp.measure_memory() as memory:
        thread = threading.Thread(target=train)
        (thread.start(), thread.join()) if on_thread else train()
        gc.collect()
        assert [each() for each in alive[:3]] == [None] * 3
    assert memory.peak_parts["parameters"] == alive[3]
    assert memory.peak_parts["optimizer"] == pytest.approx(2 * alive[3], rel=0.01)
    assert "blocks.3.mlp" in [row.name for row in memory.modules()]


def test_a_model_that_is_cast_in_the_measurement_and_then_dies(shell, blocks):
    run(shell, SETUP + "\ndel optimizer")
    memory = run(shell, "%%gpumem -o result\nmodel.double()\nmodel(x.double()).sum().item()\ndel model")
    assert memory.peak_parts["parameters"] == 2 * WEIGHTS


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripted_lazy_and_sparse_modules(shell, blocks):
    run(shell, f"{SETUP}\nmodel, lazy = torch.jit.script(model), nn.LazyLinear(3)\ndel optimizer")
    run(shell, "table = nn.Embedding(64, 64, sparse=True)\ntable(torch.arange(8)).sum().backward()")
    memory = run(shell, "%gpumem -o result model(x).sum().backward()")
    assert (memory.peak_parts["parameters"], memory.warnings) == (WEIGHTS + 4 * 64 * 64, [])


def test_a_variable_that_is_deleted_is_freed(blocks):
    first = torch.empty(MIB, dtype=torch.uint8)
    with gp.measure_memory() as memory:
        second = torch.ones(MIB, requires_grad=True)
        second.sum().backward()
        del first, second
    assert memory.change_bytes == -MIB


def test_lines_modules_and_tensors(shell, blocks, capsys):
    run(shell, SETUP)
    cell = (
        "%%gpumem -o result\nfreed = torch.empty(2**18); del freed\ny = model(x)\nkept = torch.empty(2**21)"
    )
    memory = run(shell, cell)
    rows = [(row.line, row.source, row.held_bytes, row.kind) for row in memory.lines()]
    assert rows == [
        (4, "kept = torch.empty(2**21)", 8 * MIB, "other"),
        (3, "y = model(x)", 4 * MIB + 2**16, "activations"),
    ]
    modules = {row.name: (row.type, row.held_bytes, row.parameter_bytes) for row in memory.modules()}
    assert modules["Sequential"] == ("Sequential", 4 * MIB + 2**16, WEIGHTS)
    assert (modules["1"], modules["0"]) == (("ReLU", 4 * MIB, 0), ("Linear", 0, 4 * 65 * 4096))
    assert [(row.shape, row.dtype, row.module) for row in memory.tensors()[1:2]] == [
        ((256, 4096), "float32", "1")
    ]
    assert (memory.gpus[0].peak_line.line, memory.gpus[0].peak_line_is_exact) == (4, True)
    areas = [trace for trace in memory.figure().data if trace.stackgroup]
    assert max(map(sum, zip(*(trace.y for trace in areas), strict=True))) == pytest.approx(
        memory.peak_bytes / MIB, abs=0.01
    )
    assert [trace.name for trace in areas] == ["parameters and buffers", "activations", "other"]
    shown = capsys.readouterr().out
    assert "saved for the backward pass" in shown
    assert "before the measurement" in shown


def test_a_data_set_is_no_activation_and_plain_tensors_can_be_parameters(shell, blocks):
    run(shell, "import torch\ndata, w = torch.randn(8192, 256), torch.randn(256, 256, requires_grad=True)")
    memory = run(
        shell, "%%gpumem -o result\nfor at in range(3):\n    (data[at::64] @ w).exp().sum().backward()"
    )
    assert (memory.peak_parts["parameters"], memory.peak_parts["gradients"]) == (2**18, 2**18)
    assert memory.peak_parts["activations"] <= 2**17


def test_the_forward_pass_in_a_closure_is_no_optimizer_state(blocks):
    job = training.Training(MLP, 1024, "cpu")

    def closure():
        job.optimizer.zero_grad()
        job.loss().backward()

    parts = measured(lambda: [job.optimizer.step(closure) for _ in range(2)]).peak_parts
    assert parts["optimizer"] == job.state_bytes
    assert parts["activations"] == pytest.approx(job.saved_bytes(), rel=0.05)


def test_measurements_nest_and_a_cell_may_allocate_nothing(shell, blocks):
    run(shell, SETUP)
    inner = run(shell, "%%gpumem -o outer\n%%gpumem -o result\nmodel(x).sum().backward()")
    assert inner.peak_parts == shell.user_ns["outer"].peak_parts
    assert run(shell, "%gpumem -o result pass").peak_parts["gradients"] == WEIGHTS


def test_the_moment_of_running_out(shell, blocks, capsys):
    shell.user_ns["gpu"] = blocks
    run(shell, f"{SETUP}\nmodel[2].register_forward_pre_hook(lambda *_: gpu.run_out(2**20));")
    fail(shell, "%%gpumem -o memory\ntorch.empty(2**23).numel()\nmodel(x)")
    memory = shell.user_ns["memory"]
    assert (memory.peak_parts["activations"], memory.out_of_memory.parts["activations"]) == (
        0,
        4 * MIB + 2**16,
    )
    before, _, after = capsys.readouterr().out.partition("Out of memory on GPU 0")
    assert "Tensors when memory ran out" in after
    assert "ReLU" in after
    assert "'%%gpumem -o memory'" in before
    assert "get_ipython" not in before
    with pytest.raises(gp.GpuprofError, match="Measure a smaller one"):
        memory.largest_batch(256)


@pytest.mark.parametrize(
    ("name", "build", "batch", "settings"),
    [
        ("checkpointing", GPT, 16, {}),
        ("checkpointing", MLP, 2048, {}),
        ("autocast", MLP, 2048, {}),
        ("autocast", partial(WIDE, width=256), 2048, {"zeroes_late": True}),
        ("zero_grad_first", WIDE, 1024, {"zeroes_late": True}),
        ("no_grad", GPT, 16, {"evaluates": True}),
        ("set_to_none", WIDE, 2048, {"set_to_none": False}),
        ("fused_optimizer", WIDE, 8, {}),
        ("single_tensor_optimizer", WIDE, 8, {"optimizer_name": "RMSprop"}),
        ("smaller_optimizer", WIDE, 8, {}),
    ],
)
def test_a_remedy_saves_what_it_says(blocks, name, build, batch, settings):
    job = training.Training(build, batch, "cpu", **settings)
    job.run(1)
    before = measured(job.run)
    (remedy,) = [each for each in before.remedies if each.name == name]
    job.apply(remedy)
    job.run(1)
    after = measured(job.run)
    assert remedy.saved_bytes == pytest.approx(before.peak_bytes - after.peak_bytes, rel=0.15)
    assert name not in [each.name for each in after.remedies]


@pytest.mark.parametrize("reentrant", [False, True])
def test_what_a_checkpoint_runs_again_belongs_to_its_model(blocks, reentrant):
    job = training.Training(GPT, 16, "cpu")
    for block in job.model.blocks:
        block.forward = partial(training.checkpoint, block.forward, use_reentrant=reentrant)
    memory = measured(job.run)
    modules = {row.name: row for row in memory.modules()}
    assert {row.model for row in memory.modules()} == {"Gpt"}
    assert modules["Gpt"].parameter_bytes == training.storage_bytes(job.weights)
    assert max(modules[f"blocks.{at}.mlp"].held_bytes for at in range(4)) >= MIB
    assert memory.warnings == []


def test_only_remedies_that_matter_to_the_peak_are_shown(blocks):
    def names(*arguments):
        return {remedy.name for remedy in measured(training.Training(*arguments, "cpu").run).remedies}

    assert names(WIDE, 8) == {"fused_optimizer", "smaller_optimizer"}
    assert names(MLP, 8192) == {"checkpointing", "autocast"}


def test_inference_after_training_is_told_to_free_what_training_left(blocks):
    job = training.Training(WIDE, 8, "cpu")
    job.run(1)
    job.evaluates = job.no_grad = True
    before = measured(job.run)
    (remedy,) = before.remedies
    assert "zero_grad()" in remedy.advice
    assert "state.clear()" in remedy.advice
    job.apply(remedy)
    after = measured(job.run)
    assert remedy.saved_bytes == pytest.approx(before.peak_bytes - after.peak_bytes, rel=0.01)
    assert after.remedies == []


def test_an_optimizer_that_steps_keeps_its_state_without_a_backward_pass(blocks):
    job = training.Training(WIDE, 8, "cpu")
    job.run(1)
    optimizer = job.optimizer
    names = {remedy.name for remedy in measured(lambda: optimizer.step()).remedies}
    assert names == {"fused_optimizer", "smaller_optimizer"}


def test_evaluation_saves_only_down_to_the_peak_of_training(blocks):
    job = training.Training(MLP, 1024, "cpu")
    job.run(1)
    training_peak = measured(job.run).peak_bytes
    with gp.measure_memory() as memory:
        job.run()
        job.model(torch.randn(2048, 128)).sum().item()
    (remedy,) = [each for each in memory.remedies if each.name == "no_grad"]
    assert memory.peak_bytes - remedy.saved_bytes == pytest.approx(training_peak, rel=0.02)


@pytest.mark.parametrize(
    ("build", "batch", "evaluates"), [(GPT, 2, False), (MLP, 128, False), (MLP, 128, True)]
)
def test_the_largest_batch_fits_closely(blocks, monkeypatch, build, batch, evaluates):
    # The stand-in leaves no gaps between blocks.
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    job = training.Training(build, batch, "cpu", evaluates=evaluates, no_grad=evaluates)
    memory, limit = measured(job.run, 1), 32 * MIB
    job.load(memory.largest_batch(batch, limit))
    assert 0.85 * limit < measured(job.run).peak_bytes < limit
    assert memory.largest_batch(batch, "1kB") == 0
    assert memory.largest_batch(batch) == memory.largest_batch(batch, blocks.limit)
    for wrong in (0, 2.5, "8"):
        with pytest.raises(gp.GpuprofError, match="not a batch size"):
            memory.largest_batch(wrong)


def test_a_long_run_keeps_a_few_steps_and_a_late_peak(blocks, monkeypatch):
    kept, history = [], recorder.Ledger.history
    monkeypatch.setattr(recorder.Ledger, "history", lambda *given: kept.append(history(*given)) or kept[0])
    job = training.Training(partial(training.mlp, width=8, depth=8), 8, "cpu")
    with gp.measure_memory() as memory:
        job.run(300)
        job.load(4096)
        job.run(1)
        job.load(8)
        job.run(200)
    assert kept[0].passes == 501
    assert len(kept[0].gpus[0].blocks) + len(kept[0].uses) < 3000
    job.load(4096)
    assert memory.peak_parts["activations"] == pytest.approx(job.saved_bytes(), rel=0.15)
    assert memory.warnings == []


def test_nothing_is_computed_or_compiled_differently(blocks):
    graphs, losses = [], []
    for watching in (True, False):
        torch.compiler.reset()
        job = training.Training(MLP, 64, "cpu")
        job.model = torch.compile(job.model, backend=lambda graph, _: graphs.append(graph.code) or graph)
        measured(job.run) if watching else job.run()
        losses.append(job.loss().item())
    memory = measured(job.run)
    assert (graphs, losses) == ([graphs[0]] * 2, [losses[0]] * 2)
    assert memory.peak_parts["parameters"] == training.storage_bytes(job.weights)
    assert memory.modules()[0].name == "Sequential"


def test_without_the_ledger_the_parts_are_unknown_and_the_report_says_why(shell, blocks, monkeypatch, capsys):
    monkeypatch.setattr(torch._C, "_cuda_getAllocatorBackend", lambda: "cudaMallocAsync")
    memory = run(shell, "import torch\n%gpumem -o result torch.empty(2**18).numel()")
    assert (memory.peak_bytes - memory.start_bytes, memory.peak_parts) == (MIB, None)
    assert "is unknown: only torch's own caching allocator" in capsys.readouterr().out
    with pytest.raises(gp.GpuprofError, match="only torch's own"):
        memory.lines()
