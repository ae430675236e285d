"""Folders as servers and schedules leave them, and as users pack them."""

import shutil

import pytest

import gpuprof_ext as gp
from gpuprof_ext.formats.files import storage
from tests.support.chrome import document, event, kernel, launch


def work(count, at=0, pid=100):
    return [
        each
        for n in range(count)
        for each in (launch(at + 10 * n, n + 1, pid=pid), kernel(at + 10 * n + 3, correlation=n + 1))
    ]


def put(path, events, rank=None, world=None, host="node"):
    header = {} if rank is None else {"distributedInfo": {"rank": rank, "world_size": world}}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(document(*events, **header, **({"host_name": host} if host else {})))


def kernels(source):
    return {row.rank: row.kernels for row in gp.load(source).ranks()}


@pytest.mark.parametrize(("packing", "scheme"), [("zip", "zip"), ("tar", "tar"), ("gztar", "tar")])
def test_ranks_in_an_archive(tmp_path, packing, scheme):
    for rank in range(2):
        put(tmp_path / f"job/run/traces/node{rank}/rank{rank}.json", work(rank + 1))
    put(tmp_path / "job/run/.ipynb_checkpoints/rank7.json", work(9))
    (tmp_path / "job/run/README").write_text("notes")
    archive = shutil.make_archive(tmp_path / "packed", packing, tmp_path / "job", "run")
    for inner in ("", "run", "run/traces/", "run/traces/*/rank*.json"):
        assert kernels(f"{scheme}://{inner}::{archive}") == {0: 1, 1: 2}
    assert kernels(archive) == kernels(tmp_path / "job") == {0: 1, 1: 2}
    assert gp.load(archive).timeline(1).summary().kernels == 2
    assert gp.load(f"{scheme}://run/traces/node1/rank{{rank}}.json::{archive}").summary().kernels == 2


def test_an_archive_of_the_current_folder_and_a_damaged_one(tmp_path):
    put(tmp_path / "job/rank0.json", work(3))
    assert kernels(shutil.make_archive(tmp_path / "dot", "gztar", tmp_path / "job")) == {0: 3}
    (tmp_path / "bad.zip").write_text("not an archive")
    with pytest.raises(gp.GpuprofError, match=r"bad\.zip"):
        gp.load(tmp_path / "bad.zip")


@pytest.mark.parametrize(
    ("folder", "inner", "name", "file"),
    [
        ("sftp://me@data:22/data/", "/data", "/data/0.json", "sftp://me@data:22/data/0.json"),
        ("ftp://host", "/", "/0.json", "ftp://host/0.json"),
        ("simplecache::s3://b/run", "b/run", "b/run/0.json", "simplecache::s3://b/run/0.json"),
        ("zip://::s3://b/a.zip", "", "t/0.json", "zip://t/0.json::s3://b/a.zip"),
    ],
)
def test_a_listed_file_keeps_the_rest_of_its_url(folder, inner, name, file):
    assert storage.beside(folder, inner, name) == file


@pytest.mark.parametrize(
    ("name", "inherited"), [("worker-1_7.async_llm.9", None), ("worker-1_7.9", None), ("loader", 0)]
)
def test_a_process_without_gpu_work_hides_no_rank(tmp_path, name, inherited):
    for rank in (0, 2):
        put(tmp_path / f"dp0_pp0_tp{rank}_rank{rank}.5.pt.trace.json", work(2, pid=rank + 10), rank, 4)
    put(tmp_path / f"{name}.pt.trace.json", [event("cpu_op", "add", 5, 1, pid=7)], inherited, 4, "worker-1")
    job = gp.load(tmp_path)
    assert ([row.kernels for row in job.ranks()], job.missing) == ([2, 2], [1, 3])
    assert any(name in text and "no GPU work" in text for text in job.warnings)


def test_a_rank_without_gpu_work_stays_and_a_stranger_takes_no_missing_number(tmp_path):
    put(tmp_path / "a.json", work(2), 0, 3)
    put(tmp_path / "b.json", [event("cpu_op", "add", 5, 1, pid=7)], 1, 3)
    put(tmp_path / "c.json", work(5, pid=8))
    assert (kernels(tmp_path), gp.load(tmp_path).missing) == ({0: 2, 1: 0, 3: 5}, [2])


@pytest.mark.parametrize("name", ["merged-1.trace.json", "a.json"])
def test_a_merged_file_does_not_stand_in_for_a_rank(tmp_path, name):
    put(tmp_path / name, work(2, pid="[TP00] 10") + work(3, pid="[TP01] 11"), 0, 2)
    assert "merges several processes" in " ".join(gp.load(tmp_path).warnings)
    put(tmp_path / "1-TP-1.trace.json", work(3, pid=11), 1, 2)
    assert (kernels(tmp_path), gp.load(tmp_path).missing) == ({1: 3}, [0])


@pytest.mark.parametrize("name", ["1-TP-{0}-DP-{1}", "dp{1}_pp0_tp{0}_rank{0}.1.pt", "1-TP-{0}-PP-{1}"])
def test_replicas_and_stages_that_count_from_zero(tmp_path, name):
    for rank in range(4):
        put(tmp_path / f"{name.format(rank % 2, rank // 2)}.trace.json", work(rank + 1, pid=10 + rank))
    assert kernels(tmp_path) == {0: 1, 1: 2, 2: 3, 3: 4}


@pytest.mark.parametrize("named", [True, False])
def test_windows_add_up_by_host_and_pid(tmp_path, named):
    for number, (host, pid) in enumerate([("a", 10), ("a", 11), ("b", 10)]):
        for window in range(2):
            events = work(number + 1, at=1000 * (2 * number + window), pid=pid)
            put(tmp_path / f"{host}_{pid}.{window}.pt.trace.json", events, host=named and host)
    shutil.copy(tmp_path / "a_10.0.pt.trace.json", tmp_path / "a_10.0.pt.trace (1).json")
    assert kernels(tmp_path) == {0: 2, 1: 4, 2: 6}


@pytest.mark.parametrize(
    ("name", "late_in", "operation"),
    [
        ("ncclDevKernel_Generic_4(Args)", ["_reduce_scatter_base"] * 2, "ReduceScatter"),
        ("ncclKernel_SendRecv_RING_SIMPLE_Sum_int8_t(Args)", ["all_to_allv"] * 2, "AllToAll"),
        ("rccl_main_kernel(Args)", ["send", "recv"], "SendRecv"),
    ],
)
def test_a_generic_kernel_takes_torchs_name(tmp_path, name, late_in, operation):
    for rank in range(2):
        events = [
            kernel(1000 * step + start, end - start, name, **{"Collective name": collective})
            for step in range(5)
            for start, end, collective in ((1, 50, "broadcast"), (100 + 400 * rank, 600, late_in[rank]))
        ]
        put(tmp_path / f"{rank}.json", events)
    assert [(r.rank, r.operation, r.caused_wait_ns) for r in gp.load(tmp_path).stragglers()] == [
        (1, operation, 2_000_000)
    ]
