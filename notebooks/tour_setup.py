"""Something for the tour to trace, on whatever this machine has.

With a CUDA build of torch it is a small network in training. With only a GPU, it is a few kernels launched
through the driver. Without a GPU there are no batches.
"""

import ctypes
from importlib.util import find_spec

import numpy as np

import gpuprof_ext as gp

BATCHES, BATCH_SIZE, WIDTH = 16, 2048, 1024

KERNEL = """
.visible .entry NAME(.param .u64 values, .param .u32 rounds) {
    .reg .u64 address, offset; .reg .u32 left, block, thread; .reg .f32 value; .reg .pred more;
    ld.param.u64 address, [values];
    ld.param.u32 left, [rounds];
    mov.u32 block, %ctaid.x;
    mov.u32 thread, %tid.x;
    mad.lo.u32 thread, block, 256, thread;
    mul.wide.u32 offset, thread, 4;
    add.u64 address, address, offset;
    ld.global.f32 value, [address];
AGAIN:
    fma.rn.f32 value, value, 0.5, 0.25;
    sub.u32 left, left, 1;
    setp.ne.u32 more, left, 0;
    @more bra AGAIN;
    st.global.f32 [address], value;
    ret;
}"""


def with_torch():
    import torch
    from torch import nn

    layer = nn.TransformerEncoderLayer(WIDTH, nhead=8, dim_feedforward=4 * WIDTH, batch_first=True)
    model = nn.TransformerEncoder(layer, num_layers=2).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def train_step(batch):
        tokens = batch.cuda()
        with gp.annotate("forward"), torch.autocast("cuda", torch.bfloat16):
            loss = nn.functional.mse_loss(model(tokens), tokens)
        with gp.annotate("backward"):
            loss.backward()
        with gp.annotate("optimizer"):
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    return [torch.randn(32, 256, WIDTH) for _ in range(BATCHES)], train_step


def with_driver(cuda):
    def call(function, *arguments):
        if result := getattr(cuda, function)(*arguments):
            raise RuntimeError(f"{function} returned {result}")

    def handle(function, *arguments):
        made = ctypes.c_void_p()
        call(function, ctypes.byref(made), *arguments)
        return made

    batches = [np.random.default_rng(seed).random((BATCH_SIZE, WIDTH), np.float32) for seed in range(BATCHES)]
    size, names = ctypes.c_size_t(batches[0].nbytes), ("halve_once", "halve_repeatedly")
    call("cuCtxSetCurrent", handle("cuDevicePrimaryCtxRetain", 0))
    ptx = ".version 7.0\n.target sm_60\n.address_size 64" + "".join(KERNEL.replace("NAME", n) for n in names)
    module, values = handle("cuModuleLoadData", ptx.encode()), handle("cuMemAlloc_v2", size)
    once, repeatedly = (handle("cuModuleGetFunction", module, name.encode()) for name in names)

    def launch(kernel, rounds):
        rounds = ctypes.c_uint32(rounds)
        arguments = (ctypes.c_void_p * 2)(ctypes.addressof(values), ctypes.addressof(rounds))
        call("cuLaunchKernel", kernel, BATCH_SIZE * WIDTH // 256, 1, 1, 256, 1, 1, 0, None, arguments, None)

    def train_step(batch):
        first = ctypes.c_float()
        call("cuMemcpyHtoD_v2", values, batch.ctypes, size)
        for _ in range(8):
            launch(once, 1)
            launch(repeatedly, 1000)
        call("cuMemcpyDtoH_v2", ctypes.byref(first), values, ctypes.c_size_t(4))
        return first.value

    return batches, train_step


def prepare():
    """The batches, and a function that takes one."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return [], None
    if cuda.cuInit(0):
        return [], None
    has_torch = find_spec("torch") and __import__("torch").cuda.is_available()
    batches, train_step = with_torch() if has_torch else with_driver(cuda)
    # The first steps load kernels and fill caches.
    for batch in batches[:3]:
        train_step(batch)
    return batches, train_step
