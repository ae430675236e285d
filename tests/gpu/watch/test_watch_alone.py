"""Long runs on a real GPU: a watched one with two troubles, and a folded one with none."""

import os
import time
from pathlib import Path

import pytest

import gpuprof_ext as gp
from gpuprof_ext.capture.cupti.state import state

torch = pytest.importorskip("torch")
workloads = pytest.importorskip("benchmarks.loops.workloads")
pytestmark = pytest.mark.gpu

SECONDS = float(os.environ.get("GPUPROF_WATCH_SECONDS", "60"))


def test_folding_is_not_blamed_on_the_code():
    step = workloads.launch()

    def seconds(steps):
        began = time.monotonic()
        for _ in range(steps):
            step()
        torch.cuda.synchronize()
        return (time.monotonic() - began) / steps

    seconds(1)
    untraced = seconds(5)
    with gp.record() as recording:
        traced = seconds(100)
    trace = recording.trace
    print(repr(trace), trace.findings(), trace.what_if(), untraced, traced, seconds(5), sep="\n")
    assert trace._events.folded
    assert (trace.summary().kernels, trace.summary().warnings) == (10**6, [])
    assert [finding.rule for finding in trace.findings()] == ["launch-bound"]


def test_a_slower_loader_and_a_sleep_are_found_and_nothing_else():
    import torchvision

    model = torchvision.models.resnet50().cuda().to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    images = torch.randn(32, 3, 224, 224, device="cuda").to(memory_format=torch.channels_last)
    labels = torch.randint(1000, (32,), device="cuda")

    def load(now):
        if 0.3 * SECONDS < now < 0.3 * SECONDS + 3:
            time.sleep(0.02)
        return images

    began, slept, steps, attached = time.monotonic(), False, 0, 0
    with gp.record(watch=True) as recording:
        while (now := time.monotonic() - began) < SECONDS:
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                loss = torch.nn.functional.cross_entropy(model(load(now)), labels)
            loss.backward()
            optimizer.step()
            steps, attached = steps + 1, attached + state.attached
            if now > 0.7 * SECONDS and not slept:
                slept = not time.sleep(1)
    trace = recording.trace
    print(repr(trace), trace.findings(), trace.windows(), trace.lines(), trace.summary().warnings, sep="\n")
    if folder := os.environ.get("GPUPROF_RESULTS"):
        trace.save(Path(folder) / "watched.json.gz")
    assert sorted(each.source.strip() for each in trace.findings()) == [
        "slept = not time.sleep(1)",
        "time.sleep(0.02)",
    ]
    assert (len(trace.steps()), trace.summary().warnings) == (steps, [])
    assert attached < 0.05 * steps
    assert len({row.kernels for row in trace.steps() if row.kernels is not None}) == 1
    assert trace.modules()[0].backward_ns
    names = {counter.name for counter in trace._events.counters}
    assert {"Used on the GPU", "Utilisation", "Power", "Clock", "Throttled"} <= names
