import threading

import pytest

from gpuprof_ext.capture.cupti import libcupti
from gpuprof_ext.capture.cupti.state import state
from tests.support.traces import traced


@pytest.fixture
def next_trace_works(gpu, monkeypatch):
    threads = set(threading.enumerate())
    yield
    monkeypatch.undo()
    gpu.reset()
    state.graphs_need_cupti = False
    libcupti.load.cache_clear()
    summary = traced(gpu.launch).summary()
    assert (summary.kernels, summary.warnings) == (1, [])
    assert set(threading.enumerate()) <= threads
    assert not gpu.get("attached")
