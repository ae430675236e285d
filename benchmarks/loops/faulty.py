"""Loops with faults. Each takes the rules whose remedy is applied, and returns a function for one step."""

import time
import uuid
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import nn


class Loop(NamedTuple):
    make: Callable
    steps: int
    faults: tuple[str, ...]
    held_aside: bool  # never used to choose a constant of the replay


LOOPS: dict[str, Loop] = {}


def loop(steps, *faults, held_aside=False):
    return lambda make: LOOPS.setdefault(make.__name__, Loop(make, steps, faults, held_aside))


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape, device="cuda", dtype=dtype)


def mlp(width, depth, dtype=torch.bfloat16):
    layers = [(nn.Linear(width, width, device="cuda", dtype=dtype), nn.GELU()) for _ in range(depth)]
    return nn.Sequential(*sum(layers, ()))


def encoder(width, depth, dtype=torch.bfloat16):
    options = {"dropout": 0.0, "batch_first": True, "device": "cuda", "dtype": dtype}
    layers = (nn.TransformerEncoderLayer(width, width // 64, 4 * width, **options) for _ in range(depth))
    return nn.Sequential(*layers)


def trainer(model, autocast=False):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)

    def train(batch):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return train


def graphed(step):
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
        step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        step()
    return lambda keep_alive=step: graph.replay()


def host_work(seconds):
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        pass


def precision(fixed):
    torch.set_float32_matmul_precision("high" if "no-tensor-cores" in fixed else "highest")


def convolving(model, shape, fixed):
    layout = torch.channels_last if "layout-conversion" in fixed else torch.contiguous_format
    images = randn(*shape, dtype=torch.float32).to(memory_format=layout)
    train = trainer(model.to("cuda", memory_format=layout), autocast=True)
    return lambda: train(images)


def row_by_row(operate, shape, rows, products):
    """An operation on so many rows at a time, and then some products that fill the GPU."""
    x, a = randn(*shape, dtype=torch.float32), randn(4096, 4096)

    def step():
        for part in x.split(rows):
            operate(part)
        for _ in range(products):
            a @ a

    return step


def layer_by_layer(model, x, after_each):
    def step():
        y = x
        for layer in model:
            y = layer(y)
            if after_each:
                after_each()

    return step


def fresh_kernel():
    import cupy

    name, x = f"scale_{uuid.uuid4().hex}", randn(256, dtype=torch.float32)
    kernel = cupy.RawKernel(f'extern "C" __global__ void {name}(float *x) {{ x[threadIdx.x] *= 1; }}', name)
    return lambda: kernel((1,), (256,), (cupy.uint64(x.data_ptr()),))


@loop(15, "launch-bound")
def small_mlp(fixed):
    train, x = trainer(mlp(256, 12)), randn(64, 256)
    return graphed(lambda: train(x)) if fixed else lambda: train(x)


@loop(6, "launch-bound")
def small_encoder(fixed):
    train, x = trainer(encoder(512, 6)), randn(8, 128, 512)
    return graphed(lambda: train(x)) if fixed else lambda: train(x)


@loop(10, "launch-bound")
def recurrent_cell(fixed):
    cell, x = nn.GRUCell(512, 512, device="cuda", dtype=torch.bfloat16), randn(40, 32, 512)

    @torch.no_grad()
    def step():
        state = x[0]
        for token in x:
            state = cell(token, state).tanh()

    return graphed(step) if fixed else step


@loop(20, "frequent-sync")
def loss_read_each_step(fixed):
    train, x = trainer(mlp(4096, 4)), randn(4096, 4096)
    return lambda: train(x) if fixed else train(x).item()


@loop(8, "frequent-sync")
def norms_read_each_layer(fixed):
    model, x = mlp(4096, 12).requires_grad_(False), randn(2048, 4096)

    def step():
        y = x
        for layer in model:
            y = layer(y)
            peak = y[0].max()
            if not fixed:
                peak.item()

    return step


@loop(100, "frequent-sync", held_aside=True)
def solver_checks_residual(fixed):
    u = randn(3072, 3072, dtype=torch.float32)

    def step():
        residual = (u - (u.roll(1, 0) + u.roll(1, 1)) / 2).abs().max()
        return residual if fixed else bool(residual < 0)

    return step


@loop(8, "idle-gap")
def slow_batches(fixed):
    train, x = trainer(mlp(4096, 4)), randn(4096, 4096)

    def step():
        host_work(0 if fixed else 0.008)
        train(x)

    return step


@loop(4, "idle-gap", held_aside=True)
def slow_logging(fixed):
    train, x = trainer(encoder(1024, 4)), randn(32, 512, 1024)

    def step():
        train(x).item()
        time.sleep(0 if fixed else 0.01)

    return step


@loop(8, "pageable-copy")
def pageable_batches(fixed):
    train, host = trainer(mlp(4096, 4)), torch.ones(4096, 4096, dtype=torch.bfloat16, pin_memory=bool(fixed))
    return lambda: train(host.to("cuda", non_blocking=bool(fixed)))


@loop(8, "pageable-copy")
def pageable_results(fixed):
    model, x = mlp(4096, 8).requires_grad_(False), randn(2048, 4096)
    buffer = torch.empty(2048, 4096, dtype=torch.bfloat16, pin_memory=True)
    return lambda: buffer.copy_(model(x)) if fixed else model(x).cpu()


@loop(10, "pageable-copy", held_aside=True)
def pageable_features(fixed):
    model, host = mlp(2048, 10, torch.float16), torch.ones(8192, 2048, pin_memory=bool(fixed))
    return torch.no_grad()(lambda: model(host.to("cuda", non_blocking=True).half()))


@loop(8, "small-copies")
def rows_uploaded_singly(fixed):
    rows, a = list(torch.ones(200, 64)), randn(4096, 4096)

    def step():
        batch = torch.stack(rows).cuda() if fixed else torch.stack([row.cuda() for row in rows])
        for _ in range(8):
            a @ a
        return batch

    return step


@loop(8, "small-copies")
def rows_downloaded_singly(fixed):
    model, x = mlp(4096, 6).requires_grad_(False), randn(4096, 4096)

    def step():
        best = model(x)[:128, :32].contiguous()
        return best.cpu() if fixed else [row.cpu() for row in best]

    return step


@loop(8, "allocator-churn")
def cache_emptied(fixed):
    train, x = trainer(mlp(4096, 4)), randn(4096, 4096)

    def step():
        train(x)
        if not fixed:
            torch.cuda.empty_cache()

    return step


@loop(10, "allocator-churn", held_aside=True)
def cache_emptied_in_inference(fixed):
    model, x = encoder(1024, 3).requires_grad_(False), randn(32, 512, 1024)

    def step():
        model(x)
        if not fixed:
            torch.cuda.empty_cache()

    return step


@loop(6, "small-grid")
def softmax_row_by_row(fixed):
    return row_by_row(lambda rows: rows.softmax(1), (64, 2**19), 64 if fixed else 2, 4)


@loop(3, "no-tensor-cores")
def float32_mlp(fixed):
    precision(fixed)
    train, x = trainer(mlp(2048, 6, torch.float32)), randn(8192, 2048, dtype=torch.float32)
    return lambda: train(x)


@loop(3, "no-tensor-cores")
def float32_convolutions(fixed):
    torch.backends.cudnn.allow_tf32 = bool(fixed)
    blocks = [(nn.Conv2d(128, 128, 3, padding=1), nn.ReLU()) for _ in range(4)]
    train = trainer(nn.Sequential(*sum(blocks, ())).cuda())
    x = randn(32, 128, 64, 64, dtype=torch.float32)
    return lambda: train(x)


@loop(3, "no-tensor-cores", held_aside=True)
def float32_encoder(fixed):
    precision(fixed)
    train, x = trainer(encoder(768, 4, torch.float32)), randn(32, 256, 768, dtype=torch.float32)
    return lambda: train(x)


@loop(20, "stray-float64")
def weights_from_numpy(fixed):
    a, weights = randn(4096, 4096), torch.from_numpy(np.ones(4096)).cuda()
    weights = weights.float() if fixed else weights
    return lambda: ((a @ a) * weights).exp().add(1).log().sum()


@loop(10, "stray-float64")
def targets_from_numpy(fixed):
    layer, x = mlp(2048, 1), randn(16384, 2048)
    targets = torch.ones(16384, 2048, device="cuda", dtype=torch.float32 if fixed else torch.float64)
    return lambda: ((layer(x) - targets).abs() * targets).mean().backward()


@loop(2, "layout-conversion")
def resnet50_nchw(fixed):
    import torchvision

    with torch.device("cuda"):
        return convolving(torchvision.models.resnet50(), (256, 3, 224, 224), fixed)


@loop(4, "layout-conversion")
def plain_convolutions_nchw(fixed):
    blocks = [(nn.Conv2d(64, 64, 3, padding=1), nn.ReLU()) for _ in range(6)]
    return convolving(nn.Sequential(*sum(blocks, ())), (64, 64, 128, 128), fixed)


@loop(3, "layout-conversion")
def resnet18_nchw(fixed):
    import torchvision

    with torch.device("cuda"):
        return convolving(torchvision.models.resnet18(), (512, 3, 224, 224), fixed)


@loop(12, "frequent-sync", "no-tensor-cores")
def float32_and_reads(fixed):
    precision(fixed)
    model, x = mlp(1024, 8, torch.float32).requires_grad_(False), randn(4096, 1024, dtype=torch.float32)

    def step():
        y = x
        for layer in model:
            y = layer(y)
            peak = y[0].max()
            if "frequent-sync" not in fixed:
                peak.item()

    return step


@loop(4, "idle-gap", "no-tensor-cores")
def float32_and_slow_batches(fixed):
    precision(fixed)
    train, x = trainer(mlp(2048, 4, torch.float32)), randn(4096, 2048, dtype=torch.float32)

    def step():
        host_work(0 if "idle-gap" in fixed else 0.015)
        train(x)

    return step


@loop(6, "pageable-copy", "idle-gap", held_aside=True)
def slow_and_pageable_batches(fixed):
    pinned = "pageable-copy" in fixed
    train, host = trainer(mlp(4096, 3)), torch.ones(8192, 4096, dtype=torch.bfloat16, pin_memory=pinned)

    def step():
        host_work(0 if "idle-gap" in fixed else 0.01)
        train(host.to("cuda", non_blocking=pinned))

    return step


@loop(10, "allocator-churn", "stray-float64", held_aside=True)
def float64_and_cache_emptied(fixed):
    a = randn(8192, 4096)
    scale = torch.ones(
        8192, device="cuda", dtype=torch.float32 if "stray-float64" in fixed else torch.float64
    )

    def step():
        ((a @ a.T) * scale).tanh().mul(2).add(1).sum()
        if "allocator-churn" not in fixed:
            torch.cuda.empty_cache()

    return step


@loop(1, "first-call")
def kernel_built_on_first_use(fixed):
    built, a = fresh_kernel(), randn(4096, 4096)

    def step():
        a.add_(0)
        (built if fixed else fresh_kernel())()
        for _ in range(100):
            a @ a

    return step


@loop(5, "recompiling")
def kernel_built_each_step(fixed):
    built, a = fresh_kernel(), randn(4096, 4096)

    def step():
        (built if fixed else fresh_kernel())()
        for _ in range(20):
            a @ a

    return step


@loop(20, "exposed-communication")
def exchange_then_compute(fixed):
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group(
            "nccl", store=torch.distributed.HashStore(), rank=0, world_size=1
        )
    sent, received, a = randn(2**27), randn(2**27), randn(2048, 4096)

    def step():
        # With one rank, most collectives are a plain copy, but a send to oneself runs NCCL's kernel.
        work = torch.distributed.all_to_all([received], [sent], async_op=True)
        if not fixed:
            work.wait()
        for _ in range(20):
            a @ a.T
        work.wait()

    return step


@loop(400, "graph-break")
def broken_graph(fixed):
    x = randn(1024, 1024)
    pause = (lambda: None) if fixed else torch._dynamo.graph_break

    @torch.compile
    def chain(y):
        y = y.sin() + 1
        pause()
        y = y.sin() + 1
        pause()
        y = y.sin() + 1
        pause()
        return y.sin() + 1

    return lambda: chain(x)
