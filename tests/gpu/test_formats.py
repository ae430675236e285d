"""Other profilers' output, recorded here and now, and an export of our own for other tools to check."""

import gzip
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gpuprof_ext as gp

pytestmark = pytest.mark.gpu

JAX_PROGRAM = """
import sys, jax, numpy as np

def step(x):
    return jax.numpy.tanh(x @ x).sum(axis=0)

step = jax.jit(step)
host = np.ones((512, 512), np.float32)
np.asarray(step(jax.device_put(host)))
with jax.profiler.trace(sys.argv[1], create_perfetto_trace=True):
    for number in range(3):
        with jax.profiler.StepTraceAnnotation("train", step_num=number):
            np.asarray(step(jax.device_put(host)))
"""


@pytest.fixture
def results(tmp_path):
    return Path(os.environ.get("GPUPROF_RESULTS", tmp_path))


def test_a_jax_trace_opens(tmp_path, results):
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    subprocess.run([sys.executable, "-c", JAX_PROGRAM, tmp_path], env=environment, check=True)
    files = sorted(tmp_path.rglob("*.json.gz"))
    assert files
    for number, file in enumerate(files):
        shutil.copy(file, results / f"jax_{number}.json.gz")
        listed = json.loads(gzip.decompress(file.read_bytes()))["traceEvents"]
        kernels = [event for event in listed if "kernel_details" in event.get("args", {})]
        trace = gp.load(file)
        summary = trace.summary()
        print(file.name, summary, trace.copies(), sep="\n")
        assert summary.kernels == len(kernels) >= 6
        assert summary.kernel_ns == sum(round(event["dur"] * 1000) for event in kernels)
        assert summary.memcpy_bytes >= 3 * (512 * 512 * 4 + 512 * 4)
        assert len(trace.steps()) == 3
    shutil.copy(next(tmp_path.rglob("*.xplane.pb")), results / "jax.xplane.pb")
    planes = gp.load(tmp_path)
    print(planes.summary(), planes.kernels(), planes.steps(), sep="\n")
    assert [(row.name, row.count, row.total_ns) for row in planes.kernels()] == [
        (row.name, row.count, row.total_ns) for row in trace.kernels()
    ]
    assert (planes.copies(), len(planes.steps())) == (trace.copies(), 3)


def training_step():
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 8)).cuda()
    batch = torch.ones(64, 256)

    def step():
        model(batch.cuda()).sum().backward()
        torch.cuda.synchronize()

    step()
    return step


@pytest.mark.parametrize("exported", [False, True])
def test_a_finished_torch_profile_opens(tmp_path, exported):
    import torch

    step = training_step()
    with torch.profiler.profile(with_stack=True, profile_memory=True, record_shapes=True) as profile:
        step()
    if exported:
        profile.export_chrome_trace(str(tmp_path / "theirs.json"))
    trace = gp.load(profile)
    summary = trace.summary()
    print(summary, trace.lines(), trace.to_pandas().query("kind == 'kernel'").iloc[0], sep="\n")
    work = [event for event in profile.events() if event.device_type.name == "CUDA"]
    assert summary.kernels + summary.memcpys + summary.memsets == len(work) > 5
    if exported:
        theirs = gp.load(tmp_path / "theirs.json").summary()
        assert (summary.kernel_ns, summary.busy_ns) == (theirs.kernel_ns, theirs.busy_ns)
    else:
        # The backward kernels too, which another thread launches.
        ours = [row for row in trace.lines() if row.file.endswith("test_formats.py")]
        assert sum(row.kernels for row in ours) == summary.kernels
        assert summary.memcpy_bytes == 64 * 256 * 4
        assert {counter.name for counter in trace._events.counters} == {"allocated", "reserved"}


def test_a_live_trace_reloads_unchanged(results):
    from tests.support.resolved import resolved

    step = training_step()
    with gp.record(ops=True, shapes=True, memory=True) as recording:
        for _ in range(5):
            step()
            gp.step()
    trace = recording.trace
    again = gp.load(trace.save(results / "small_model.json.gz"))
    print(trace.summary())
    assert trace.summary().kernels > 25
    assert again.summary() == trace.summary()
    assert resolved(again._events, sources=False) == resolved(trace._events, sources=False)
