"""Holistic Trace Analysis loads our exports, and agrees on busy time."""

from pathlib import Path

import pytest

import gpuprof_ext as gp
from tests.support.chrome import document, event, kernel, launch
from tests.support.resolved import resolved

RECORDINGS = sorted(Path(__file__).parents[3].glob("notebooks/recordings/*.json.gz"))
pytestmark = pytest.mark.filterwarnings("ignore:The inplace keyword")


def check_agreement(trace, path, monkeypatch):
    hta = pytest.importorskip("hta.trace_analysis")
    monkeypatch.setenv("HTA_DISABLE_NS_ROUNDING", "1")
    path = trace.save(path)
    analysis = hta.TraceAnalysis(trace_dir=str(Path(path).parent), include_last_profiler_step=True)
    [theirs] = analysis.get_temporal_breakdown(visualize=False).to_dict("records")
    ours = trace.summary()
    assert round(theirs["kernel_time(us)"] * 1000) == ours.span_ns
    assert round((theirs["kernel_time(us)"] - theirs["idle_time(us)"]) * 1000) == ours.busy_ns
    assert resolved(gp.load(path)._events) == resolved(trace._events)
    return theirs["rank"]


@pytest.mark.parametrize("recording", RECORDINGS, ids=lambda path: path.name)
def test_on_a_recording_by_our_collector(recording, tmp_path, monkeypatch):
    check_agreement(gp.load(recording), tmp_path / "run.json.gz", monkeypatch)


@pytest.mark.parametrize("launches", [100, 17_000])
def test_with_small_ids_and_a_window_that_closed_within_a_step(read, tmp_path, monkeypatch, launches):
    steps = (event("user_annotation", f"ProfilerStep#{number}", 1 + 300 * number, 300) for number in (0, 1))
    calls = (launch(1 + 10 * number, number + 1) for number in range(launches))
    kernels = (kernel(5 + 10 * number, 4.125, correlation=number + 1) for number in range(launches))
    trace = gp.Trace(read(document(*steps, *calls, *kernels, distributedInfo={"rank": 3})))
    assert check_agreement(trace, tmp_path / "run.json.gz", monkeypatch) == 3
