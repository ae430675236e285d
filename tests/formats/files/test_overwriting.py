"""Commands replace neither their input nor a file that nobody named."""

import os
import zipfile
from pathlib import Path

import fsspec
import pytest

import gpuprof_ext as gp
from gpuprof_ext.cli import main
from gpuprof_ext.model.errors import TraceFileError
from tests.support.chrome import document, kernel, launch

TRACE = document(launch(1, 1), kernel(10, correlation=1), kernel(5000), distributedInfo={"rank": 3})


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("p3.json").write_bytes(TRACE)


@pytest.mark.parametrize("source", ["p3.json", "p{rank}.json", "hard.json", "link.json", "local://p3.json"])
@pytest.mark.parametrize(
    "output", ["p3.json", "no/../p3.json", "p{rank}.json", "link.json", "file://p3.json"]
)
def test_convert_keeps_its_input(capsys, source, output):
    os.symlink("p3.json", "link.json")
    os.link("p3.json", "hard.json")
    assert main(["convert", source, output, "--end", "1ms"]) == 2
    assert "would replace the input" in capsys.readouterr().err
    assert Path("p3.json").read_bytes() == TRACE


@pytest.mark.parametrize("source", ["p3.json", "p{rank}.json", ".", "p*.json"])
def test_save_keeps_the_files_of_a_slice_also_from_another_folder(tmp_path, source):
    Path("p4.json").write_bytes(TRACE.replace(b'"rank": 3', b'"rank": 4'))
    opened = gp.load(source)
    part = (opened if isinstance(opened, gp.Trace) else opened.timeline(3, 4)).between(0, "1ms")
    Path("other").mkdir()
    os.chdir("other")
    for target in "../p3.json", tmp_path / "p{rank}.json":
        with pytest.raises(TraceFileError, match="would replace the input"):
            part.save(target)
    assert (tmp_path / "p3.json").read_bytes() == TRACE
    assert part.save("p3.json") == part.save("p3.json") == "p3.json"


def test_a_name_is_free_once_its_input_has_gone():
    trace = gp.load("p3.json")
    os.unlink("p3.json")
    assert trace.save("p3.json") == trace.save("p3.json") == "p3.json"


def test_a_page_keeps_a_trace_that_is_named_like_a_page(capsys):
    os.rename("p3.json", "p3.html")
    assert main(["view", "p3.html", "-o", "./p3.html"]) == 2
    assert main(["view", "p3.html"]) == 0
    assert Path("p3.html").read_bytes() == TRACE


def test_convert_keeps_the_archive_that_holds_its_input(capsys):
    with zipfile.ZipFile("job.zip", "w") as archive:
        archive.write("p3.json")
    content = Path("job.zip").read_bytes()
    os.symlink("job.zip", "job.json")
    assert main(["convert", "zip://p3.json::job.zip", "job.json"]) == 2
    assert "would replace the input" in capsys.readouterr().err
    assert main(["convert", "zip://p3.json::job.zip", "zip://p3.json::job.zip"]) == 2
    assert Path("job.zip").read_bytes() == content


def test_convert_keeps_its_input_in_a_store_and_replaces_another_named_file():
    store = fsspec.filesystem("memory")
    store.pipe({"/kept/p.json": TRACE, "/kept/q.json": TRACE})
    try:
        assert main(["convert", "memory://kept/p.json", "memory:///kept/p.json", "--end", "1ms"]) == 2
        assert main(["convert", "memory://kept/p.json", "memory://kept/q.json", "--end", "1ms"]) == 0
        assert store.cat("/kept/p.json") == TRACE != store.cat("/kept/q.json")
    finally:
        store.rm("/kept", recursive=True)


@pytest.mark.parametrize("source", ["p3.json", "p{rank}.json"])
def test_view_replaces_only_its_own_page_of_the_same_file(capsys, source):
    Path("p3.html").write_text("my notes")
    Path("other").mkdir()
    Path("other/p3.json").write_bytes(TRACE)
    for file in source, source, "other/p3.json":
        assert main(["view", file]) == 0
    assert capsys.readouterr().out.split() == ["p3-2.html", "p3-2.html", "p3-3.html"]
    assert Path("p3.html").read_text() == "my notes"
    assert main(["view", source, "-o", "p3.html"]) == 0
    assert Path("p3.html").read_text().startswith("<!doctype")
