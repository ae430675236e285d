"""Nsight Systems' exports: a public one, and an invented one with what real ones hold besides."""

import gzip
import os
import sqlite3
from contextlib import closing

import pytest

import gpuprof_ext as gp
from gpuprof_ext.model.events import Kind
from tests.support.perfetto import imported

SECRET = "hunter2-0123456789"
STRINGS = ["gemm(float*)", "cudaLaunchKernel_v7000", "cudaMemcpyAsync_v3020", "cudaStreamSynchronize_v3020"]
STRINGS += [f"python train.py --password {SECRET}"]
MS = 10**6


def tables(pid):
    process, thread = pid << 24, pid << 24 | pid
    where = {"globalPid": process, "deviceId": 0, "streamId": 7}
    grid = {f"{part}{axis}": 200 if axis == "X" else 1 for part in ("grid", "block") for axis in "XYZ"}
    for step in range(3):
        at, id = 20 * MS * step, 3 * step
        for call, (start, end) in enumerate([(0, 5000), (6000, 9000), (10_000, 4 * MS)], 1):
            times = {"start": at + start, "end": at + end, "correlationId": id + call}
            yield "CUPTI_ACTIVITY_KIND_RUNTIME", times | {"globalTid": thread, "nameId": call}
        times = {"start": at + 8000, "end": at + 3 * MS + 8000, "correlationId": id + 1}
        yield "CUPTI_ACTIVITY_KIND_KERNEL", times | where | grid | {"demangledName": 0}
        times = {"start": at + 3 * MS + 9000, "end": at + 4 * MS - 2000, "correlationId": id + 2}
        route = {"bytes": 1000, "copyKind": 2, "srcKind": 2, "dstKind": 1}
        yield "CUPTI_ACTIVITY_KIND_MEMCPY", times | where | route
        times = {"start": at, "end": at + 5500}
        yield "NVTX_EVENTS", times | {"globalTid": thread, "eventType": 59, "text": "forward"}
    yield "ThreadNames", {"globalTid": thread, "nameId": 4}
    yield "PROCESSES", {"globalPid": process, "pid": pid, "name": STRINGS[4]}


@pytest.fixture
def export(tmp_path):
    rows = [("StringIds", {"id": id, "value": text}) for id, text in enumerate(STRINGS)]
    rows += [*tables(41), *tables(42), ("TARGET_INFO_SYSTEM_ENV", {"name": "Hostname", "value": SECRET})]
    rows += [("META_DATA_CAPTURE", {"name": "PROCESS_0:ENVIRONMENT_VARIABLE", "value": f"TOKEN={SECRET}"})]
    with closing(sqlite3.connect(path := tmp_path / "report.sqlite")) as database, database:
        for table, row in rows:
            database.execute(f"create table if not exists {table} ({', '.join(row)})")
            database.execute(f"insert into {table} values ({', '.join('?' * len(row))})", [*row.values()])
    return path


def test_the_public_export(shared, tmp_path):
    trace = gp.load(shared / "formats" / "h100_two_gpus.sqlite.gz")
    found = trace.summary()
    assert (found.kernels, found.kernel_ns, found.memsets) == (3442, 44_829_522, 22)
    assert (found.memcpys, found.memcpy_bytes) == (904, 110_318_980_178)
    assert [(row.pid, row.device) for row in found.devices] == [(111, 0), (112, 1)]
    assert trace.operators()[0].name == "aten::copy_"
    path = trace.save(tmp_path / "trace.json.gz")
    assert gp.load(path).summary() == found
    in_perfetto = imported(path)
    assert (in_perfetto["kernel_ns"], in_perfetto["errors"]) == (found.kernel_ns, {})


def test_tables_findings_and_replay(export):
    trace = gp.load(export)
    assert [(row.name, row.count, row.total_ns) for row in trace.kernels()] == [("gemm(float*)", 6, 18 * MS)]
    assert [(row.direction, row.destination, row.bytes) for row in trace.copies()] == [
        ("DtoH", "Pinned", 6000)
    ]
    assert [(row.name, row.gpu_ns) for row in trace.ranges()] == [("forward", 18 * MS)]
    assert [row.pid for row in trace.summary().devices] == [41, 42]
    assert trace._events.is_kind(Kind.RUNTIME).sum() == 18
    (finding,) = trace.findings()
    assert finding.rule == "idle-gap"
    assert trace.what_if(finding).after_ns == pytest.approx(12 * MS, rel=0.01)


def test_no_environment_or_command_gets_out(export, tmp_path):
    trace = gp.load(export)
    assert SECRET not in repr(vars(trace._events))
    with gzip.open(trace.save(tmp_path / "out.json.gz"), "rt") as file:
        assert SECRET not in file.read()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda content: content[: len(content) // 2], "cut off or damaged"),
        (lambda content: content[:-100], "cut off or damaged"),
        (lambda content: content.replace(b"StringIds", b"Customers"), "not an export of Nsight Systems"),
    ],
)
def test_a_spoilt_export_is_refused(export, spoil, message):
    export.write_bytes(spoil(export.read_bytes()))
    with pytest.raises(gp.GpuprofError, match=message):
        gp.load(export)


@pytest.mark.skipif(os.name == "nt", reason="the stand-in for nsys is a shell script")
def test_a_report_goes_through_nsys(export, tmp_path, monkeypatch):
    report, nsys = tmp_path / "my run.nsys-rep", tmp_path / "bin" / "nsys"
    report.write_bytes(b"NVIDIA Tegra Profiler Report\0" + bytes(100))
    nsys.parent.mkdir()
    monkeypatch.setenv("PATH", str(nsys.parent))
    with pytest.raises(gp.GpuprofError, match=r"`nsys export --type sqlite --output '.*my run.sqlite' '.*`"):
        gp.load(report)
    nsys.write_text(f'#!/bin/sh\n[ "$1" = export ] && [ -f "$6" ] && /bin/cp {export} "$5"')
    nsys.chmod(0o755)
    assert gp.load(report).summary() == gp.load(export).summary()
    nsys.write_text("#!/bin/sh\necho made by a newer version >&2; exit 1")
    with pytest.raises(gp.GpuprofError, match="failed: made by a newer version"):
        gp.load(report)
