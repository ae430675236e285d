import gzip
import re
import sqlite3
from contextlib import closing

import fsspec
import pytest

import gpuprof_ext as gp
from gpuprof_ext.formats import read, registry
from gpuprof_ext.formats.files import limits
from gpuprof_ext.model.builder import Builder
from gpuprof_ext.model.errors import TraceFileError
from gpuprof_ext.model.events import Kind, Lane


def read_database(source):
    with source.local_path() as path, closing(sqlite3.connect(path)) as database:
        start, end, kind, correlation = zip(*database.execute("select * from events"), strict=True)
    builder = Builder()
    lane = builder.lanes(Lane(0, 0 if each == Kind.KERNEL else None, 7) for each in kind)
    name = builder.names(["https://me:pw@example.org"], lane * 0)
    builder.add(start=start, end=end, kind=kind, correlation=correlation, lane=lane, name=name)
    return builder.finish()


@pytest.fixture
def database(tmp_path, monkeypatch):
    line = registry.Format(".sqlite", re.compile(b"SQLite format").match, read_database)
    monkeypatch.setattr(registry, "FORMATS", [line, *registry.FORMATS])
    rows = [
        (0, 9, Kind.RANGE, -1),
        (1, 2, Kind.RUNTIME, 1),
        (5, 20, Kind.KERNEL, 1),
        (30, 40, Kind.KERNEL, 2),
    ]
    with closing(sqlite3.connect(tmp_path / "plain")) as database, database:
        database.execute("create table events (a, b, c, d)")
        database.executemany("insert into events values (?, ?, ?, ?)", rows)
    (tmp_path / "packed").write_bytes(gzip.compress((tmp_path / "plain").read_bytes()))
    memory = fsspec.filesystem("memory")
    memory.pipe("/registry/packed", (tmp_path / "packed").read_bytes())
    yield tmp_path
    memory.rm("/registry/packed")


@pytest.mark.parametrize("name", ["plain", "packed", "memory://registry/packed"])
def test_a_new_format_is_unpacked_fetched_and_finished(database, name):
    events = read(name if "://" in name else database / name)
    assert gp.Trace(events).summary().kernels == 2
    assert events.duration[events.kind == Kind.GPU_RANGE].tolist() == [15]
    assert (events.losses.without_launch, events.names) == (1, ("https://***@example.org",))


def test_a_new_format_has_the_limits(database, monkeypatch):
    monkeypatch.setattr(limits, "UNPACKED_BYTES", 1000)
    with pytest.raises(TraceFileError, match="packed: it unpacks to more than"):
        read(database / "packed")
