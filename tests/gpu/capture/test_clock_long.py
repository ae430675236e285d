"""GPU times stay true to the host's, after idleness and over a long trace. These take minutes, all idle."""

import time

import pytest

import gpuprof_ext as gp
from gpuprof_ext.model.events import Kind

pytestmark = pytest.mark.gpu
torch = pytest.importorskip("torch")


def margins(x, seconds):
    """How long after its launch each kernel starts, and how long before the end of its wait it ends."""
    with gp.record() as recording:
        for pause in (seconds, 0):
            x.add_(1)
            torch.cuda.synchronize()
            time.sleep(pause)
    events = recording.trace._events
    kernels = events.is_kind(Kind.KERNEL)
    waits = events.name == events.names.index("cudaDeviceSynchronize")
    assert kernels.sum() == 2
    found = [
        *(events.start[kernels] - events.start[events.launch[kernels]]),
        *(events.end[waits] - events.end[kernels]),
    ]
    print(seconds, [int(margin) for margin in found])
    return min(found)


def test_ten_traces_with_idleness_between():
    x = torch.zeros(8, device="cuda").add_(1)
    least = [margins(x, 0)]
    for _ in range(9):
        time.sleep(15)
        least.append(margins(x, 0))
    assert min(least) >= 0


def test_one_trace_of_a_minute():
    assert margins(torch.zeros(8, device="cuda").add_(1), 60) >= 0
