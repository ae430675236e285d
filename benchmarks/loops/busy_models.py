"""More loops that keep the GPU busy, most of them around whole models."""

from contextlib import nullcontext

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from transformers import AutoConfig, AutoModel

from benchmarks.loops.busy import (
    Block,
    Gated,
    causal,
    compiled,
    in_half_precision,
    optimized,
    own_kernel,
    stack,
    written_attention,
)
from benchmarks.loops.faulty import encoder, loop, mlp, randn, trainer
from benchmarks.loops.models import images, vision


def transformer(kind, shape, attention, dtype=torch.bfloat16, **sizes):
    """A function that gives the last layer's output for a batch of tokens, and its model."""
    config = AutoConfig.for_model(kind, vocab_size=8192, num_hidden_layers=4, use_cache=False, **sizes)
    with torch.device("cuda"):
        model = AutoModel.from_config(config, attn_implementation=attention).to(dtype)
    tokens = torch.randint(8000, shape, device="cuda")
    return lambda: model(tokens).last_hidden_state, model


def backward_of(forward, model):
    return lambda: (model.zero_grad(), forward().square().mean().backward())


@loop(3, "unfused-attention")
def bert_with_eager_attention(fixed):
    return backward_of(*transformer("bert", (64, 512), "sdpa" if fixed else "eager"))


@loop(3, "unfused-attention")
def llama_prefill_with_eager_attention(fixed):
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16}
    return torch.no_grad()(transformer("llama", (4, 2048), "sdpa" if fixed else "eager", **sizes)[0])


@loop(3, "unfused-attention", held_aside=True)
def gpt2_with_eager_attention(fixed):
    return backward_of(*transformer("gpt2", (16, 1024), "sdpa" if fixed else "eager"))


@loop(3, "unfused-attention", held_aside=True)
def patches_with_written_attention(fixed):
    attend = scaled_dot_product_attention if fixed else written_attention
    train, x = trainer(stack(lambda: Block(384, attend), 4)), randn(64, 784, 384)
    return lambda: train(x)


@loop(4, "unfused-attention")
def math_backend_in_inference(fixed):
    model, x = stack(lambda: Block(768, causal), 4, torch.float16), randn(16, 1024, 768).half()

    def step():
        with torch.no_grad(), nullcontext() if fixed else sdpa_kernel(SDPBackend.MATH):
            model(x)

    return step


@loop(3, "unfused-attention", held_aside=True)
def bert_on_the_math_backend(fixed):
    step = backward_of(*transformer("bert", (48, 512), "sdpa"))
    return step if fixed else sdpa_kernel(SDPBackend.MATH)(step)


@loop(3, "unfused-optimizer", held_aside=True)
def adam_on_a_large_embedding(fixed):
    model = nn.Sequential(nn.Embedding(400_000, 1024, device="cuda"), mlp(1024, 4, torch.float32))
    optimizer = torch.optim.Adam(model.parameters(), 1e-6, fused=True if fixed else None)
    return optimized(model, torch.randint(400_000, (65536,), device="cuda"), optimizer)


@loop(3, "unfused-optimizer", held_aside=True)
def adamw_in_bfloat16(fixed):
    model = encoder(4096, 4)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True if fixed else None)
    return optimized(model, randn(4, 512, 4096), optimizer)


@loop(3, "misaligned-product", held_aside=True)
def bert_vocabulary(fixed):
    head = nn.Linear(1024, 30528 if fixed else 30522, device="cuda", dtype=torch.float16)
    x, labels = randn(16384, 1024).half().requires_grad_(), torch.randint(30_000, (16384,), device="cuda")
    return lambda: cross_entropy(head(x), labels).backward()


@loop(4, "misaligned-product", held_aside=True)
def odd_width(fixed):
    width = 2048 if fixed else 2047
    train, x = trainer(mlp(width, 6)), randn(16384, width)
    return lambda: train(x)


def with_batch_norm(name, batch, fixed):
    model, x = vision(name).to(memory_format=torch.channels_last), images(batch)
    return backward_of(torch.autocast("cuda", torch.float16, bool(fixed))(lambda: model(x)), model)


@loop(3, "no-autocast")
def tf32_resnet50(fixed):
    return with_batch_norm("resnet50", 128, fixed)


@loop(3, "no-autocast", held_aside=True)
def tf32_resnet18(fixed):
    return with_batch_norm("resnet18", 384, fixed)


@loop(3, "no-autocast", held_aside=True)
def tf32_bert(fixed):
    torch.set_float32_matmul_precision("high")
    forward, model = transformer("bert", (48, 384), "sdpa", torch.float32)
    return backward_of(torch.autocast("cuda", torch.bfloat16, bool(fixed))(forward), model)


@loop(3, "no-autocast")
def tf32_vision_transformer(fixed):
    torch.set_float32_matmul_precision("high")
    train, x = trainer(vision("vit_b_16"), bool(fixed)), images(64)
    return lambda: train(x)


@loop(3, "no-autocast", held_aside=True)
def tf32_vgg(fixed):
    train, x = trainer(vision("vgg11").to(memory_format=torch.channels_last), bool(fixed)), images(128)
    return lambda: train(x)


@loop(2, "slow-fallback", held_aside=True)
def resnet34_in_bfloat16(fixed):
    return in_half_precision("resnet34", 384, fixed)


@loop(2, "slow-fallback", held_aside=True)
def densenet_in_bfloat16(fixed):
    return in_half_precision("densenet121", 256, fixed)


@loop(2, "slow-fallback", held_aside=True)
def mobilenet_in_bfloat16(fixed):
    return in_half_precision("mobilenet_v2", 384, fixed)


@loop(3, "unfused-chain")
def llama_prefill(fixed):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8}
    forward, model = transformer("llama", (32, 1024), "sdpa", **sizes)
    compiled(model.layers, fixed)
    return torch.no_grad()(forward)


@loop(3, "unfused-chain", held_aside=True)
def gated_blocks_in_inference(fixed):
    model, x = compiled(stack(lambda: Gated(768), 6, torch.float16), fixed), randn(65536, 768).half()
    return torch.no_grad()(lambda: model(x))


@loop(3, "unfused-chain", held_aside=True)
def gemma(fixed):
    sizes = {"hidden_size": 768, "intermediate_size": 3072, "head_dim": 64}
    heads = {"num_attention_heads": 12, "num_key_value_heads": 12}
    forward, model = transformer("gemma", (32, 512), "sdpa", **sizes, **heads)
    compiled(model.layers, fixed)
    return backward_of(forward, model)


@loop(5, "low-occupancy")
def add_in_single_warps(fixed):
    return own_kernel("cupy_add", fixed, {"threads": 32}, {})


@loop(5, "low-occupancy")
def triton_add_in_single_warps(fixed):
    return own_kernel("triton_add", fixed, {"block": 128, "warps": 1}, {})


@loop(5, "register-spills")
def product_in_huge_tiles(fixed):
    return own_kernel("triton_product", fixed, {"rows": 256, "stages": 2}, {})


@loop(5, "register-spills")
def product_in_two_warps(fixed):
    return own_kernel("triton_product", fixed, {"columns": 128, "warps": 2}, {})
