"""A trace that JAX recorded on an H100, running the program in tests/gpu/test_formats.py."""

import gzip
from pathlib import Path

import pytest

import gpuprof_ext as gp
from gpuprof_ext.model.calls import blocking_calls
from gpuprof_ext.model.events import Kind
from tests.support.chrome import document, names
from tests.support.perfetto import imported
from tests.support.resolved import resolved

RECORDING = Path(__file__).with_name("jax.trace.json.gz")


def test_kernels_copies_launches_and_steps_are_read():
    trace = gp.load(RECORDING)
    summary = trace.summary()
    assert (summary.kernels, summary.kernel_ns, summary.runtime_calls, summary.warnings) == (
        9,
        28_544,
        15,
        [],
    )
    assert [(row.direction, row.bytes) for row in trace.copies()] == [("HtoD", 3 * 2**20), ("DtoH", 3 * 2048)]
    assert [row.kernels for row in trace.steps()] == [3, 3, 3]
    product = trace.to_pandas().query("kind == 'kernel'").iloc[0]
    assert product[["name", "device", "stream"]].tolist() == ["gemm_fusion_dot", 0, 14]
    assert (product[["grid_x", "block_x", "registers", "shared_bytes"]] > 0).all()
    assert trace._events.losses.without_launch == 0


def test_its_async_copies_are_neither_waits_nor_bugs():
    trace = gp.load(RECORDING)
    assert not blocking_calls(trace._events).any()
    assert "unsynced-copy" not in [finding.rule for finding in trace.findings()]


def test_it_converts_for_perfetto(tmp_path):
    trace = gp.load(RECORDING)
    path = trace.save(tmp_path / "jax.json.gz")
    seen = imported(path)
    assert (seen["kernels"], seen["flows"], seen["errors"]) == (9, 15, {})
    assert resolved(gp.load(path)._events) == resolved(trace._events)


@pytest.mark.parametrize("name", [b"/device:GPU:0", b"Stream #14"])
def test_a_renamed_track_does_not_pass_for_an_idle_gpu(read, name):
    events = read(gzip.decompress(RECORDING.read_bytes()).replace(name, b"rank 0"))
    assert "kernels are not counted" in events.warnings[-1]


def test_derived_lines_are_not_counted_as_work(read):
    def named(what, tid, name):
        return {"ph": "M", "name": what, "pid": 2, "tid": tid, "args": {"name": name}}

    def ran(name, tid, **args):
        return {"ph": "X", "name": name, "pid": 2, "tid": tid, "ts": 5, "dur": 2, "args": args}

    events = read(
        document(
            ran("fusion", 13),
            ran("Memset 0", 13, memset_details="kind:device num_bytes:64 async:1"),
            ran("jit_step", 99),
            named("process_name", 0, "/device:GPU:1"),
            named("thread_name", 13, "Stream #13(Compute)"),
            named("thread_name", 99, "XLA Modules"),
        )
    )
    assert events.kind.tolist() == [Kind.KERNEL, Kind.MEMSET, Kind.GPU_RANGE]
    assert (names(events)[1], events.detail_of("bytes")[1]) == ("Memset (Device)", 64)
    assert {events.lanes[lane].device for lane in events.lane} == {1}
