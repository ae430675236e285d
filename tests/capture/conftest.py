import threading

import pytest

from gpuprof_ext.capture import cupti
from tests.support.traces import traced


@pytest.fixture
def next_trace_works(gpu, monkeypatch):
    threads = set(threading.enumerate())
    yield
    monkeypatch.undo()
    gpu.reset()
    cupti.load.cache_clear()
    summary = traced(gpu.launch).summary()
    assert (summary.kernels, summary.warnings) == (1, [])
    assert set(threading.enumerate()) <= threads
    assert not gpu.get("attached")
