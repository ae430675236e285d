"""A real GPU's raw recording, through the real decoder. tests/gpu/test_tour.py makes it."""

import gzip
from pathlib import Path

import pytest

import gpuprof_ext as gp
from gpuprof_ext.capture.decode.raw import Stream, read_file
from gpuprof_ext.capture.decode.recording import decode, read_recording
from gpuprof_ext.model.events import Kind
from tests.support import perfetto
from tests.support.traces import line_holding


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    path = tmp_path_factory.mktemp("replay") / "hopper.raw"
    path.write_bytes(gzip.decompress((Path(__file__).with_name("recordings") / "hopper.raw.gz").read_bytes()))
    return path


@pytest.fixture(scope="module")
def trace(recording):
    return gp.Trace(read_recording(recording))


def test_counts_names_and_shapes(trace):
    summary, events = trace.summary(), trace._events
    assert (summary.kernels, summary.memcpys, summary.memcpy_bytes, summary.warnings) == (110, 3, 28_000, [])
    (add,) = [row for row in trace.kernels() if row.count == 100]
    assert add.name.startswith(
        "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctorOnSelf_add"
    )
    adds = events.name == events.names.index(add.name)
    assert events.detail_of("block", adds).tolist() == [[128, 1, 1]] * 100
    assert (events.start[adds] > events.start[events.launch[adds]]).all()
    assert (events.detail_of("graph", events.is_kind(Kind.KERNEL)) > 0).sum() == 2
    assert events.processes[0].gpus[0].compute_capability == (9, 0)


def test_lines_ranges_and_operators(trace):
    assert line_holding(trace, "x.add_(1)").kernels == 100
    assert line_holding(trace, "graph.replay()").kernels == 2
    assert line_holding(trace, "loss.backward()").kernels > 1
    assert all(row.line for row in trace.lines())
    assert [(row.name, row.memcpy_bytes) for row in trace.ranges()] == [("copies", 28_000)]
    assert ("aten::add_", "[[256], [], []]", 100) in [
        (row.name, row.shapes, row.count) for row in trace.operators()
    ]


def test_export_in_perfetto(trace, tmp_path):
    found = perfetto.imported(trace.save(tmp_path / "run.json.gz"))
    assert (found["kernels"], found["flows"], found["errors"]) == (110, 113, {})


@pytest.mark.parametrize("stamp", ["zero", "the window's beginning", "another clock"])
def test_records_with_impossible_times_are_counted_and_left_out(recording, stamp):
    raw = read_file(recording)
    kernels, opened = raw.records(Stream.KERNELS).copy(), int(raw.records(Stream.STATUS)["opened"][0])
    last = kernels["correlation_id"].argmax()
    start = {"zero": 0, "the window's beginning": opened, "another clock": 2**61}[stamp]
    kernels["start"][last], kernels["end"][last] = start, start and start + 1000
    raw.streams[Stream.KERNELS] = kernels.tobytes()
    summary = gp.Trace(decode(raw)).summary()
    assert (summary.kernels, summary.warnings) == (109, ["Left out for lack of a time: 1 GPU event."])
