"""Operators' own GPU time, against torch.profiler's table of the very same recording."""

from collections import Counter

import pytest

import gpuprof_ext as gp

pytestmark = pytest.mark.gpu
torch = pytest.importorskip("torch")
torchvision = pytest.importorskip("torchvision")


def test_own_time_is_torch_profilers_self_device_time():
    model, batch = torchvision.models.resnet18().cuda(), torch.randn(16, 3, 224, 224, device="cuda")
    model(batch).sum().backward()
    torch.cuda.synchronize()
    with torch.profiler.profile(record_shapes=True) as profile:
        loss = model(batch).sum()
        with torch.profiler.record_function("backward"):
            loss.backward()
        torch.cuda.synchronize()

    trace = gp.load(profile)
    ours = Counter()
    for row in trace.operators():
        ours[row.name] += row.gpu_ns
    theirs = {
        row.key: row.self_device_time_total * 1000
        for row in profile.key_averages()
        if row.key.startswith("aten::") and row.self_device_time_total
    }
    print(
        trace.operators()[:8], trace.ranges(), sorted({row.short_name for row in trace.kernels()}), sep="\n"
    )
    assert len(theirs) >= 10
    assert {name: ours[name] for name in theirs} == pytest.approx(theirs, rel=1e-3)
    (backward,) = trace.ranges()
    assert backward.gpu_ns > ours["aten::convolution_backward"]
