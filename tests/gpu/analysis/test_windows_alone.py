"""The headline command on sound loops, in a real kernel: no false finding, and CUPTI is left in the cell."""

import os

import pytest

from tests.support.notebooks import run_cells, text_of

pytestmark = pytest.mark.gpu

TORCH = """
import torch
model = torch.nn.TransformerEncoderLayer(2048, 16, 8192, batch_first=True, device="cuda", dropout=0)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
# So large that the GPU sets the pace on a slow host too.
batch = torch.ones(32, 1024, 2048, dtype=torch.uint8).pin_memory()
forward = WRAP(model)
def step():
    with torch.autocast("cuda", torch.bfloat16):
        loss = forward(batch.to("cuda", non_blocking=True) / 255).float().square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()
"""
JAX = """
import jax, jax.numpy as jnp
weights = [jnp.full((4096, 4096), 0.001, jnp.bfloat16) for _ in range(4)]
batch = jnp.ones((16384, 4096), jnp.bfloat16)
def loss_of(weights, x):
    for each in weights:
        x = jnp.tanh(x @ each)
    return x.astype(jnp.float32).mean()
@jax.jit
def update(weights, x):
    loss, gradients = jax.value_and_grad(loss_of)(weights, x)
    return [each - 0.01 * gradient for each, gradient in zip(weights, gradients)], loss
def step():
    global weights
    weights, loss = update(weights, batch)
    return loss
"""
LOOPS = {"torch": TORCH.replace("WRAP", ""), "compiled": TORCH.replace("WRAP", "torch.compile"), "jax": JAX}
CELL = """%%gputrace --duration 500ms -o trace --export {}
began = time.monotonic()
while time.monotonic() - began < 3:
    for _ in range(10):
        loss = step()
    float(loss)
attached = state.attached
"""


@pytest.mark.parametrize("name", LOOPS)
def test_a_sound_loop_lacks_at_most_compiling(name, tmp_path):
    export = os.path.join(os.environ.get("GPUPROF_RESULTS", tmp_path), f"window-{name}.json.gz")
    *_, report, answer = run_cells(
        f"{LOOPS[name]}\nfor _ in range(3): float(step())",
        "%load_ext gpuprof_ext\nimport time\nfrom gpuprof_ext.capture.cupti.state import state",
        CELL.format(export),
        "files = {row.file[:4] for row in trace.lines() if row.line}\n"
        "print([each.rule for each in trace.findings()], trace.summary().warnings, attached, files)\n"
        "faster = trace.what_if(*trace.kernels(), speedup=1.25)\n"
        "assert 0.78 < faster.after_ns / faster.before_ns < 0.85, faster",
        folder=tmp_path,
    )
    print(text_of(report))
    expected = ["unfused-chain"] * (name == "torch")
    assert text_of(answer).strip() == f"{expected} [] False {{'Cell'}}"
