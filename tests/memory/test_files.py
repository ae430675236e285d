"""Saving, reopening and comparing measurements, and reading torch's snapshots."""

import gzip
import json
import pickle
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from IPython.core.error import UsageError

import gpuprof_ext as gp
from gpuprof_ext.cli import main
from gpuprof_ext.memory.snapshots import from_snapshot
from gpuprof_ext.view.document.text import as_text
from gpuprof_ext.view.reports.memory import measured
from tests.support.memory.shell import MIB, fail, run

RECORDED = Path(__file__).with_name("recorded")
SETUP = """import torch
model = torch.nn.Sequential(torch.nn.Linear(64, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 1))
def step(batch):
    model.zero_grad()
    model(torch.ones(batch, 64)).sum().backward()  # <img src=x onerror=alert(1)>"""


@pytest.fixture
def notebook(shell, blocks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(shell, SETUP)
    return shell


@pytest.mark.parametrize("name", ["run.json.gz", "run.json"])
def test_a_measurement_reopens_whole(notebook, name):
    memory = run(notebook, f"%%gpumem -q -o result --export {name}\nstep(512)")
    for opened in (gp.load(name), run(notebook, f"%gpumem -o result --open {name}")):
        assert repr(opened) == repr(memory).replace("\n", f"\nA recording, read from {name}.\n", 1)
        assert (opened.gpus, opened.lines(), opened.modules()) == (
            memory.gpus,
            memory.lines(),
            memory.modules(),
        )
        assert opened.figure() == memory.figure()
        assert opened.largest_batch(512) == memory.largest_batch(512) > 512


def test_a_measurement_that_another_tool_has_rewritten_is_the_same(tmp_path):
    text = gzip.decompress((RECORDED / "h100-mlp.json.gz").read_bytes())
    rewritten = json.loads(text, object_pairs_hook=lambda pairs: dict(pairs[::-1]), parse_int=float)
    (tmp_path / "run.json").write_text(json.dumps(rewritten, indent=2))
    opened, original = gp.load(tmp_path / "run.json"), gp.load(RECORDED / "h100-mlp.json.gz")
    assert opened.peak_bytes == original.peak_bytes
    assert repr(opened).splitlines()[2:] == repr(original).splitlines()[2:]


def test_the_page_has_the_curve_and_keeps_code_as_text(notebook):
    page = Path(run(notebook, "%gpumem -q -o result step(512)").save("run.html")).read_text()
    assert "GPU memory over time" in page
    assert "&lt;img src=x" in page
    assert "<img src=x" not in page


def test_two_measurements_compare(notebook, capsys):
    small = run(notebook, "%gpumem -q -o result --export small.json.gz step(512)")
    large = run(notebook, "%gpumem -q -o result --export large.json --compare small.json.gz step(2048)")
    assert "The peak rose by" in capsys.readouterr().out
    for found in (
        gp.compare(small, large),
        gp.compare("small.json.gz", "large.json"),
        gp.compare(small, "large.json"),
    ):
        assert found.peak.change_bytes == large.peak_bytes - small.peak_bytes
        assert sum(row.change_bytes for row in found.parts) == found.peak.change_bytes
        assert {row.name: row.change_bytes for row in found.modules}["1"] == 6 * MIB
    assert "Activations" in Path(found.save("change.html")).read_text()
    assert "Before: a recording in memory. After: large.json." in repr(found)
    assert main(["compare", "small.json.gz", "large.json", "--fail-above", "5%"]) == 1
    assert main(["compare", "large.json", "small.json.gz", "--fail-above", "5%", "--json"]) == 0


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("%%gpumem --export run.csv\nran = 1", "must end in .json.gz"),
        ("%%gpumem --export missing/run.json\nran = 1", "does not exist"),
        ("%%gpumem --compare nothing\nran = 1", "Cannot read nothing"),
        ("%%gpumem --compare model\nran = 1", "not with a Sequential"),
        ("%%gpumem --open run.json\nran = 1", "--open takes no code"),
        ("%gpumem --export run.json", "--export needs code"),
        (
            f"%gpumem --open {Path(__file__).parents[1] / 'formats/export/version_2.json'}",
            "use %gputrace --open",
        ),
    ],
)
def test_what_cannot_work_is_refused_before_the_code_runs(notebook, capsys, cell, message):
    assert fail(notebook, cell) is UsageError
    assert message in capsys.readouterr().err
    assert "ran" not in notebook.user_ns


class Intruder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_nothing_in_a_pickle_is_run(tmp_path, pack):
    (tmp_path / "a.pickle").write_bytes(pack(pickle.dumps({"segments": [Intruder(str(tmp_path / "ran"))]})))
    with pytest.raises(gp.GpuprofError, match=r"it asks to load _?io\.open"):
        gp.load(tmp_path / "a.pickle")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pickle.dumps({"version": "2.4", "entries": []}), "use `gpuprof hang`"),
        (pickle.dumps({"segments": [{"address": "x"}]}), "Expected `int`"),
        (pickle.dumps({"segments": []})[:-3], "Cannot read"),
        (b'{"gpuprof_memory": 2}', "a later release wrote it"),
        (b'{"gpuprof_memory": 1, "measurement": {}}', "missing required field"),
        (gzip.compress(b'{"gpuprof_memory": 1}' * 99, mtime=0)[:-9], "cut off"),
    ],
)
def test_a_bad_file_gets_one_sentence(tmp_path, capsys, content, message):
    (tmp_path / "bad").write_bytes(content)
    assert main(["memory", str(tmp_path / "bad")]) == 2
    assert message in capsys.readouterr().err


def test_a_snapshot_without_a_history_has_its_totals_and_no_parts(tmp_path, capsys):
    blocks = [{"size": MIB, "state": "active_allocated"}, {"size": 19 * MIB, "state": "inactive"}]
    (tmp_path / "a.pickle").write_bytes(
        pickle.dumps([{"address": 2**40, "total_size": 20 * MIB, "blocks": blocks}])
    )
    assert main(["memory", str(tmp_path / "a.pickle"), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["peak_bytes"], found["peak_parts"], found["gpus"][0]["peak_reserved_bytes"]) == (
        MIB,
        None,
        20 * MIB,
    )
    assert "_record_memory_history" in repr(gp.load(tmp_path / "a.pickle"))


def test_a_snapshot_from_a_gpu_agrees_with_the_measurement_of_that_run(shell):
    """Both are of three steps of an MLP with AdamW. The snapshot cannot tell that the batch was saved too."""
    measurement, batch = gp.load(RECORDED / "h100-mlp.json.gz"), 16 * MIB
    snapshot = run(shell, f"%gpumem -o result --open {RECORDED / 'h100-mlp.pickle.gz'}")
    parts = measurement.peak_parts
    assert parts["parameters"] == 4 * (4 * 1025 * 1024 + 10250)
    moved = {"activations": parts["activations"] - batch, "other": parts["other"] + batch}
    assert snapshot.peak_parts == pytest.approx(parts | moved, rel=0.01)
    assert snapshot.gpus[0].peak_line.line == measurement.gpus[0].peak_line.line
    assert snapshot.warnings == []
    with pytest.raises(gp.GpuprofError, match="A snapshot has no shapes"):
        snapshot.largest_batch(4096)


def test_a_snapshot_shows_a_leak_and_the_moment_of_running_out():
    (leak,) = gp.load(RECORDED / "h100-leak.pickle.gz").leaks
    assert (leak.step_bytes, leak.file, leak.line, leak.source) == (16 * MIB, "train.py", 19, "")
    shown = repr(gp.load(RECORDED / "h100-out-of-memory.pickle.gz"))
    assert "a request for 273 MiB failed" in shown
    assert re.search(r"Activations +547 MiB", shown)


def test_the_curve_shows_a_peak_at_its_very_end():
    (curve,) = (
        each
        for each in gp.load(RECORDED / "h100-out-of-memory.pickle.gz").figure().data
        if each.name == "activations"
    )
    assert curve.y[-2] == pytest.approx(547, abs=1)
    assert curve.x[-1] > 1.005 * curve.x[-2]


def test_peaks_that_read_alike_are_not_said_to_fall_from_one_to_the_other():
    found = gp.compare(*(RECORDED / f"h100-gpt{each}-in-8GiB.json.gz" for each in ("", "-autocast")))
    assert repr(found).startswith("The peak stayed at about 2.58 GiB: it fell by 256 KiB")


@pytest.mark.parametrize(
    ("name", "batch", "ran"),
    [("gpt-in-8GiB", 2, 12), ("gpt-autocast-in-8GiB", 2, 14), ("mlp-in-3GiB", 2048, 13657)],
)
def test_the_largest_batch_counts_the_allocators_gaps(name, batch, ran):
    """On the GPU, with a new model, that batch ran and one that was 5% larger did not."""
    assert 0.9 * ran <= gp.load(RECORDED / f"h100-{name}.json.gz").largest_batch(batch) <= ran


FRAMES = st.lists(
    st.sampled_from(
        [
            {"filename": "train.py", "line": 3, "name": "<module>"},
            {"filename": "x/site-packages/torch/optim/optimizer.py", "line": 9, "name": "wrapper"},
            {"filename": "x/site-packages/torch/nn/modules/module.py", "line": 9, "name": "_call_impl"},
            {"filename": "??", "line": 0, "name": "torch::autograd::Engine::thread_main"},
        ]
    ),
    max_size=3,
)
ENTRIES = st.fixed_dictionaries(
    {
        "action": st.sampled_from(
            ["alloc", "alloc", "free_requested", "segment_alloc", "segment_free", "oom"]
        ),
        "addr": st.integers(1, 9),
        "size": st.integers(0, 2**34),
    },
    optional={"frames": FRAMES, "time_us": st.integers(0, 10**9)},
)


@given(st.lists(st.lists(ENTRIES, max_size=30), max_size=2))
def test_any_history_adds_up(traces):
    summary = from_snapshot({"segments": [], "device_traces": traces})
    assert as_text(measured.page(summary, for_file=True))
    for gpu in summary.gpus:
        if gpu.peak:
            assert sum(gpu.peak.parts.values()) == gpu.main.peak
            assert min(gpu.peak.parts.values()) >= 0
