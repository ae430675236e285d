"""Loops with faults from many fields: segmentation, speech, recommenders, graphs, control and science."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from benchmarks.loops.busy import Block, Gated, causal, optimized, stack, written_attention
from benchmarks.loops.busy_models import backward_of, transformer
from benchmarks.loops.faulty import convolving, graphed, loop, mlp, precision, randn, row_by_row, trainer
from benchmarks.loops.models import images, vision


class UNet(nn.Module):
    def __init__(self, width, depth, norm=nn.BatchNorm2d):
        super().__init__()
        self.enter = nn.Sequential(nn.Conv2d(width, width, 3, padding=1), norm(width), nn.SiLU())
        self.down, self.up = nn.Conv2d(width, 2 * width, 2, 2), nn.ConvTranspose2d(2 * width, width, 2, 2)
        self.inner = UNet(2 * width, depth - 1, norm) if depth else nn.Identity()
        self.leave = nn.Sequential(nn.Conv2d(2 * width, width, 3, padding=1), norm(width), nn.SiLU())

    def forward(self, x):
        x = self.enter(x)
        return self.leave(torch.cat([x, self.up(self.inner(self.down(x)))], 1))


@loop(3, "layout-conversion")
def unet_nchw(fixed):
    return convolving(UNet(64, 2), (32, 64, 128, 128), fixed)


@loop(3, "layout-conversion", "pageable-copy")
def regnet_nchw_and_pageable(fixed):
    layout = torch.channels_last if "layout-conversion" in fixed else torch.contiguous_format
    pinned = "pageable-copy" in fixed
    train = trainer(vision("regnet_x_1_6gf").to(memory_format=layout), autocast=True)
    host = torch.ones(192, 3, 224, 224, pin_memory=pinned)
    return lambda: train(host.to("cuda", non_blocking=pinned).contiguous(memory_format=layout))


@loop(3, "no-autocast")
def tf32_diffusion_unet(fixed):
    model = UNet(128, 1, lambda width: nn.GroupNorm(32, width)).cuda()
    train, x = trainer(model, bool(fixed)), randn(64, 128, 64, 64, dtype=torch.float32)
    return lambda: train(x)


@loop(3, "no-autocast", "unfused-optimizer", held_aside=True)
def tf32_gated_blocks_with_adam(fixed):
    torch.set_float32_matmul_precision("high")
    model, x = stack(lambda: Gated(3072), 6, torch.float32), randn(4096, 3072, dtype=torch.float32)
    optimizer = torch.optim.Adam(model.parameters(), 1e-6, fused="unfused-optimizer" in fixed or None)
    forward = torch.autocast("cuda", torch.bfloat16, "no-autocast" in fixed)(lambda: model(x))
    passes = backward_of(forward, model)
    return lambda: (passes(), optimizer.step())


@loop(3, "no-tensor-cores")
def float32_speech_convolutions(fixed):
    torch.backends.cudnn.allow_tf32 = bool(fixed)
    blocks = [(nn.Conv1d(256, 256, 5, padding="same", dilation=2**n), nn.Tanh()) for n in range(5)]
    train, x = trainer(nn.Sequential(*sum(blocks, ())).cuda()), randn(32, 256, 2048, dtype=torch.float32)
    return lambda: train(x)


@loop(3, "no-tensor-cores")
def float32_lstm(fixed):
    torch.backends.cudnn.allow_tf32 = bool(fixed)
    model, x = nn.LSTM(1024, 1024, 2, device="cuda"), randn(32, 512, 1024, dtype=torch.float32)
    return backward_of(lambda: model(x)[0], model)


@loop(5, "no-tensor-cores")
def float32_nearest_neighbours(fixed):
    precision(fixed)
    queries, corpus = randn(4096, 768, dtype=torch.float32), randn(32768, 768, dtype=torch.float32)
    return lambda: (queries @ corpus.T).topk(10)


@loop(6, "no-tensor-cores", held_aside=True)
def float32_in_jax(fixed):
    import jax

    weights, x = [jax.numpy.ones((2048, 2048)) / 2048] * 4, jax.numpy.ones((4096, 2048))

    def loss(weights, x):
        for each in weights:
            x = jax.nn.tanh(jax.numpy.dot(x, each, precision="default" if fixed else "highest"))
        return x.mean()

    gradient = jax.jit(jax.grad(loss))
    return lambda: gradient(weights, x)


@loop(8, "launch-bound")
def small_gan(fixed):
    generator, critic, noise = mlp(128, 4, torch.float32), mlp(128, 3, torch.float32), randn(256, 128).float()
    both = nn.Sequential(generator, critic)
    optimizer = torch.optim.Adam(both.parameters(), 1e-6, capturable=True)

    def step():
        optimizer.zero_grad()
        real, fake = critic(noise), both(torch.randn_like(noise))
        (functional.softplus(fake).mean() + functional.softplus(-real).mean()).backward()
        optimizer.step()

    return graphed(step) if fixed else step


@loop(10, "launch-bound")
def one_token_at_a_time(fixed):
    model = nn.Sequential(stack(lambda: Block(2048, causal), 8), stack(lambda: Gated(2048), 8))
    x, step = randn(4, 1, 2048), torch.no_grad()(lambda: model(x))
    return graphed(step) if fixed else step


@loop(10, "launch-bound", "frequent-sync")
def integrator_checks_its_state(fixed):
    field, start = mlp(512, 2, torch.float32).requires_grad_(False), randn(2048, 512, dtype=torch.float32)

    def advance():
        first = field(start)
        second = field(start + 0.05 * first)
        third = field(start + 0.05 * second)
        start.add_(first + 2 * second + 2 * third + field(start + 0.1 * third), alpha=1e-6)

    advance = graphed(advance) if "launch-bound" in fixed else advance

    def step():
        for _ in range(6):
            advance()
            finite = start.isfinite().all()
            if "frequent-sync" not in fixed:
                bool(finite)

    return step


@loop(8, "frequent-sync")
def conjugate_gradients_in_cupy(fixed):
    import cupy

    matrix, vector = cupy.ones((16384, 16384), cupy.float32), cupy.ones(16384, cupy.float32)
    read = (lambda value: value) if fixed else float

    def step():
        for _ in range(10):
            product = matrix @ vector
            rest = vector - read((vector @ vector) / (vector @ product)) * product
            vector + read(rest @ rest) * rest

    return step


@loop(6, "frequent-sync")
def messages_checked_each_layer(fixed):
    layers, nodes = mlp(256, 8)[::2], randn(100_000, 256)
    source, target = torch.randint(100_000, (2, 200_000), device="cuda")

    @torch.no_grad()
    def step():
        x = nodes
        for layer in layers:
            x = torch.zeros_like(x).index_add_(0, target, layer(x)[source]).tanh()
            bad = x[:1000].isnan().any()
            if not fixed:
                bool(bad)

    return step


@loop(6, "small-copies")
def recommender_features(fixed):
    features, table = list(torch.randint(10**5, (120, 512))), randn(10**5, 64)
    train = trainer(mlp(7680, 2))

    def step():
        ids = torch.stack(features).cuda() if fixed else torch.stack([each.cuda() for each in features])
        train(table[ids.T].flatten(1).repeat(4, 1))

    return step


@loop(8, "pageable-copy")
def frames_through_cupy(fixed):
    import cupy
    import cupyx

    frames = (cupyx.zeros_pinned if fixed else np.zeros)((16, 1024, 1024), np.float32)
    spectra = (cupyx.zeros_pinned if fixed else np.zeros)(frames.shape, np.float32)
    frames += 1
    device = cupy.empty(frames.shape, cupy.float32)
    return lambda: (device.set(frames), abs(cupy.fft.fft2(device)).get(out=spectra))


@loop(5, "idle-gap", held_aside=True)
def environment_stepped_on_the_host(fixed):
    policy, x, world = mlp(2048, 12).requires_grad_(False), randn(8192, 2048), np.linspace(0, 1, 400_000)

    def step():
        for _ in range(3):
            policy(x)[:, 0].float().cpu()
            if not fixed:
                np.sort(np.sin(1e4 * world))

    return step


@loop(10, "allocator-churn")
def cupy_without_its_pool(fixed):
    import cupy

    grid, pool = cupy.ones((6144, 6144), cupy.float32), cupy.cuda.MemoryPool()

    def step():
        with cupy.cuda.using_allocator(pool.malloc if fixed else None):
            cupy.tanh(grid[1:] - grid[:-1]) * 2

    return step


@loop(8, "stray-float64", held_aside=True)
def normalised_by_numpy_statistics(fixed):
    mean = torch.from_numpy(np.full((3, 1, 1), 0.45)).cuda()
    mean, x = mean.float() if fixed else mean, images(512)
    stem = nn.Conv2d(3, 384, 16, 16, device="cuda", dtype=torch.bfloat16).requires_grad_(False)
    return lambda: stem(((x - mean) / mean).clamp(-3, 3).bfloat16())


@loop(4, "unfused-attention")
def cross_attention_written_out(fixed):
    attend = functional.scaled_dot_product_attention if fixed else written_attention
    text, x = randn(2, 16, 10, 256, 64), randn(16, 4096, 640)
    model = stack(lambda: Block(640, lambda q, k, v: attend(q, *text)), 3)
    return torch.no_grad()(lambda: model(x))


@loop(3, "unfused-attention", "misaligned-product", held_aside=True)
def small_gpt_written_by_hand(fixed):
    mask = torch.ones(512, 512, device="cuda", dtype=torch.bool).triu(1)
    attend = causal if "unfused-attention" in fixed else lambda q, k, v: written_attention(q, k, v, mask)
    head = stack(lambda: nn.Linear(512, 32064 if "misaligned-product" in fixed else 32001, bias=False), 1)
    model, x = nn.Sequential(stack(lambda: Block(512, attend), 6), head), randn(48, 512, 512)
    labels = torch.randint(32_000, (48 * 512,), device="cuda")
    return lambda: (model.zero_grad(), functional.cross_entropy(model(x).flatten(0, 1), labels).backward())


@loop(3, "unfused-attention")
def neox_with_eager_attention(fixed):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8}
    return backward_of(*transformer("gpt_neox", (8, 2048), "sdpa" if fixed else "eager", **sizes))


@loop(4, "misaligned-product")
def feed_forward_of_eight_thirds(fixed):
    inner = 2752 if fixed else 2731
    model = stack(lambda: nn.Sequential(nn.Linear(1024, inner), nn.SiLU(), nn.Linear(inner, 1024)), 4)
    train, x = trainer(model), randn(16384, 1024)
    return lambda: train(x)


@loop(3, "unfused-optimizer")
def amsgrad_on_gated_blocks(fixed):
    model = stack(lambda: Gated(4096), 4, torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, amsgrad=True, fused=True if fixed else None)
    return optimized(model, randn(4096, 4096), optimizer)


@loop(5, "unfused-chain")
def focal_loss_written_out(fixed):
    def focal(logits, targets):
        chance = logits.sigmoid()
        right = chance * targets + (1 - chance) * (1 - targets)
        return (-((1 - right) ** 2) * (right + 1e-6).log() * (0.25 * targets + 0.75 * (1 - targets))).mean()

    head, x = nn.Linear(256, 1024, device="cuda"), randn(32768, 256, dtype=torch.float32)
    torch.set_float32_matmul_precision("high")
    loss, targets = torch.compile(focal, disable=not fixed), torch.zeros(32768, 1024, device="cuda")
    return lambda: loss(head(x), targets).backward()


@loop(10, "unfused-chain")
def reaction_and_diffusion(fixed):
    def advance(u, v):
        around = u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1) - 4 * u
        return u + 0.2 * around - u * v * v + 0.04 * (1 - u), v + (u * v * v).tanh() - 0.1 * v

    advance, fields = torch.compile(advance, disable=not fixed), randn(2, 6144, 6144, dtype=torch.float32)
    return lambda: advance(*fields)


@loop(3, "unfused-chain")
def qwen_in_bfloat16(fixed):
    sizes = {"hidden_size": 1536, "intermediate_size": 4096, "head_dim": 128}
    heads = {"num_attention_heads": 12, "num_key_value_heads": 4}
    forward, model = transformer("qwen3", (16, 1024), "sdpa", **sizes, **heads)
    for layer in model.layers if fixed else ():
        layer.compile()
    return backward_of(forward, model)


@loop(20, "graph-break", held_aside=True)
def block_that_logs(fixed):
    model, x = stack(lambda: Gated(256), 4).requires_grad_(False), randn(512, 256)
    note, logs = torch.compiler.disable(lambda y: str(y.shape)), not fixed

    @torch.compile
    def forward(y):
        y = model[1](model[0](y))
        if logs:
            note(y)
        y = model[2](y)
        if logs:
            note(y)
        return model[3](y)

    return lambda: forward(x)


@loop(5, "small-grid", held_aside=True)
def running_sums_by_pairs(fixed):
    return row_by_row(lambda rows: rows.cumsum(1), (256, 2**16), 256 if fixed else 8, 6)
