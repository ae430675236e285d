"""Loops that keep the GPU busy and still have a fault."""

from contextlib import nullcontext

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

from benchmarks.loops.faulty import encoder, loop, mlp, randn, trainer
from benchmarks.loops.models import images, vision


def written_attention(q, k, v, mask=None):
    scores = q @ k.transpose(-1, -2) / q.shape[-1] ** 0.5
    if mask is not None:
        scores = scores.masked_fill(mask, float("-inf"))
    return scores.softmax(-1) @ v


def written_gelu(x):
    return 0.5 * x * (1 + torch.tanh(0.79788 * (x + 0.044715 * x**3)))


def written_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


class Block(nn.Module):
    def __init__(self, width, attend, activate=nn.functional.gelu):
        super().__init__()
        self.attend, self.activate = attend, activate
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.first(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.out(self.attend(q, k, v).transpose(1, 2).flatten(2))
        return x + self.down(self.activate(self.up(self.second(x))))


class Gated(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.gate, self.up = (nn.Linear(width, 2 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(2 * width, width, bias=False)

    def forward(self, x):
        y = written_norm(x, self.weight)
        return x + self.down(nn.functional.silu(self.gate(y)) * self.up(y))


def stack(make, depth, dtype=torch.bfloat16):
    with torch.device("cuda"):
        return nn.Sequential(*(make() for _ in range(depth))).to(dtype)


def causal(q, k, v):
    return scaled_dot_product_attention(q, k, v, is_causal=True)


def compiled(model, fixed):
    for block in model if "unfused-chain" in fixed else ():
        block.compile()
    return model


@loop(3, "unfused-attention")
def attention_written_out(fixed):
    mask = torch.ones(1024, 1024, device="cuda", dtype=torch.bool).triu(1)
    attend = causal if fixed else lambda q, k, v: written_attention(q, k, v, mask)
    train, x = trainer(stack(lambda: Block(768, attend), 3)), randn(16, 1024, 768)
    return lambda: train(x)


@loop(3, "unfused-attention")
def attention_on_the_math_backend(fixed):
    train, x = trainer(stack(lambda: Block(1024, causal), 2)), randn(32, 512, 1024)

    def step():
        with nullcontext() if fixed else sdpa_kernel(SDPBackend.MATH):
            train(x)

    return step


@loop(4, "unfused-attention")
def attention_written_out_in_inference(fixed):
    attend = scaled_dot_product_attention if fixed else written_attention
    model, x = stack(lambda: Block(1024, attend), 4, torch.float16), randn(8, 2048, 1024).half()
    return torch.no_grad()(lambda: model(x))


def optimized(model, x, optimizer):
    def step():
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(x).square().mean()
        loss.backward()
        optimizer.step()

    return step


@loop(3, "unfused-optimizer")
def adamw_by_lists(fixed):
    model = mlp(4096, 16, torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True if fixed else None)
    return optimized(model, randn(2048, 4096), optimizer)


@loop(3, "unfused-optimizer")
def adam_tensor_by_tensor(fixed):
    model = mlp(8192, 4, torch.float32)
    options = {"fused": True} if fixed else {"foreach": False}
    return optimized(model, randn(2048, 8192), torch.optim.Adam(model.parameters(), 1e-6, **options))


@loop(3, "unfused-optimizer")
def adamw_on_an_encoder(fixed):
    model = encoder(2048, 6, torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True if fixed else None)
    return optimized(model, randn(8, 512, 2048), optimizer)


@loop(3, "misaligned-product")
def odd_vocabulary(fixed):
    head = nn.Linear(768, 50304 if fixed else 50257, bias=False, device="cuda", dtype=torch.bfloat16)
    x, labels = randn(8192, 768).requires_grad_(), torch.randint(50_000, (8192,), device="cuda")
    return lambda: cross_entropy(head(x), labels).backward()


@loop(4, "misaligned-product")
def width_of_4_times_odd(fixed):
    width = 3008 if fixed else 3004
    train, x = trainer(mlp(width, 4)), randn(8192, width)
    return lambda: train(x)


@loop(4, "misaligned-product")
def width_of_2_times_odd(fixed):
    width = 2736 if fixed else 2730
    model, x = mlp(width, 8, torch.float16), randn(8192, width).half()
    return torch.no_grad()(lambda: model(x))


@loop(3, "no-autocast")
def tf32_mlp(fixed):
    torch.set_float32_matmul_precision("high")
    train, x = trainer(mlp(4096, 4, torch.float32), bool(fixed)), randn(8192, 4096, dtype=torch.float32)
    return lambda: train(x)


@loop(3, "no-autocast")
def tf32_blocks(fixed):
    torch.set_float32_matmul_precision("high")
    model = stack(lambda: Block(1024, causal), 3, torch.float32)
    train, x = trainer(model, bool(fixed)), randn(64, 256, 1024, dtype=torch.float32)
    return lambda: train(x)


def in_half_precision(name, batch, fixed, compile=False):
    model, x = vision(name).to(memory_format=torch.channels_last), images(batch)
    if compile:
        model.compile()

    def step():
        with torch.autocast("cuda", torch.float16 if fixed else torch.bfloat16):
            loss = model(x).square().mean()
        loss.backward()

    return step


@loop(2, "slow-fallback")
def resnet50_in_bfloat16(fixed):
    return in_half_precision("resnet50", 192, fixed)


@loop(2, "slow-fallback")
def resnet18_in_bfloat16(fixed):
    return in_half_precision("resnet18", 512, fixed)


@loop(3, "unfused-chain")
def activation_written_out(fixed):
    model = compiled(stack(lambda: Block(1024, causal, written_gelu), 3), fixed)
    train, x = trainer(model), randn(32, 512, 1024)
    return lambda: train(x)


@loop(3, "unfused-chain")
def norm_written_out(fixed):
    train, x = trainer(compiled(stack(lambda: Gated(1024), 4), fixed)), randn(32768, 1024)
    return lambda: train(x)


@loop(3, "unfused-chain")
def stock_blocks(fixed):
    train, x = trainer(compiled(stack(lambda: Block(512, causal), 4), fixed)), randn(128, 512, 512)
    return lambda: train(x)


def language_model(model, blocks, shape, fixed):
    compiled(blocks, fixed)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused="unfused-optimizer" in fixed or None)
    tokens = torch.randint(8000, shape, device="cuda")

    def step():
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()

    return step


@loop(3, "unfused-chain", "unfused-optimizer")
def llama(fixed):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {
        "hidden_size": 1024,
        "intermediate_size": 2816,
        "num_hidden_layers": 8,
        "num_attention_heads": 16,
    }
    with torch.device("cuda"):
        model = LlamaForCausalLM(LlamaConfig(vocab_size=8192, **sizes))
    return language_model(model, model.model.layers, (8, 1024), fixed)


@loop(3, "unfused-chain")
def gpt2(fixed):
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device("cuda"):
        model = GPT2LMHeadModel(GPT2Config(vocab_size=8192, n_layer=6))
    return language_model(model, model.transformer.h, (16, 1024), fixed)


@loop(2, "unfused-chain")
def resnet18_in_float16(fixed):
    return in_half_precision("resnet18", 512, True, compile=bool(fixed))


def own_kernel(name, fixed, faulty, sound):
    from benchmarks.loops import own_kernels

    return getattr(own_kernels, name)(**sound if fixed else faulty)


@loop(5, "register-spills")
def spilling_product(fixed):
    return own_kernel("triton_product", fixed, {"warps": 4, "stages": 2}, {})


@loop(5, "low-occupancy")
def product_in_single_warps(fixed):
    return own_kernel("triton_product", fixed, {"rows": 64, "columns": 64, "warps": 1}, {})


@loop(5, "low-occupancy")
def add_beside_much_shared_memory(fixed):
    return own_kernel("cupy_add", fixed, {"threads": 64, "shared_bytes": 48_000}, {"threads": 64})
