"""A cell that outgrows the buffer: its totals cover all of it."""

import threading
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import gpuprof_ext as gp
from gpuprof_ext.analysis.folding.cutting import caused_at
from gpuprof_ext.analysis.folding.folder import Folder
from gpuprof_ext.cli import main
from gpuprof_ext.model.events import Kind
from gpuprof_ext.view.reports.trace.prepared import text_report

STEPS, LAUNCHES = 300, 50


def training(gpu, steps=STEPS, ns=2000, marked=True):
    with gp.annotate("all"):
        gpu.launch("only_at_first", 77_000)
        for _ in range(steps):
            with gp.annotate("step"):
                gpu.copy(1000)
                for _ in range(LAUNCHES):
                    gpu.launch("small", ns)
            gpu.launch("beside", 30_000, stream=9)
            gpu.synchronize()
            if marked:
                gp.step()


def folded(code, **options):
    with gp.record(max_buffer="1MB", **options) as recording:
        code()
    assert recording.trace._events.folded
    return recording.trace


def tables(trace):
    """Without what only the timeline has, and the source of a line that only waits, which no export has."""
    names = ("summary", "copies", "breakdown", "modules", "ranges", "steps", "idle")
    return {name: getattr(trace, name)() for name in names} | {
        "kernels": [replace(row, configurations=()) for row in trace.kernels()],
        "lines": [row if row.gpu_ns else replace(row, source="") for row in trace.lines()],
    }


@pytest.mark.parametrize("marked", [True, False])
def test_the_totals_cover_the_whole_cell(gpu, marked):
    trace = folded(lambda: training(gpu, marked=marked))
    summary = trace.summary()
    assert (summary.kernels, summary.memcpys, summary.warnings) == (1 + STEPS * (LAUNCHES + 1), STEPS, [])
    assert summary.runtime_calls == 1 + STEPS * (LAUNCHES + 3)
    assert summary.memcpy_bytes == 1000 * STEPS
    assert (trace.to_pandas().kind == "kernel").sum() < summary.kernels
    assert {row.name: (row.count, row.total_ns, row.mean_ns) for row in trace.kernels()} == {
        "small": (STEPS * LAUNCHES, STEPS * LAUNCHES * 2000, 2000),
        "beside": (STEPS, STEPS * 30_000, 30_000),
        "only_at_first": (1, 77_000, 77_000),
    }
    lines = {row.source.strip(): row for row in trace.lines()}
    assert lines['gpu.launch("small", ns)'].kernels == STEPS * LAUNCHES
    assert lines['gpu.launch("only_at_first", 77_000)'].gpu_ns == 77_000
    assert {row.name: (row.count, row.kernels) for row in trace.ranges()} == {
        "all": (1, summary.kernels),
        "step": (STEPS, STEPS * LAUNCHES),
    }
    if marked:
        assert [(row.step, row.kernels) for row in trace.steps()][1:] == [(at, 51) for at in range(1, STEPS)]
    assert "folded into totals" in (report := text_report(trace._events))
    assert "only_at_first" in report


def test_steps_that_are_larger_than_the_buffer(gpu):
    def epochs():
        for _ in range(3):
            training(gpu, 150, marked=False)
            gp.step()
        training(gpu, 150, marked=False)

    assert [(row.step, row.kernels) for row in folded(epochs).steps()] == [(at, 7651) for at in range(3)]


def test_a_window_of_steps_is_folded_too(gpu):
    trace = folded(lambda: training(gpu), warmup=10, iterations=250)
    assert [row.step for row in trace.steps()] == list(range(10, 260))
    assert (trace.summary().kernels, trace.summary().warnings) == (250 * 51, [])


def test_threads_and_work_that_runs_long_after_its_launch(gpu):
    def launching(stream):
        for _ in range(6000):
            gpu.launch(f"of_{stream}", 30_000, stream)

    def code():
        threads = [threading.Thread(target=launching, args=(stream,)) for stream in (3, 4, 5)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        gpu.synchronize()
        training(gpu, 100, marked=False)

    trace = folded(code)
    counts = Counter({row.name: row.count for row in trace.kernels()})
    assert [counts[f"of_{stream}"] for stream in (3, 4, 5)] == [6000] * 3
    assert trace.summary().warnings == []
    assert trace.summary().busy_ns <= trace.summary().span_ns


def test_it_saves_and_reopens_whole(gpu, tmp_path):
    trace = folded(lambda: training(gpu))
    assert tables(gp.load(trace.save(tmp_path / "long.json.gz"))) == tables(trace)
    assert "folded into totals" in (tmp_path / trace.save(tmp_path / "long.html")).read_text()


def test_the_timeline_shows_when_it_was_folded(gpu, tmp_path):
    trace = gp.load(folded(lambda: training(gpu)).save(tmp_path / "long.json.gz"))
    turns = trace.to_pandas().query("name == 'gpuprof_ext: folding older records'")
    assert 0 < turns.duration_ns.sum() <= trace.summary().span_ns


def test_a_slice_says_what_it_lacks(gpu):
    trace = folded(lambda: training(gpu))
    part = trace.between(0, "1h").summary()
    assert part.kernels == (trace._events.kind == Kind.KERNEL).sum()
    assert "only totals" in part.warnings[0]


@pytest.mark.parametrize("marked", [True, False])
def test_a_regression_in_the_folded_part_fails_the_gate(gpu, tmp_path, marked, capsys):
    def slower_at_first():
        # By far, since a busy machine stretches the other run too.
        training(gpu, 200, 320_000, marked)
        training(gpu, 100, 20_000, marked)

    before, after = folded(lambda: training(gpu, ns=20_000, marked=marked)), folded(slower_at_first)
    (small,) = (row for row in gp.compare(before, after).kernels if row.name == "small")
    assert small.after_ns / small.before_ns == pytest.approx(11, abs=0.01)
    files = [each.save(tmp_path / f"{at}.json.gz") for at, each in enumerate((before, after))]
    assert main(["compare", *files, "--fail-above", "20%"]) == 1


@pytest.mark.parametrize("seed", range(4))
def test_folding_anywhere_gives_the_tables_of_the_whole(gpu, seed):
    with gp.record() as recording:
        training(gpu, 30)
    whole, folder = recording.trace._events, Folder(10**6)
    rest, ends = whole, whole.end[whole.kind == Kind.STEP]
    for horizon in np.sort(np.random.default_rng(seed).choice(ends[3:-3:3], 3, replace=False)):
        cut = folder.fold(rest.take(caused_at(rest) < horizon)) - whole.origin_ns
        scopes = rest.is_kind(Kind.RANGE, Kind.GPU_RANGE)
        rest = replace(rest, start=np.where(scopes, np.maximum(rest.start, cut), rest.start))
        rest = rest.take((caused_at(rest) >= cut) & (rest.end > cut))
    pieced, expected = tables(gp.Trace(folder.added_to(rest))), tables(recording.trace)
    for name in ("summary", "kernels", "breakdown", "ranges"):
        assert pieced[name] == expected[name]
    assert [replace(row, functions=()) for row in pieced["lines"]] == [
        replace(row, functions=()) for row in expected["lines"]
    ]
    assert [(row.busy_ns, row.idle_ns) for row in pieced["idle"]] == [
        (row.busy_ns, row.idle_ns) for row in expected["idle"]
    ]
    assert pieced["copies"][0].bandwidth == pytest.approx(expected["copies"][0].bandwidth)
    assert [(row.step, row.end_ns, row.gpu_ns) for row in pieced["steps"]] == [
        (row.step, row.end_ns, row.gpu_ns) for row in expected["steps"]
    ]
