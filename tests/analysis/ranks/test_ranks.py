"""gp.load(folder) and `gpuprof ranks`."""

import json
import shutil
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpuprof_ext as gp
from gpuprof_ext.analysis.ranks.balance import compare_ranks
from gpuprof_ext.analysis.ranks.reduction import reduce_rank
from gpuprof_ext.api.jobs import reducing
from gpuprof_ext.cli import main
from gpuprof_ext.model.combine import merge
from gpuprof_ext.view.document.html import as_html
from gpuprof_ext.view.reports.ranks import ranks_page, ranks_verdict
from tests.support.jobs import kernels_by_process
from tests.support.jobs_generated import US, generate, save_all

MS = 1000 * US


def compared(parts):
    return compare_ranks({part.processes[0].rank: [reduce_rank(part, "")] for part in parts}, [], [])


def test_the_public_ranks(shared, capsys):
    answers = json.loads((shared / "traces/answers.json").read_text())
    assert main(["ranks", str(shared / "traces/dlrm_8_ranks"), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    expected = {row["rank"]: row for name, row in answers.items() if name.startswith("dlrm_8_ranks/")}
    assert [row["rank"] for row in found["ranks"]] == list(range(8))
    for row in found["ranks"]:
        right = expected[row["rank"]]
        for name in ("kernels", "busy_ns", "span_ns", "comm_ns", "overlap_ns"):
            assert row[name] == right[name]
        assert row["idle_ns"] == right["span_ns"] - right["busy_ns"]
        assert abs(row["clock_offset_ns"]) < 5 * US
    assert (found["stragglers"], found["collectives"], found["warnings"]) == ([7, 5, 4], 8, [])
    assert [row["arrived_last"] for row in found["straggling"]] == [5, 2, 1]


def test_waits_are_exact():
    job = compared(generate(4, late={2: 300 * US}, jitter=0))
    (late,) = job.stragglers
    assert (late.rank, late.arrived_last, late.collectives, late.operation) == (2, 20, 20, "AllReduce")
    assert (late.delay_ns, late.caused_wait_ns) == (20 * 300 * US, 3 * 20 * 300 * US)
    assert [row.waited_ns for row in job.ranks] == [6 * MS, 6 * MS, 0, 6 * MS]
    assert [row.compute_ns for row in job.ranks] == [20 * MS, 20 * MS, 26 * MS, 20 * MS]


def test_unequal_waits_are_given_as_a_range_and_a_labelled_mean():
    job = compared(generate(3, late={1: 200 * US, 2: 300 * US}, jitter=0))
    assert ranks_verdict(job).endswith("2 ranks each wait 2 ms to 6 ms for it, 4 ms on average")
    assert ranks_verdict(compared(generate(2, {1: MS}, jitter=0))).endswith("one rank waits 20 ms for it")


@given(
    st.integers(0, 7),
    st.lists(st.integers(-(10**10), 10**10) | st.integers(-5 * MS, 5 * MS), min_size=4, max_size=4),
    st.sampled_from([0, 10 * US]),
    st.integers(0, 99),
)
def test_the_straggler_and_the_offsets_are_found(late, offsets, jitter, seed):
    job = compared(generate(8, {late: 200 * US}, offsets, jitter=jitter, seed=seed))
    assert [row.rank for row in job.stragglers] == [late]
    expected = [offset - offsets[0] for offset in offsets]
    assert [row.offset_ns for row in job.clocks] == pytest.approx(expected, abs=2 * US)


@given(st.lists(st.integers(0, 8), min_size=4, max_size=4))
def test_windows_that_open_at_different_collectives(skipped):
    parts = generate(4, {1: 200 * US}, [0, 7 * MS], steps=40)
    job = compared(
        part.take(part.start > steps * 1400 * US) for part, steps in zip(parts, skipped, strict=True)
    )
    assert [row.rank for row in job.stragglers] == [1]
    assert job.clocks[1].offset_ns == pytest.approx(7 * MS, abs=2 * US)


def test_only_its_own_group_waits_for_a_straggler():
    job = compared(generate(8, {5: 500 * US}, group=4))
    assert [row.rank for row in job.stragglers] == [5]
    assert [row.waited_ns > 5 * MS for row in job.ranks] == [False] * 4 + [True, False, True, True]


def test_an_even_job_has_no_straggler():
    assert compared(generate(16)).stragglers == []


def test_timelines_stand_side_by_side_on_one_clock(tmp_path):
    job = gp.load(save_all(generate(4, {3: 200 * US}, [0, 90 * MS]), tmp_path))
    pair = job.timeline(0, 3)
    assert kernels_by_process(pair) == {0: 100, 3: 100}
    assert pair.summary().span_ns == pytest.approx(job.ranks()[0].span_ns, abs=5 * US)
    assert 3 in kernels_by_process(job.timeline())
    assert len(job.figure().data[0].x) == 4
    with pytest.raises(gp.GpuprofError, match="no trace of rank 4, only of ranks 0–3"):
        job.timeline(4)
    assert (
        main(["ranks", str(tmp_path), "--timeline", "1", "2", "--export", str(tmp_path / "pair.json")]) == 0
    )
    assert list(kernels_by_process(gp.load(tmp_path / "pair.json"))) == [1, 2]


def test_missing_and_damaged_ranks_are_named_and_the_rest_is_shown(tmp_path, shell, capsys):
    save_all(generate(6, {1: 200 * US}), tmp_path)
    (tmp_path / "rank5.json.gz").unlink()
    (tmp_path / "rank2.json.gz").write_text("<html>")
    (tmp_path / "log.txt").write_text("not a trace")
    shutil.copy(tmp_path / "rank0.json.gz", tmp_path / "rank0 (1).json.gz")
    shell.run_line_magic("gputrace", f"--open {tmp_path} -o job")
    job = shell.user_ns["job"]
    assert (job.missing, [row.rank for row in job.stragglers()]) == ([2, 5], [1])
    assert job.ranks()[0].kernels == 100
    assert ["ranks 2 and 5" in job.warnings[0], "rank2.json.gz" in job.warnings[1]] == [True, True]
    assert "rank0 (1).json.gz is left out" in job.warnings[2]
    assert "rank 1 arrives last" in capsys.readouterr().out


def test_one_file_with_all_the_ranks_and_ranks_without_a_number(tmp_path, capsys):
    parts = [
        replace(part, processes=(replace(part.processes[0], rank=None),)) for part in generate(3, {1: MS})
    ]
    path = gp.Trace(merge(parts)).save(tmp_path / "all.json")
    main(["ranks", path, "--json"])
    found = json.loads(capsys.readouterr().out)
    assert found["stragglers"] == [1]
    assert "state no rank" in found["warnings"][0]


def test_several_windows_of_a_rank_are_added_up(tmp_path):
    for window in range(2):
        for part in generate(2, {1: MS}):
            later = replace(part, origin_ns=part.origin_ns + window * 10**9)
            gp.Trace(later).save(tmp_path / f"{{rank}}-{window}.json")
    job = gp.load(tmp_path)
    assert (job.ranks()[0].kernels, job.stragglers()[0].arrived_last) == (200, 40)
    assert gp.load(tmp_path / "*-0.json").ranks()[0].kernels == 100


def test_the_pool_gives_the_same_and_outlives_a_worker(tmp_path, monkeypatch):
    here = gp.load(save_all(generate(6, {1: MS}), tmp_path))
    monkeypatch.setattr(reducing, "_WORTH_A_POOL", 0)
    assert gp.load(tmp_path).ranks() == here.ranks()
    dies = (
        "import os, sys; sys.addaudithook(lambda e, a: e == 'open' and 'rank4' in str(a) and os._exit(9)); "
    )
    monkeypatch.setattr(reducing, "_WORKER", dies + reducing._WORKER)
    job = gp.load(tmp_path)
    assert job.missing == [4]
    assert "died" in job.warnings[1]


def test_a_folder_without_traces(tmp_path, capsys):
    (tmp_path / "_dump_0").touch()
    assert main(["ranks", str(tmp_path)]) == 2
    assert "gpuprof hang" in capsys.readouterr().err


def test_host_names_stay_text():
    parts = [replace(p, processes=(replace(p.processes[0], host="<b>x"),)) for p in generate(2, {1: MS})]
    assert "&lt;b&gt;x" in as_html(ranks_page(compared(parts), [0, 1]))
