"""Every public trace and odd file gives its known answer, before and after conversion, and in Perfetto."""

import gzip
import json

import pytest

import gpuprof_ext as gp
from gpuprof_ext.cli import main
from gpuprof_ext.model.events import GPU_KINDS, Kind
from tests.conftest import SHARED
from tests.support.chrome import names
from tests.support.perfetto import imported
from tests.support.resolved import resolved


def answers(folder):
    file = SHARED / folder / "answers.json"
    return json.loads(file.read_text()) if file.exists() else {}


def cases(known):
    absent = pytest.param(None, marks=pytest.mark.skip(reason="the public traces are not in ../shared"))
    return list(known) or [absent]


TRACES = {name: answer for name, answer in answers("traces").items() if name.endswith(".gz")}
ODD = answers("odd").get("files", {})
FIELDS = (
    "kernels memcpys memsets runtime_calls kernel_ns busy_ns span_ns memcpy_bytes streams comm_ns overlap_ns"
)


def check_conversion(trace, path):
    again = gp.load(trace.save(path))
    assert again.summary() == trace.summary()
    assert resolved(again._events) == resolved(trace._events)


def check_in_perfetto(trace, path):
    events, summary, seen = trace._events, trace.summary(), imported(path)
    assert seen["errors"] == {}
    assert (seen["slices"], seen["kernels"], seen["kernel_ns"]) == (
        len(events),
        summary.kernels,
        summary.kernel_ns,
    )
    assert seen["flows"] == (events.is_kind(*GPU_KINDS) & (events.launch >= 0)).sum()
    assert seen["tracks"] >= len(set(events.lane.tolist()))
    assert seen["samples"] == sum(len(counter.time) for counter in events.counters)


@pytest.mark.parametrize("name", cases(TRACES))
def test_a_public_trace(shared, tmp_path, name):
    answer, trace = TRACES[name], gp.load(shared / "traces" / name)
    expected = {field: answer[field] for field in FIELDS.split()}
    summary = vars(trace.summary())
    if name.startswith("b200"):
        # The answer counts NCCL only, and not this trace's 2.1 ms of multimem_all_reduce.
        assert 2_000_000 < summary["comm_ns"] - expected.pop("comm_ns") < 2_200_000
        del expected["overlap_ns"]
    assert {field: summary[field] for field in expected} == expected
    assert summary["memcpys_without_bytes"] == answer["memcpys_without_bytes"]
    assert trace._events.processes[0].rank == answer["rank"]
    assert bool(summary["warnings"]) == ("cupti_counters" in name)
    top = [{"name": row.name, "count": row.count, "total_ns": row.total_ns} for row in trace.kernels()[:1]]
    assert top == ([answer["top_kernel"]] if answer["top_kernel"] else [])
    check_conversion(trace, tmp_path / "out.json.gz")
    if "worker" not in name or "worker3" in name:
        check_in_perfetto(trace, tmp_path / "out.json.gz")


@pytest.mark.parametrize("name", cases(ODD))
def test_an_odd_file(shared, tmp_path, capsys, name):
    answer, path = ODD[name], shared / "odd" / name
    status = main(["summary", str(path), "--json"])
    printed = capsys.readouterr()
    if answer["summary"] is None:
        assert (status, printed.out) == (2, "")
        assert name in printed.err
        assert any(
            cause in printed.err and cause in answer["note"] for cause in ("is empty", "web page", "JSON")
        )
        return
    summary = json.loads(printed.out)
    assert {field: summary[field] for field in answer["summary"]} == answer["summary"]
    assert answer["warns"] in (None, bool(summary["warnings"]))
    trace = gp.load(path)
    check_conversion(trace, tmp_path / "out.json.gz")
    json.loads(gzip.decompress((tmp_path / "out.json.gz").read_bytes()), parse_constant=pytest.fail)
    if name.startswith(("overlap", "wide", "control", "nanoseconds")):
        check_in_perfetto(trace, tmp_path / "out.json.gz")


def test_memory_events_become_counters(shared):
    path = shared / "traces/mi300_stacks_memory.json.gz"
    listed = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    on_gpu = [each["args"] for each in listed if each["name"] == "[memory]" and each["args"]["Device Type"]]
    counters = {counter.name: counter for counter in gp.load(path)._events.counters}
    assert sorted(counters["allocated"].value) == sorted(args["Total Allocated"] for args in on_gpu)
    assert counters["reserved"].value.max() == max(args["Total Reserved"] for args in on_gpu)


def test_stacks_give_every_kernel_a_line_of_the_users_file(shared):
    trace = gp.load(shared / "traces/mi300_stacks_memory.json.gz")
    assert sum(row.kernels for row in trace.lines() if row.file == "test_perf_model.py") == 168


def test_a_trace_from_2021_has_steps_shapes_and_grids(shared):
    events = gp.load(shared / "traces/kineto_2021_01_bare_array.json.gz")._events
    assert names(events, Kind.STEP)[:2] == ["ProfilerStep#5", "ProfilerStep#6"]
    assert {"Input Dims": [[1], []], "Input type": []} in events.arg_sets
    assert (events.detail_of("grid", events.kind == Kind.KERNEL) > 0).all()
    assert {(lane.device, lane.id) for lane in events.lanes if lane.device is not None} == {(0, 7)}


def test_collectives_keep_their_metadata(shared):
    events = gp.load(shared / "traces/a100_nccl_metadata.json.gz")._events
    args = [events.arg_sets[index] for index in events.args[events.kind == Kind.KERNEL]]
    reductions = [each for each in args if each.get("Collective name") == "allreduce"]
    assert len(reductions) == 15
    assert {(each["Group size"], each["Process Group Name"]) for each in reductions} == {(2, "0")}


def test_sync_records_tell_their_calls_the_stream(shared):
    events = gp.load(shared / "traces/a100_alexnet_cuda_sync.json.gz")._events
    [sync] = ((events.kind == Kind.SYNC) & (events.correlation == 5170)).nonzero()[0]
    assert events.arg_sets[events.args[sync]]["wait_on_stream"] == 7
    assert events.details["stream"][events.detail[events.launch[sync]]] == 20
