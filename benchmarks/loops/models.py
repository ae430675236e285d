"""More loops with faults, around whole models."""

import json

import numpy as np
import torch
import torchvision
from torch import nn
from torch.utils.data import DataLoader, Dataset

from benchmarks.loops.faulty import convolving, encoder, graphed, loop, mlp, precision, randn, trainer


def vision(name):
    with torch.device("cuda"):
        return getattr(torchvision.models, name)()


def resnet18():
    return trainer(vision("resnet18").to(memory_format=torch.channels_last), autocast=True)


def images(count):
    return randn(count, 3, 224, 224, dtype=torch.float32).to(memory_format=torch.channels_last)


class Spectra(Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        noise = np.random.default_rng(index).standard_normal(2**13)
        return torch.from_numpy(np.abs(np.fft.rfft(noise))[:1024].astype(np.float32))


@loop(8, "idle-gap", held_aside=True)
def loader_without_workers(fixed):
    train = trainer(encoder(1024, 6))
    batches = iter(DataLoader(Spectra(), 64, num_workers=4 * bool(fixed), pin_memory=True))
    return lambda: train(next(batches).cuda(non_blocking=True).bfloat16()[:, None].repeat(1, 256, 1))


@loop(6, "idle-gap", held_aside=True)
def history_written_each_step(fixed):
    train, x, history = resnet18(), images(256), [{"loss": n / 7, "step": n} for n in range(20_000)]
    return lambda: (train(x).item(), fixed or json.dumps(history))


@loop(6, "frequent-sync")
def gradient_norms_read(fixed):
    model, x = encoder(1024, 8), randn(16, 512, 1024)
    train = trainer(model)

    def step():
        train(x)
        norms = (each.grad.norm() for each in model.parameters())
        return torch.stack(list(norms)) if fixed else [norm.item() for norm in norms]

    return step


@loop(5, "launch-bound")
def unrolled_lstm(fixed):
    cell, x = nn.LSTMCell(256, 256, device="cuda"), randn(30, 64, 256, dtype=torch.float32)
    optimizer = torch.optim.SGD(cell.parameters(), 1e-6)

    def step():
        optimizer.zero_grad()
        state = None
        for token in x:
            state = cell(token, state)
        state[0].sum().backward()
        optimizer.step()

    return graphed(step) if fixed else step


@loop(6, "pageable-copy", held_aside=True)
def pageable_images(fixed):
    train, host = resnet18(), images(256).cpu()
    host = host.pin_memory() if fixed else host
    return lambda: train(host.to("cuda", non_blocking=bool(fixed)))


@loop(8, "small-copies")
def features_uploaded_singly(fixed):
    columns, train = list(torch.ones(256, 512, dtype=torch.bfloat16)), trainer(mlp(4096, 4))

    def step():
        table = torch.stack(columns).cuda() if fixed else torch.stack([each.cuda() for each in columns])
        train(table.repeat(16, 8))

    return step


@loop(6, "allocator-churn", held_aside=True)
def resnet_with_cache_emptied(fixed):
    train, x = resnet18(), images(256)
    return lambda: (train(x), fixed or torch.cuda.empty_cache())


@loop(3, "layout-conversion")
def vgg_nchw(fixed):
    return convolving(vision("vgg11"), (128, 3, 224, 224), fixed)


@loop(3, "no-tensor-cores", held_aside=True)
def float32_vision_transformer(fixed):
    precision(fixed)
    train, x = trainer(vision("vit_b_32")), images(64)
    return lambda: train(x)


@loop(10, "stray-float64")
def positions_from_numpy(fixed):
    layer, x = mlp(1024, 2).requires_grad_(False), randn(64, 512, 1024)
    positions = torch.from_numpy(np.sin(np.arange(512 * 1024).reshape(512, 1024))).cuda()
    positions = positions.float() if fixed else positions
    return lambda: layer(nn.functional.layer_norm(x * 32 + positions, [1024]).bfloat16())


@loop(4, "pageable-copy", "no-tensor-cores", held_aside=True)
def float32_and_pageable_batches(fixed):
    precision(fixed)
    pinned = "pageable-copy" in fixed
    train, host = trainer(mlp(2048, 4, torch.float32)), torch.ones(8192, 2048, pin_memory=pinned)
    return lambda: train(host.to("cuda", non_blocking=pinned))


@loop(10, "idle-gap", held_aside=True)
def text_split_each_step(fixed):
    train, x, text = trainer(encoder(768, 4)), randn(32, 512, 768), "a few plain words " * 40_000
    return lambda: (fixed or [hash(word) for word in text.split()], train(x).item())


@loop(30, "frequent-sync")
def decoding_checks_for_its_end(fixed):
    model, x = mlp(8192, 6).requires_grad_(False), randn(256, 8192)

    def step():
        for _ in range(4):
            ended = model(x).argmax(1).eq(0).all()
            if not fixed:
                bool(ended)

    return step


@loop(15, "pageable-copy", held_aside=True)
def pageable_bytes(fixed):
    train, host = resnet18(), torch.ones(256, 224, 224, 3, dtype=torch.uint8, pin_memory=bool(fixed))
    return lambda: train(host.to("cuda", non_blocking=bool(fixed)).permute(0, 3, 1, 2) / 255)


@loop(5, "layout-conversion", held_aside=True)
def resnet34_nchw(fixed):
    return convolving(vision("resnet34"), (256, 3, 160, 160), fixed)


@loop(10, "launch-bound")
def mobilenet_on_one_image(fixed):
    model, x = vision("mobilenet_v2").eval().requires_grad_(False), images(1)
    return graphed(lambda: model(x)) if fixed else lambda: model(x)


@loop(15, "allocator-churn", "no-tensor-cores", held_aside=True)
def float32_and_cache_emptied(fixed):
    precision(fixed)
    train, x = trainer(mlp(2048, 5, torch.float32)), randn(8192, 2048, dtype=torch.float32)
    return lambda: (train(x), "allocator-churn" in fixed or torch.cuda.empty_cache())
