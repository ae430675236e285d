import json
import random
import re
from dataclasses import replace
from pathlib import Path

import pytest

import gpuprof_ext as gp
from gpuprof_ext.analysis.findings import Finding, find, shortlist
from gpuprof_ext.cli import main
from gpuprof_ext.model.combine import merge
from gpuprof_ext.model.events import Kind
from gpuprof_ext.model.provenance import Gpu, Provenance
from gpuprof_ext.model.units import parse_duration
from tests.analysis.programs import (
    FAULTS,
    SGEMM,
    Program,
    allocator_churn,
    exposed_communication,
    first_call,
    frequent_sync,
    idle_gap,
    launch_bound,
    layout_conversion,
    no_tensor_cores,
    pageable_copy,
    played,
    recompiling,
    small_grid,
    stray_float64,
    unsynced_copy,
)
from tests.support.synthetic import H100, MS, US, Builder, line


@pytest.mark.parametrize("fault", FAULTS)
def test_a_rule_sees_its_fault_and_nothing_else(fault):
    program = played(fault)
    (finding,) = program.findings().values()
    assert finding.rule == fault.__name__.replace("_", "-")
    assert finding.place == "Cell In[1], line 4: the_fault()"
    assert 0 <= finding.start_ns < finding.end_ns <= max(program.now, *program.free_at.values())
    assert not played(fault, faulty=False).findings()


@pytest.mark.parametrize(
    ("fault", "rule", "cost_ms"),
    [
        (launch_bound, "launch-bound", 2.855),  # 299 pauses of 10 µs, less 0.45 µs each in a graph
        (idle_gap, "idle-gap", 36),
        (frequent_sync, "frequent-sync", 5.9),
        (pageable_copy, "pageable-copy", 24.2),  # 300 MB at 52 GB/s in place of 10
        (allocator_churn, "allocator-churn", 13.5),
        (small_grid, "small-grid", 37.6),
        (exposed_communication, "exposed-communication", 20),
        (stray_float64, "stray-float64", 10 - 10 / 1.8),
        (no_tensor_cores, "no-tensor-cores", 15 - 15 / 7),
        (layout_conversion, "layout-conversion", 5),
        (first_call, "first-call", 799),
        (recompiling, "recompiling", 770),
    ],
)
def test_cost(fault, rule, cost_ms):
    assert played(fault).findings()[rule].cost_ns == pytest.approx(cost_ms * MS, rel=0.02)


@pytest.mark.parametrize(
    ("direction", "pageable", "pinned"), [("HtoD", 10, 52), ("HtoD", 2, 19), ("DtoH", 2, 52)]
)
def test_pinned_copies_are_slower_on_a_host_whose_uploads_are(direction, pageable, pinned):
    built, size = Builder(), 10**8
    built.copy(direction, 10 * US, size // pageable, bytes=size, launch=0, call_ns=size // pageable + 20 * US)
    (finding,) = gp.Trace(built.events()).findings()
    assert f"{pinned} GB/s" in finding.message


@pytest.mark.parametrize(
    ("work", "pause", "rules"),
    [
        (6 * MS, 1500 * US, {"frequent-sync"}),
        (6 * MS, 3 * MS, {"frequent-sync", "idle-gap"}),
        (600 * US, 1500 * US, {"frequent-sync", "idle-gap"}),
    ],
)
def test_the_hosts_short_way_back_from_a_long_wait_is_no_stall_of_its_own(work, pause, rules):
    program = Program()
    for _ in range(20):
        program.kernel(work).copy("DtoH", 4).sync().host(pause)
    assert set(program.findings()) == rules


def test_waits_cost_nothing_when_the_gpu_is_already_done():
    program = Program()
    for _ in range(10):
        for _ in range(100):
            program.host(10 * US).kernel(2 * US)
        program.copy("DtoH", 4).sync()
    assert list(program.findings()) == ["launch-bound"]


def test_a_loop_of_items_is_not_small_copies():
    program = Program()
    for _ in range(200):
        program.host(30 * US).kernel(30 * US).copy("DtoH", 4).sync()
    assert list(program.findings()) == ["frequent-sync"]


def test_reads_cost_the_host_even_if_the_gpu_is_already_done():
    program = Program()
    for _ in range(200):
        program.host(60 * US).kernel(2 * US).host(10 * US).copy("DtoH", 4).sync()
    cost = program.findings()["frequent-sync"].cost_ns
    assert cost == pytest.approx(199 * (4 + 4 + 10 + 20) * US, rel=0.01)  # copy, wait, dispatch, return


@pytest.mark.parametrize(
    ("scope", "evidence", "advice"),
    [
        (None, "between the launches of line 2 and line 4 of Cell In[1]", "ahead of time"),
        ("tokenize", "was in tokenize", "ahead of time"),
        ("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", "DataLoader", "num_workers"),
    ],
)
def test_a_stall_says_what_the_host_did(scope, evidence, advice):
    program = Program().kernel(MS, stack=line(2))
    if scope:
        program.trace.scope(Kind.RANGE, "epoch", 0, 99 * MS)
        program.trace.scope(Kind.RANGE, scope, program.now, 50 * MS)
    finding = program.host(50 * MS).kernel(MS).findings()["idle-gap"]
    assert evidence in finding.message
    assert advice in finding.advice
    assert finding.range == ("epoch" if scope else "")


def test_a_stall_with_work_queued_is_not_blamed_on_the_host():
    program = Program().kernel(MS)
    program.free_at[7] += 50 * MS
    assert "already queued" in program.kernel(MS).findings()["idle-gap"].message


def test_loading_a_kernel_does_not_excuse_the_stall_before_it():
    program = Program().kernel(MS).host(200 * MS).kernel(MS, "new", call_ns=5 * MS)
    assert list(program.findings()) == ["idle-gap"]
    assert list(Program().kernel(MS).kernel(MS, "new", call_ns=50 * MS).findings()) == ["first-call"]


def test_building_a_graph_allocates_nothing():
    program = Program().kernel(MS).sync()
    for _ in range(10):
        program.call("cudaGraphAddMemAllocNode", 40 * US)
        program.call("cudaGraphAddMemFreeNode", 40 * US)
    assert not program.kernel(MS).findings()


def test_a_slow_poll_in_another_thread_is_not_start_up():
    program = Program().kernel(MS)
    program.trace.call("cudaEventQuery", program.now, 40 * MS, thread=2)
    assert list(program.host(50 * MS).kernel(MS).findings()) == ["idle-gap"]


@pytest.mark.parametrize(
    ("gpu", "name", "advice"),
    [
        (H100, SGEMM, "TF32"),
        (Gpu(0), "volta_sgemm_128x64_nn", "float16"),
        (Gpu(0, "Tesla P100", compute_capability=(6, 0)), "maxwell_sgemm_128x64_nn", None),
        (Gpu(0, "GeForce GTX 1660", compute_capability=(7, 5)), "volta_sgemm_128x64_nn", None),
        (H100, "void cutlass::Kernel<cutlass_80_tensorop_s1688gemm_128x64_16x6_tn_align4>()", None),
    ],
)
def test_tensor_cores_are_advised_only_where_they_exist(gpu, name, advice):
    found = Program(gpu).kernel(5 * MS, name).findings()
    assert advice in found["no-tensor-cores"].advice if advice else not found


@pytest.mark.parametrize(
    ("calls", "is_safe"),
    [
        ([("cudaDeviceSynchronize", -1)], True),
        ([("cuCtxSynchronize", -1)], True),
        ([("cudaEventSynchronize", -1)], True),
        ([("cudaEventQuery", -1)], True),
        ([("cuLaunchHostFunc", -1)], True),
        ([("cudaLaunchHostFunc_ptsz", 7)], True),
        ([("cuLaunchHostFunc", 8)], False),
        ([("cuStreamAddCallback", 7)], True),
        ([("cuStreamWriteValue32_v2", 7)], True),
        ([("cuStreamWaitValue32_v2", 7)], False),
        ([("cuEventRecord", 7)], False),
        ([("cudaEventRecordWithFlags", 7), ("cudaEventQuery", -1)], True),
        ([("cuEventRecord", 7), ("cuStreamWaitEvent", 8), ("cuLaunchHostFunc", 8)], True),
        ([("cudaStreamSynchronize", -1)], True),
        ([("cudaStreamSynchronize", 8)], False),
        ([("cudaStreamWaitEvent", 8)], False),
        ([("cudaStreamWaitEvent", 8), ("cudaStreamSynchronize", 8)], True),
        ([("cudaStreamWaitEvent", 9), ("cudaStreamSynchronize", 8)], False),
        ([("cudaStreamSynchronize", 8), ("cudaStreamWaitEvent", 8)], False),
    ],
)
def test_what_counts_as_a_wait_for_a_copy(calls, is_safe):
    program = Program().copy("DtoH", 1000)
    for name, stream in calls:
        program.call(name, stream=stream)
    assert list(program.findings()) == ([] if is_safe else ["unsynced-copy"])


@pytest.mark.parametrize(
    ("collector", "calls", "is_safe"),
    [
        ("native", ["cuStreamWaitEvent"], True),
        ("native", ["cuEventRecord", "cuStreamWaitEvent"], False),
        ("torch.profiler", ["cudaEventRecord"], True),
    ],
)
def test_a_trace_that_may_lack_the_wait_raises_no_alarm(collector, calls, is_safe):
    program = Program().copy("DtoH", 1000)
    for name in calls:
        program.call(name, stream=8)
    assert bool(program.findings(provenance=Provenance(collector))) != is_safe


@pytest.mark.parametrize(
    "name",
    [
        *(
            "cuEventRecordWithFlags",
            "cudaLaunchHostFunc",
            "cudaStreamAddCallback_ptsz",
            "cuStreamWaitValue64_v2",
        ),
        *("cuStreamWriteValue32", "cuStreamBatchMemOp", "cudaMemcpyBatchAsync", "cuMemcpy3DBatchAsync_v2"),
        *("cuMemcpyDtoD_v2", "cudaMemcpyPeer"),
    ],
)
def test_a_call_that_only_queues_is_neither_a_wait_nor_start_up(name):
    program = Program()
    for _ in range(10):
        program.kernel(MS).call(name, 3 * MS)
    assert list(program.findings()) == ["idle-gap"]


@pytest.mark.parametrize(("kernel", "host"), [(0, 5), (2, 10), (2, 40), (30, 5), (60, 8)])
@pytest.mark.parametrize("memory", ["Pinned", "Pageable"])
def test_a_loop_of_items_in_a_tenth_of_the_trace(kernel, host, memory):
    program = Program()
    for _ in range(200):
        if kernel:
            program.kernel(kernel * US)
        program.host(host * US).copy("DtoH", 4, memory).sync()
    assert list(program.kernel(9 * program.now).findings()) == ["frequent-sync"]


def test_one_read_in_each_of_many_steps_is_left_alone():
    program = Program()
    for _ in range(200):
        program.host(50 * US).kernel(3 * MS).copy("DtoH", 4).sync()
    assert not program.findings()


def test_a_later_blocking_copy_is_a_wait():
    assert not Program().copy("DtoH", 1000).copy("DtoH", 4, "Pageable").findings()


def test_no_verdict_on_what_was_not_recorded():
    assert not played(unsynced_copy).findings(provenance=Provenance(ends_early=True))
    assert not played(idle_gap).findings(provenance=Provenance(activities=("memcpy", "driver")))
    assert not played(small_grid, gpu=Gpu(0)).findings()


def test_the_line_is_the_innermost_that_holds_half_of_the_cost():
    program = Program()
    for turn in range(300):
        program.host(8 * US).kernel(2 * US, stack=line(9) + line(5) + line(20 + turn % 3))
    assert program.findings()["launch-bound"].line == 5


def test_the_range_is_the_innermost_that_holds_half_of_the_cost():
    program = Program()
    for turn in range(300):
        began = program.now
        program.host((90 if turn == 7 else 8) * US).kernel(2 * US)
        for name in [f"layer {turn % 3}", *["block", "block"] * (turn > 50), *["odd"] * 200 * (turn == 7)]:
            program.trace.scope(Kind.RANGE, name, began, program.now - began)
    program.trace.scope(Kind.RANGE, "epoch", 0, program.now)
    assert program.findings()["launch-bound"].range == "block"


def test_shares_have_the_headlines_base():
    early = played(idle_gap, pid=1).trace.events()
    late = Program(pid=2).host(60 * MS).kernel(20 * MS).trace.events()
    (finding,) = find(merge([early, late]))
    assert "36 ms (45% of the trace)" in finding.message


def test_figures_and_places_agree_in_every_public_trace(shared):
    paths = [*(shared / "traces").glob("*.gz"), *(shared / "traces").glob("*/*.gz")]
    assert len(paths) > 10
    for path in paths:
        trace = gp.load(path)
        span = trace.summary().span_ns
        for found in trace.findings():
            assert found.cost_ns <= span, path
            assert bool(found.line) == bool(found.file), path
            assert not re.search(r"line \d+\b(?! of | and line)", found.message), path
            replay = trace.what_if(found)
            assert found.cost_ns == replay.before_ns - replay.after_ns, path
            for time, share in re.findall(r"(\S+ \S+) \((\S+)% of the trace", found.message):
                assert float(share) == pytest.approx(100 * parse_duration(time) / span, abs=1), path


def test_the_worst_rank_is_named():
    ranks = [played(idle_gap, rank == 1, pid=rank, rank=rank).trace.events() for rank in range(3)]
    (finding,) = find(merge(ranks))
    assert finding.message.startswith("Rank 1: ")


def test_a_bug_is_not_crowded_out():
    costly = [Finding(f"rule {cost}", cost, "", "", 0, 1) for cost in range(7, 0, -1)]
    assert shortlist(costly) == costly[:5]
    bug = replace(costly[0], rule="unsynced-copy", cost_ns=0)
    assert shortlist([*costly, bug]) == [*costly[:4], bug]


@pytest.mark.parametrize("seed", range(25))
def test_any_part_of_any_program_can_be_judged(seed):
    chance, program = random.Random(seed), Program()
    for fault in chance.sample(FAULTS, 3):
        fault(program, True)
    events = program.trace.events()
    kinds = events.is_kind(*chance.sample([Kind.KERNEL, Kind.MEMCPY, Kind.RUNTIME], chance.randint(1, 3)))
    kept = [index for index in kinds.nonzero()[0] if chance.random() < 0.9]
    findings = find(events.take(kept))
    chance.shuffle(kept)
    assert [(found.rule, found.cost_ns) for found in find(events.take(kept))] == [
        (found.rule, found.cost_ns) for found in findings
    ]
    assert all(0 <= found.cost_ns <= events.end.max() for found in findings)
    assert findings == sorted(findings, key=lambda found: -found.cost_ns)


@pytest.mark.parametrize(
    ("name", "rules"),
    [
        ("a100_alexnet_cuda_sync", ["first-call"]),
        ("a100_cuda_graphs_nccl", ["idle-gap", "exposed-communication"]),
        ("a100_cupti_counters", []),
        ("b200_eager_stacks", ["launch-bound", "idle-gap"]),
        ("kineto_2021_01_bare_array", ["launch-bound", "no-tensor-cores"]),
        ("mi300_stacks_memory", ["first-call"]),
        ("old_tiny_inference", []),
    ],
)
def test_public_traces(shared, name, rules):
    assert [finding.rule for finding in gp.load(shared / "traces" / f"{name}.json.gz").findings()] == rules


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).with_name("recorded").iterdir()), ids=lambda path: path.name.split(".")[0]
)
def test_cells_recorded_on_a_gpu(path):
    """tests/gpu/analysis/test_rules_alone.py made these, on an H100 or an H200."""
    name = path.name.split(".")[0]
    assert [finding.rule for finding in gp.load(path).findings()] == ([] if "healthy" in name else [name])


def test_the_command(tmp_path, capsys):
    program = Program().kernel(5 * MS, "sgemm_\x1b[2J")
    faulty = gp.Trace(program.trace.events(warnings=("Cut off.",))).save(tmp_path / "faulty.json")
    assert main(["findings", faulty, "--json"]) == 0
    output = capsys.readouterr()
    (finding,) = json.loads(output.out)
    assert (finding["rule"], finding["line"]) == ("no-tensor-cores", 4)
    assert finding["cost_ns"] == pytest.approx(5 * MS * 6 / 7, rel=0.01)
    assert "Cut off." in output.err

    main(["findings", faulty])
    text = capsys.readouterr().out
    assert text.startswith("no-tensor-cores, about 4.28 ms\n")
    assert "\x1b" not in text

    main(["findings", gp.Trace(Program().kernel(5 * MS).trace.events()).save(tmp_path / "sound.json")])
    assert capsys.readouterr().out == "No findings.\n"
