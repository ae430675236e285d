import threading
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuprof_ext.memory.sampling.curve import Curve
from gpuprof_ext.memory.sampling.log import Series, thinned
from tests.support.memory.shell import GIB

torch = pytest.importorskip("torch")


@pytest.fixture
def history(monkeypatch):
    """torch's record of allocations: `on` holds its arguments while it is on."""

    class Record:
        on, entries = None, ()

    def switch(enabled, *arguments):
        Record.on = enabled and arguments

    for name, function in {
        "_cuda_isHistoryEnabled": lambda: bool(Record.on),
        "_cuda_record_memory_history": switch,
        "_cuda_record_memory_history_legacy": switch,
        "_cuda_memorySnapshot": lambda *_: {"device_traces": [list(Record.entries), []]},
    }.items():
        monkeypatch.setattr(torch._C, name, function, raising=False)
    return Record


def test_every_allocation_at_its_time(allocator, history):
    allocator.add(GIB)
    curve, origin = Curve("auto", 10**12), time.time_ns() // 1000 * 1000
    curve.start()
    at = time.time_ns() // 1000 + 1
    history.entries = [
        {"action": action, "size": 1000, "time_us": at + offset}
        for offset, action in enumerate(("alloc", "free_requested", "free_completed"))
    ]
    results = []
    stopper = threading.Thread(target=lambda: results.append(curve.stop(origin)))
    stopper.start()
    stopper.join()
    (((allocated, reserved), warnings),) = results
    assert (allocated.name, allocated.device, reserved.name, warnings) == ("allocated", 0, "reserved", ())
    assert allocated.value.tolist() == [GIB, GIB + 1024, GIB, GIB]
    assert allocated.time[1] == at * 1000 - origin
    assert not history.on


@pytest.mark.parametrize("before", [True, False])
def test_the_users_history_stays_on(allocator, history, before):
    curve = Curve("torch", 10**12)
    steps = [lambda: torch.cuda.memory._record_memory_history(max_entries=77), curve.start]
    for step in steps if before else steps[::-1]:
        step()
    allocator.spike(GIB)
    (allocated, _), (warning,) = curve.stop(0)
    assert 77 in history.on
    assert allocated.value.max() == GIB
    assert "sampled" in warning


def test_an_unknown_share_gives_no_counter(nvml):
    curve = Curve("nvml", 10**12)
    curve.start()
    nvml.hold(None)
    counters, warnings = curve.stop(0)
    assert [counter.name for counter in counters if counter.device == 0] == ["whole device"]
    assert "unknown" in warnings[0]


def test_a_long_series_stays_small_and_keeps_its_extremes():
    series = Series()
    for moment in range(70_000):
        series.extend([(moment, 10**9 if moment == 1234 else 5 + moment % 7)])
    assert len(series.points()[0]) <= 20_000
    assert (series.start, series.peak, series.end) == (5, 10**9, 5 + 69_999 % 7)


def test_a_clock_that_is_set_back_does_not_fold_the_curve():
    series = Series()
    series.extend([(10, 1), (30, 2)])
    series.extend([(20, 3), (40, 4)])
    assert series.outline(10) == ([10, 30, 30, 40], [1, 2, 3, 4])


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(-1, 99)), min_size=1), st.integers(1, 5))
def test_thinning_keeps_the_ends_and_the_extremes(points, spans):
    gaps, values = np.array(points).T
    times, kept = thinned(gaps.cumsum(), values, spans)
    assert len(kept) <= 3 * spans + 1
    assert (np.diff(times) >= 0).all()
    assert (kept[0], kept[-1], kept.min(), kept.max()) == (values[0], values[-1], values.min(), values.max())
