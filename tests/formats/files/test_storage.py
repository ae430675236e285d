import errno
import os
import socket
import tempfile
import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import gpuprof_ext as gp
from gpuprof_ext import formats
from gpuprof_ext.formats.export import writer
from gpuprof_ext.model.combine import merge
from gpuprof_ext.model.errors import TraceFileError
from gpuprof_ext.model.provenance import Process
from tests.support.chrome import document, kernel


class FlakyFileSystem(MemoryFileSystem):
    protocol = "flaky"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("flaky://"))

    def put_file(self, local, remote, **options):
        self.pipe_file(remote, b"half")
        raise RuntimeError("the connection was reset")


@pytest.fixture
def events(read):
    return read(document(kernel(1000), kernel(1010)))


@pytest.fixture
def memory(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    fsspec.register_implementation("flaky", FlakyFileSystem, clobber=True)
    yield MemoryFileSystem()
    MemoryFileSystem.store.clear()


def test_a_url_can_be_saved_and_loaded(events, memory, tmp_path):
    url = gp.Trace(events).save("memory://traces/run.json.gz")
    assert gp.load(url).summary().kernels == 2
    assert memory.find("/") == ["/traces/run.json.gz"]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("folder", ["memory://job", "local"])
def test_names_take_rank_pid_and_host(events, memory, tmp_path, folder):
    pattern = f"{tmp_path if folder == 'local' else folder}/[{{host}}]-{{pid}}-{{rank}}.json"
    for rank in (2, 10):
        path = formats.save(replace(events, processes=(Process(40 + rank, "../node", rank=rank),)), pattern)
        assert path.endswith(f"/[_._node]-{40 + rank}-{rank}.json")
    assert [process.rank for process in formats.read(pattern).processes] == [2, 10]
    with pytest.raises(TraceFileError, match="no file has such a name"):
        formats.read(pattern + ".gz")


def test_each_name_of_several_processes_gets_a_file(events, tmp_path):
    hosts = ("a", "a", "b")
    job = merge(
        [replace(events, processes=(Process(1, host, rank=rank),)) for rank, host in enumerate(hosts)]
    )
    pattern = formats.save(job, tmp_path / "{host}.json")
    assert {file.name: len(formats.read(file)) for file in tmp_path.iterdir()} == {"a.json": 4, "b.json": 2}
    assert formats.read(pattern).processes == job.processes


def test_what_the_trace_does_not_know_comes_from_this_process(events, tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "5")
    path = formats.save(events, tmp_path / "{rank}_{pid}_{host}_{other}.json")
    assert Path(path).name == f"5_{os.getpid()}_{socket.gethostname()}_{{other}}.json"


def test_a_failed_upload_keeps_and_names_the_local_file(events, memory):
    memory.pipe_file("/run.json.gz", b"older")
    with pytest.raises(TraceFileError, match=r"flaky://run\.json\.gz: the connection was reset") as failure:
        formats.save(events, "flaky://run.json.gz")
    assert gp.load(str(failure.value).split("kept at ")[1]).summary().kernels == 2
    assert memory.cat("/", recursive=True, on_error="omit") == {"/run.json.gz": b"older"}


@pytest.mark.parametrize(
    ("error", "raised"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), TraceFileError),
        (KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
@pytest.mark.parametrize("url", [False, True])
def test_a_failure_midway_leaves_only_the_older_file(
    events, memory, tmp_path, monkeypatch, error, raised, url
):
    def failing(*_):
        yield b"more"
        raise error

    older = tmp_path / "run.json"
    older.write_text("older")
    monkeypatch.setattr(writer, "_counters", failing)
    with pytest.raises(raised):
        formats.save(events, "memory://run.json" if url else older)
    assert (list(tmp_path.iterdir()), older.read_text(), memory.find("/")) == ([older], "older", [])


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("missing/run.json.gz", "does not exist"),
        ("folder.json", "is a folder"),
        ("train.py", "must end in"),
        ("", "must end in"),
        ("x" * 300 + ".json", "too long"),
        ("a\0b.json", "not a file name"),
        ("nosuchstore://bucket/run.json", "Protocol not known"),
    ],
)
def test_a_bad_path_is_refused_beforehand(events, tmp_path, monkeypatch, path, cause):
    monkeypatch.chdir(tmp_path)
    os.mkdir("folder.json")
    for attempt in (formats.check_writable, lambda path: formats.save(events, path)):
        with pytest.raises(TraceFileError, match=cause):
            attempt(path)
    assert os.listdir() == ["folder.json"]


@pytest.mark.skipif(not os.path.isdir("/proc/self"), reason="needs a folder that even root cannot write to")
def test_a_read_only_folder_is_refused_beforehand():
    with pytest.raises(TraceFileError, match=r"Cannot write /proc/run\.json"):
        formats.check_writable("/proc/run.json")


def test_checking_a_good_path_leaves_nothing(tmp_path):
    for name in ("run.json.gz", "run.html", "run_{rank}.json"):
        formats.check_writable(tmp_path / name)
    assert list(tmp_path.iterdir()) == []


def test_saving_follows_a_link_and_keeps_the_files_mode(events, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    target = tmp_path / "private.json"
    target.touch(0o600)
    (tmp_path / "latest.json").symlink_to(target)
    formats.save(events, "~/latest.json")
    assert (len(formats.read(f"file://{target}")), target.stat().st_mode & 0o777) == (2, 0o600)


@pytest.mark.parametrize("path", ["absent.json", "memory://absent.json"])
def test_a_missing_file_is_named(path):
    with pytest.raises(TraceFileError, match=rf"(?i)Cannot read {path}: no such file"):
        gp.load(path)


def test_a_folder_is_referred_to_the_ranks_command(tmp_path):
    with pytest.raises(TraceFileError, match=r"is a folder.*gpuprof ranks"):
        formats.read(tmp_path)


@pytest.mark.parametrize("name", ["large.json", "large.json.gz"])
def test_a_large_trace_comes_from_a_server_without_ranges(name, events, tmp_path, monkeypatch):
    pytest.importorskip("aiohttp")
    monkeypatch.setenv("no_proxy", "*")
    # More than one of fsspec's blocks of 5 MiB, also when it is packed.
    noise = replace(
        events, arg_sets=({}, {"noise": os.urandom(7 * 2**20).hex(" ", 4)}), args=events.args * 0 + 1
    )
    gp.Trace(noise.take([0])).save(tmp_path / name)
    assert (tmp_path / name).stat().st_size > 6 * 2**20
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}"
            assert gp.load(f"{url}/{name}").summary() == gp.load(tmp_path / name).summary()
            with pytest.raises(TraceFileError, match=r"missing\.json"):
                gp.load(f"{url}/missing.json")
        finally:
            server.shutdown()
