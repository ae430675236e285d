"""The same faults in other guises: other causes of a wait, other shapes, other kinds of layers."""

import gc
import io

import torch
from torch import nn
from torch.nn import functional

from benchmarks.loops.busy import Block, causal, optimized, stack, written_attention
from benchmarks.loops.busy_models import backward_of, transformer
from benchmarks.loops.faulty import (
    convolving,
    encoder,
    graphed,
    host_work,
    layer_by_layer,
    loop,
    mlp,
    precision,
    randn,
    trainer,
)
from benchmarks.loops.models import images, vision

STRIDING = """
extern "C" __global__ void scale(float *x, long long size, int rounds) {
    for (long long at = blockIdx.x * blockDim.x + threadIdx.x; at < size; at += gridDim.x * blockDim.x) {
        float value = x[at];
        for (int round = 0; round < rounds; round++) value = value * 0.5f + 0.25f;
        x[at] = value;
    }
}
"""


def striding(blocks, size, rounds):
    import cupy

    kernel, x, a = cupy.RawKernel(STRIDING, "scale"), cupy.ones(size, cupy.float32), randn(4096, 4096)
    arguments = x, cupy.int64(size), cupy.int32(rounds)
    return lambda: (kernel((blocks,), (256,), arguments), [a @ a for _ in range(8)])


@loop(5, "small-grid")
def few_blocks_that_stream(fixed):
    return striding(4096 if fixed else 8, 2**24, 1)


@loop(5, "small-grid", held_aside=True)
def few_blocks_that_compute(fixed):
    return striding(4096 if fixed else 24, 2**23, 512)


@loop(12, "frequent-sync")
def padding_masked_out(fixed):
    layers, x, real = mlp(4096, 8)[::2], randn(4096, 4096), torch.rand(4096, device="cuda") > 0.1

    @torch.no_grad()
    def step():
        y = x
        for layer in layers:
            y = layer(y)
            (y[:, 0] * real).sum() if fixed else y[:, 0][real].sum()

    return step


@loop(8, "frequent-sync", held_aside=True)
def timers_left_in(fixed):
    model, x = encoder(1024, 8).requires_grad_(False), randn(16, 512, 1024)
    return layer_by_layer(model, x, None if fixed else torch.cuda.synchronize)


@loop(10, "frequent-sync")
def batch_made_after_the_read(fixed):
    train, x = trainer(mlp(4096, 6)), randn(6144, 4096)

    def step():
        host_work(0.0007)
        loss = train(x)
        return loss if fixed else loss.item()

    return step


@loop(6, "frequent-sync", "idle-gap")
def slow_batches_and_reads(fixed):
    train, x = trainer(mlp(4096, 6)), randn(12288, 4096)

    def step():
        host_work(0 if "idle-gap" in fixed else 0.006)
        loss = train(x)
        return loss if "frequent-sync" in fixed else loss.item()

    return step


@loop(4, "idle-gap")
def checkpoint_each_step(fixed):
    train, x, state = trainer(encoder(1024, 6)), randn(32, 512, 1024), [torch.ones(2**14) for _ in range(200)]
    return lambda: (train(x).item(), fixed or torch.save(state, io.BytesIO()))


@loop(6, "idle-gap")
def garbage_collected_each_step(fixed):
    train, x, kept = trainer(mlp(4096, 8)), randn(8192, 4096), [[n] for n in range(200_000)]
    return lambda keep_alive=kept: (train(x).item(), fixed or gc.collect())


@loop(6, "launch-bound")
def resnet_on_small_images(fixed):
    model = vision("resnet18").to(memory_format=torch.channels_last).half()
    train, x = trainer(model), randn(256, 3, 32, 32).half().to(memory_format=torch.channels_last)
    return graphed(lambda: train(x)) if fixed else lambda: train(x)


@loop(20, "launch-bound", held_aside=True)
def particles_in_cupy(fixed):
    import cupy

    stream, (place, speed) = cupy.cuda.Stream(non_blocking=True), cupy.ones((2, 2**18), cupy.float32)

    def step():
        with stream:
            for _ in range(25):
                cupy.subtract(speed, 0.01 * cupy.sin(place), out=speed)
                cupy.add(place, 0.01 * speed, out=place)

    step()
    if not fixed:
        return step
    stream.begin_capture()
    step()
    graph = stream.end_capture()
    return lambda keep_alive=step: graph.launch(stream)


@loop(20, "pageable-copy")
def three_inputs_of_some_megabytes(fixed):
    inputs = [torch.ones(1024, 2048, dtype=torch.float16, pin_memory=bool(fixed)) for _ in range(3)]
    model = mlp(2048, 16, torch.float16).requires_grad_(False)
    return lambda: model(torch.cat([each.to("cuda", non_blocking=bool(fixed)) for each in inputs]))


@loop(6, "pageable-copy")
def masks_there_and_back(fixed):
    model, host = mlp(4096, 6).requires_grad_(False), torch.ones(8192, 4096).bfloat16()
    host, result = host.pin_memory() if fixed else host, torch.ones(8192, 4096, dtype=torch.bfloat16)
    result = result.pin_memory() if fixed else result
    return lambda: result.copy_(model(host.to("cuda", non_blocking=bool(fixed))))


@loop(10, "frequent-sync")
def constants_made_in_the_loop(fixed):
    x, weights = randn(4096, 2048), randn(2048, 2048) / 45
    kept = torch.tensor([0.5], device="cuda", dtype=torch.bfloat16)

    def step():
        y = x
        for _ in range(40):
            y = (y @ weights) * (kept if fixed else torch.tensor([0.5], device="cuda", dtype=torch.bfloat16))

    return step


@loop(3, "no-tensor-cores")
def float32_resnet(fixed):
    torch.backends.cudnn.allow_tf32 = bool(fixed)
    train, x = trainer(vision("resnet50")), randn(96, 3, 224, 224, dtype=torch.float32)
    return lambda: train(x)


@loop(5, "no-tensor-cores")
def float32_narrow_layers(fixed):
    precision(fixed)
    train, x = trainer(mlp(128, 6, torch.float32)), randn(2**19, 128, dtype=torch.float32)
    return lambda: train(x)


@loop(5, "no-tensor-cores")
def float32_batches_of_products(fixed):
    precision(fixed)
    a, b = randn(2, 512, 384, 384, dtype=torch.float32)
    return lambda: (a @ b @ a).relu()


@loop(6, "stray-float64")
def softmax_after_a_numpy_temperature(fixed):
    head, x = mlp(4096, 1).requires_grad_(False), randn(16384, 4096)
    temperature = torch.ones(16384, 1, device="cuda", dtype=torch.float32 if fixed else torch.float64)
    return lambda: (head(x) / temperature).softmax(1).cumsum(1).lt(0.9).sum(1)


@loop(3, "layout-conversion")
def resnext_nchw(fixed):
    return convolving(vision("resnext50_32x4d"), (128, 3, 224, 224), fixed)


@loop(3, "layout-conversion")
def efficientnet_nchw(fixed):
    return convolving(vision("efficientnet_b0"), (256, 3, 224, 224), fixed)


@loop(5, "layout-conversion", held_aside=True)
def resnet_serving_nchw(fixed):
    layout = torch.channels_last if fixed else torch.contiguous_format
    model = vision("resnet50").eval().requires_grad_(False).half().to(memory_format=layout)
    x = images(256).half().contiguous(memory_format=layout)
    return lambda: model(x)


@loop(3, "layout-conversion")
def volumes_with_channels_first(fixed):
    layout = torch.channels_last_3d if fixed else torch.contiguous_format
    block = lambda: nn.Sequential(nn.Conv3d(32, 32, 3, padding=1), nn.LeakyReLU())  # noqa: E731
    train = trainer(stack(block, 5, torch.float16).to(memory_format=layout))
    x = randn(4, 32, 96, 96, 96).half().contiguous(memory_format=layout)
    return lambda: train(x)


@loop(3, "unfused-attention")
def tf32_attention_written_out(fixed):
    torch.set_float32_matmul_precision("high")
    attend = functional.scaled_dot_product_attention if fixed else written_attention
    train = trainer(stack(lambda: Block(512, attend), 3, torch.float32), autocast=True)
    x = randn(16, 1536, 512, dtype=torch.float32)
    return lambda: train(x)


@loop(3, "unfused-attention", held_aside=True)
def short_attention_with_dropout(fixed):
    def attend(q, k, v):
        if fixed:
            return functional.scaled_dot_product_attention(q, k, v, dropout_p=0.1)
        return functional.dropout((q @ k.mT * 0.125).softmax(-1), 0.1) @ v

    train, x = trainer(stack(lambda: Block(384, attend), 4)), randn(256, 256, 384)
    return lambda: train(x)


@loop(4, "unfused-optimizer")
def adam_on_many_small_tensors(fixed):
    model = encoder(768, 12, torch.float32)
    options = {"fused": True} if fixed else {"foreach": False}
    return optimized(model, randn(8, 256, 768), torch.optim.Adam(model.parameters(), 1e-6, **options))


@loop(4, "misaligned-product")
def odd_count_of_features(fixed):
    features = 4160 if fixed else 4099
    first = nn.Linear(features, 2048, device="cuda", dtype=torch.float16)
    train, x = trainer(nn.Sequential(first, mlp(2048, 2, torch.float16))), randn(32768, features).half()
    return lambda: train(x)


@loop(4, "misaligned-product")
def odd_width_in_tf32(fixed):
    torch.set_float32_matmul_precision("high")
    width = 1536 if fixed else 1533
    train, x = trainer(mlp(width, 6, torch.float32)), randn(16384, width, dtype=torch.float32)
    return lambda: train(x)


@loop(4, "no-autocast")
def tf32_sentence_embeddings(fixed):
    torch.set_float32_matmul_precision("high")
    forward, model = transformer("roberta", (128, 256), "sdpa", torch.float32)
    model.eval()
    return torch.no_grad()(torch.autocast("cuda", torch.bfloat16, bool(fixed))(forward))


@loop(3, "no-autocast")
def tf32_convnext(fixed):
    torch.set_float32_matmul_precision("high")
    train = trainer(vision("convnext_tiny").to(memory_format=torch.channels_last), bool(fixed))
    x = images(128)
    return lambda: train(x)


@loop(3, "unfused-chain")
def modulated_blocks_compiled_whole(fixed):
    class Modulated(Block):
        def forward(self, x):
            scale = x[:, :1].tanh()
            return x + scale.sigmoid() * super().forward(self.first(x) * (1 + scale) + scale)

    model, x = stack(lambda: Modulated(768, causal), 2), randn(128, 512, 768)
    forward = torch.compile(model, disable=not fixed)
    return backward_of(lambda: forward(x), model)


@loop(6, "unfused-chain")
def options_priced(fixed):
    def price(spot, strike, years):
        spread = 0.2 * years.sqrt()
        upper = ((spot / strike).log() + 0.07 * years) / spread
        normal = [0.5 + 0.5 * torch.erf(0.7071 * each) for each in (upper, upper - spread)]
        return spot * normal[0] - strike * (-0.05 * years).exp() * normal[1]

    price, inputs = torch.compile(price, disable=not fixed), torch.rand(3, 2**26, device="cuda") + 1
    return lambda: price(*inputs)
