"""A window that is cut from a healthy run is healthy too."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import gpuprof_ext as gp
from gpuprof_ext.analysis.findings import find
from gpuprof_ext.model.events import UNKNOWN
from tests.analysis.programs import Program
from tests.support.synthetic import MS, US

HERE = Path(__file__).parent
HEALTHY = [
    *sorted(HERE.glob("recorded/*-healthy.json.gz")),
    *(HERE / "models" / f"{name}.json.gz" for name in ("gnn-float32", "gnn-all-float64", "unet-nhwc")),
]


def window(events, start, end):
    """What a collector keeps: the calls in the window, with all their work however late it runs."""
    asked = np.where(events.launch == UNKNOWN, events.start, events.start[events.launch])
    kept = events.take((start <= asked) & (asked < end))
    return replace(kept, provenance=replace(events.provenance, ends_early=True))


@pytest.mark.parametrize("path", HEALTHY, ids=lambda path: path.name.split(".")[0])
def test_windows_and_slices_of_recordings(path):
    trace = gp.load(path)
    events = trace._events
    launched = events.start[events.launch[events.launch != UNKNOWN]]
    for first, last in np.random.default_rng(0).uniform([0, 0.7], [0.3, 1], (8, 2)):
        assert not find(window(events, *np.quantile(launched, [first, last])))
        assert not trace.between(int(first * events.end.max()), int(last * events.end.max())).findings()


def test_work_from_outside_the_window_is_no_stall():
    """The host runs far ahead. Its uploads, on a stream of their own, run at once."""
    program = Program()
    for _ in range(100):
        program.host(2 * MS).copy("HtoD", 10**6, stream=8).kernel(10 * MS)
    assert not find(window(program.trace.events(), 100 * MS, 160 * MS))


def test_a_side_stream_that_runs_on_after_the_window_is_no_stall():
    program = Program().kernel(20 * MS).host(10 * US).kernel(MS, stream=8)
    program.free_at[8] += 60 * MS
    assert not find(window(program.copy("DtoH", 4, stream=8).trace.events(), 0, MS))
