import subprocess
import sys

import pytest
from isal import igzip

from gpuprof_ext.formats import export_bytes
from gpuprof_ext.formats.files import limits, progress
from gpuprof_ext.model.errors import TraceFileError
from tests.support.chrome import document, kernel

UNDER_A_CAP = """
import resource, sys
from gpuprof_ext import cli
from gpuprof_ext import formats
from gpuprof_ext.api import trace
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 400 * 2**20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
sys.setrecursionlimit(10**7)
for path in sys.argv[1:]:
    assert cli.main(["summary", path]) == 2
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_bombs_are_refused_under_a_memory_cap(tmp_path):
    start = b'{"traceEvents": ['
    files = {
        "spaces.gz": (igzip.compress(start) + igzip.compress(b" " * 2**24) * 2000, "times its size"),
        "events.gz": (igzip.compress(start) + igzip.compress(b"{}," * 2**20) * 9000, "times its size"),
        "noise.json": (start + b'{"a"},' * 10**5, "most of it is damaged"),
        "deep.json": (start + b'{"args": {"a": ' + b"[" * 10**6 + b"}, {}]}", "nested"),
        "endless.json": (start + b'{"name": "' + b"x" * (limits.VALUE_BYTES + 2**20), "in a row"),
        "huge.json": (start, "more than 32 GiB"),
    }
    for name, (content, _) in files.items():
        (tmp_path / name).write_bytes(content)
    with open(tmp_path / "huge.json", "ab") as sparse:
        sparse.truncate(limits.UNPACKED_BYTES + 1)
    run = subprocess.run(
        [sys.executable, "-c", UNDER_A_CAP, *files], cwd=tmp_path, capture_output=True, text=True
    )
    (tmp_path / "huge.json").unlink()
    assert run.returncode == 0, run.stderr
    for line, (name, (_, cause)) in zip(run.stderr.splitlines(), files.items(), strict=True):
        assert name in line
        assert cause in line


@pytest.mark.timeout(60)
@pytest.mark.parametrize("filler", [b" ", b",", b'"', b"\\", b"}", b"]", b":", b'"name": "', b"},"])
def test_long_runs_within_damage_do_not_hang_the_repairs(read, filler):
    damaged = b'{"ph": "X", "args": {"a": nan}' + filler * (200_000 // len(filler)) + b"x}"
    assert len(read(document(kernel(1), damaged, kernel(2)))) >= 1


def nested(depth):
    return b'{"ph": "X", "ts": 1, "dur": 1, "args": {"Input Dims": %s}}' % (b"[" * depth + b"]" * depth)


def test_nesting_within_the_limit_opens_and_converts(read):
    assert len(read(export_bytes(read(document(nested(limits.NESTING - 4)))))) == 1


@pytest.mark.parametrize("depth", [limits.NESTING - 1, 100_000])
def test_deeper_nesting_is_refused(read, depth):
    for text in (document(nested(depth)), b'{"a": %s, "traceEvents": []}' % nested(depth)):
        with pytest.raises(TraceFileError, match="nested more than 100 levels"):
            read(text)


def test_the_unpacked_size_is_limited(read, monkeypatch):
    monkeypatch.setattr(limits, "UNPACKED_BYTES", 50_000)
    with pytest.raises(TraceFileError, match="unpacks to more than"):
        read(igzip.compress(document(*map(kernel, range(1000)))))


def test_only_a_large_file_shows_a_progress_bar(read, monkeypatch, capsys):
    text = document(*map(kernel, range(1000)))
    read(text, block=4096)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(progress, "_SHOWN_FROM_BYTES", 10_000)
    read(text, block=4096)
    printed = capsys.readouterr()
    *_, halfway, done, wiped, _ = printed.err.split("\r")
    assert (printed.out, wiped.strip()) == ("", "")
    assert "#-" in halfway
    assert done == f"Reading trace.json [{'#' * 25}] 100%"
