"""Loops with faults, nearly all of them held aside to check the replay's speeds."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from benchmarks.loops.busy import Block, Gated, causal, in_half_precision, stack, written_attention
from benchmarks.loops.busy_models import backward_of, transformer
from benchmarks.loops.faulty import (
    convolving,
    encoder,
    graphed,
    layer_by_layer,
    loop,
    mlp,
    precision,
    randn,
    row_by_row,
    trainer,
)
from benchmarks.loops.models import images, resnet18, vision


@loop(6, "frequent-sync")
def activations_watched_by_hooks(fixed):
    model, x = stack(lambda: Block(1024, causal), 8), randn(16, 512, 1024)
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.register_forward_hook(
                lambda _, __, y: [y[0].std() if fixed else y[0].std().item(), None][1]
            )
    return torch.no_grad()(lambda: model(x))


@loop(10, "launch-bound", held_aside=True)
def vision_transformer_on_two_images(fixed):
    model, x = vision("vit_b_16").eval().requires_grad_(False).half(), images(2).half()
    return graphed(lambda: model(x)) if fixed else lambda: model(x)


@loop(6, "launch-bound", held_aside=True)
def half_busy_training(fixed):
    train, x = trainer(stack(lambda: Gated(1024), 10)), randn(4096, 1024)
    return graphed(lambda: train(x)) if fixed else lambda: train(x)


@loop(6, "pageable-copy", held_aside=True)
def clips_from_numpy(fixed):
    clips = torch.from_numpy(np.ones((48, 1024, 768), np.float16))
    clips, model = clips.pin_memory() if fixed else clips, stack(lambda: Block(768, causal), 4, torch.float16)
    return torch.no_grad()(lambda: model(clips.to("cuda", non_blocking=bool(fixed))))


@loop(6, "small-copies", held_aside=True)
def boxes_uploaded_image_by_image(fixed):
    boxes, train, x = list(torch.ones(400, 20, 4)), trainer(mlp(4096, 6)), randn(8192, 4096)

    def step():
        (torch.stack(boxes).cuda() if fixed else torch.stack([each.cuda() for each in boxes])).sum()
        train(x)

    return step


@loop(6, "idle-gap", "pageable-copy", held_aside=True)
def images_flipped_on_the_host(fixed):
    pinned, train, noise = "pageable-copy" in fixed, resnet18(), np.ones((96, 224, 224, 3), np.float32)
    host = images(192).cpu().pin_memory() if pinned else images(192).cpu()

    def step():
        if "idle-gap" not in fixed:
            noise[:, :, ::-1].sum()
        train(host.to("cuda", non_blocking=pinned)).item()

    return step


@loop(5, "allocator-churn", held_aside=True)
def cache_emptied_between_layers(fixed):
    model, x = stack(lambda: Gated(2048), 6).requires_grad_(False), randn(16384, 2048)
    return layer_by_layer(model, x, None if fixed else torch.cuda.empty_cache)


@loop(5, "small-grid", held_aside=True)
def long_rows_normalised_in_fours(fixed):
    return row_by_row(
        lambda rows: functional.layer_norm(rows, [2**19]), (128, 2**19), 128 if fixed else 4, 12
    )


@loop(3, "no-tensor-cores", held_aside=True)
def float32_language_model(fixed):
    precision(fixed)
    return backward_of(*transformer("gpt2", (16, 512), "sdpa", torch.float32))


@loop(3, "no-tensor-cores", held_aside=True)
def float32_vgg_in_inference(fixed):
    torch.backends.cudnn.allow_tf32 = bool(fixed)
    model, x = vision("vgg16").features.requires_grad_(False), randn(64, 3, 224, 224, dtype=torch.float32)
    return lambda: model(x)


@loop(4, "no-tensor-cores", held_aside=True)
def float32_radiance_field(fixed):
    precision(fixed)
    train, x = trainer(mlp(256, 8, torch.float32)), randn(2**18, 256, dtype=torch.float32)
    return lambda: train(x)


@loop(8, "stray-float64", held_aside=True)
def noise_schedule_from_numpy(fixed):
    levels = torch.from_numpy(np.linspace(0.1, 0.9, 256)).cuda()[:, None, None]
    levels, model = levels.float() if fixed else levels, mlp(1024, 2).requires_grad_(False)
    x, noise = randn(2, 256, 256, 1024, dtype=torch.float32)
    return lambda: model((levels.sqrt() * x + (1 - levels).sqrt() * noise).bfloat16())


@loop(3, "layout-conversion", held_aside=True)
def mobilenet_nchw(fixed):
    return convolving(vision("mobilenet_v2"), (384, 3, 192, 192), fixed)


@loop(3, "layout-conversion", held_aside=True)
def float16_wide_resnet_nchw(fixed):
    layout = torch.channels_last if fixed else torch.contiguous_format
    train = trainer(vision("wide_resnet50_2").half().to(memory_format=layout))
    x = images(128).half().contiguous(memory_format=layout)
    return lambda: train(x)


@loop(3, "unfused-attention", held_aside=True)
def mistral_with_eager_attention(fixed):
    sizes = {"hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 16}
    attention = "sdpa" if fixed else "eager"
    return backward_of(*transformer("mistral", (8, 1024), attention, num_key_value_heads=4, **sizes))


def attention_in_16_bits(*inputs):
    return functional.scaled_dot_product_attention(*(each.bfloat16() for each in inputs)).to(inputs[0].dtype)


@loop(3, "unfused-attention", "no-autocast")
def tf32_blocks_with_written_attention(fixed):
    torch.set_float32_matmul_precision("high")
    attend = attention_in_16_bits if "unfused-attention" in fixed else written_attention
    train = trainer(stack(lambda: Block(768, attend), 3, torch.float32), "no-autocast" in fixed)
    x = randn(16, 1024, 768, dtype=torch.float32)
    return lambda: train(x)


@loop(4, "unfused-optimizer", held_aside=True)
def resnet_with_adam_tensor_by_tensor(fixed):
    model, x = vision("resnet50").to(memory_format=torch.channels_last), images(16)
    optimizer = torch.optim.Adam(model.parameters(), 1e-6, **{"fused": True} if fixed else {"foreach": False})
    passes = backward_of(lambda: model(x), model)
    return lambda: (passes(), optimizer.step())


@loop(4, "misaligned-product", held_aside=True)
def classes_of_a_large_dataset(fixed):
    head = nn.Linear(2048, 21888 if fixed else 21843, device="cuda", dtype=torch.bfloat16)
    train, x = trainer(nn.Sequential(mlp(2048, 4), head)), randn(8192, 2048)
    return lambda: train(x)


@loop(3, "no-autocast", held_aside=True)
def tf32_llama(fixed):
    torch.set_float32_matmul_precision("high")
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16}
    forward, model = transformer("llama", (8, 1024), "sdpa", torch.float32, **sizes)
    return backward_of(torch.autocast("cuda", torch.bfloat16, bool(fixed))(forward), model)


@loop(2, "slow-fallback", held_aside=True)
def resnext_in_bfloat16(fixed):
    return in_half_precision("resnext50_32x4d", 192, fixed)


@loop(4, "unfused-chain", held_aside=True)
def mish_written_out(fixed):
    class Mish(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y * (1 + y.clamp(max=20).exp()).log().tanh()

    model, x = stack(lambda: Mish(1024, 1024), 4), randn(65536, 1024)
    forward = torch.compile(model, disable=not fixed)
    return backward_of(lambda: forward(x), model)


@loop(4, "unfused-chain", "frequent-sync")
def policy_loss_written_out_and_read(fixed):
    def clipped(new, old, advantage):
        ratio = (new - old).exp()
        return -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()

    model, (x, old, advantage) = encoder(512, 1), randn(3, 256, 512, 512)
    loss_of = torch.compile(clipped, disable="unfused-chain" not in fixed)

    def step():
        for _ in range(2):
            loss = loss_of(model[0].linear1(x)[..., :512], old, advantage)
            if "frequent-sync" not in fixed:
                loss.item()
            loss.backward()

    return step
