"""The main job, in a real kernel: with torch, and with nothing but the driver."""

import gzip
import shutil
import struct
from pathlib import Path

import pytest

import gpuprof_ext as gp
from gpuprof_ext.capture.decode import raw
from gpuprof_ext.model.source.names import short_path
from tests.support.notebooks import execute, results_folder, text_of
from tests.support.traces import run_script

pytestmark = pytest.mark.gpu
NOTEBOOKS = Path(__file__).parents[2] / "notebooks"


@pytest.mark.parametrize("with_torch", [False, True])
def test_tour_traces_live(tmp_path, with_torch):
    setup = (NOTEBOOKS / "tour_setup.py").read_text()
    hide_torch = "" if with_torch else "\n__import__('sys').modules['torch'] = None\n"
    (tmp_path / "tour_setup.py").write_text(setup + hide_torch)
    shown = "\n".join(
        text_of(cell) for cell in execute(NOTEBOOKS / "tour.ipynb", tmp_path).cells if "outputs" in cell
    )
    print(shown)
    assert "GPU busy" in shown
    assert "a recording" not in shown
    trace = gp.load(tmp_path / "run.json.gz")
    assert trace.summary().kernels > 1000 if with_torch else trace.summary().kernels == 16 * 16
    assert trace.summary().warnings == []
    shutil.copy(tmp_path / "run.json.gz", results_folder() / "h100_tour.json.gz")


def test_keep_a_raw_recording(tmp_path):
    """tests/capture/test_replay.py decodes it without a GPU."""
    run_script(
        tmp_path,
        """
        import torch, gpuprof_ext as gp
        from gpuprof_ext.api.recording import Recorder
        model, x = torch.nn.Linear(256, 256).cuda(), torch.zeros(256, device="cuda")
        pageable, pinned = torch.ones(1000), torch.ones(3000).pin_memory()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            x.mul_(2).neg_()
        def work():
            for _ in range(100):
                x.add_(1)
            with gp.annotate("copies"):
                pageable.cuda()
                pinned.cuda(non_blocking=True).cpu()
            graph.replay()
            loss = model(x).sum()
            loss.backward()
            gp.step()
        work()
        recorder = Recorder({"shapes": True}, raw_file="h100.raw")
        recorder.start()
        work()
        recorder.stop()
        gp.Trace(recorder.events).show()
        """,
    )
    recording = raw.read_file(tmp_path / "h100.raw")
    assert len(recording.records(raw.Stream.KERNELS)) > 102
    # The fixture is published, so it keeps no folder of this machine.
    texts = [
        Path(t).name if t.startswith("/") else t for t in map(short_path, recording.texts(raw.Stream.STRINGS))
    ]
    recording.streams[raw.Stream.STRINGS] = "".join(f"{text}\0" for text in texts).encode()
    notes = recording.streams[raw.Stream.NOTES]
    recording.streams[raw.Stream.NOTES] = notes.replace(f"{tmp_path}/".encode(), b"")
    chunks = (
        struct.pack("<QQ", stream, len(data)) + data for stream, data in reversed(recording.streams.items())
    )
    (results_folder() / "hopper.raw.gz").write_bytes(gzip.compress(raw.MAGIC + b"".join(chunks)))
