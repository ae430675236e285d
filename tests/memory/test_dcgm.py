import time

import psutil
import pytest

import gpuprof_ext as gp
from gpuprof_ext.memory.backends import dcgm_backend
from tests.support.memory.shell import MIB


@pytest.fixture(autouse=True)
def patient_and_tidy(nvml, monkeypatch):
    monkeypatch.setattr(dcgm_backend, "_PATIENCE_S", 60)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    before = psutil.Process().children()
    yield
    assert psutil.Process().children() == before


def put(file, text):
    file.with_name("next").write_text(text)
    file.with_name("next").replace(file)


def test_the_whole_device_matched_by_uuid(dcgmi):
    used = dcgmi()
    with gp.measure_memory(backend="dcgm", interval="1h") as memory:
        put(used, "3000")
    assert (memory.start_bytes, memory.peak_bytes, memory.end_bytes) == (1000 * MIB, 3000 * MIB, 3000 * MIB)
    assert [(gpu.device, gpu.uuid) for gpu in memory.gpus] == [(0, "aaaa0000-0000")]
    assert "Backend dcgm sees the whole device" in repr(memory)
    assert memory.warnings == []


@pytest.mark.parametrize("blank", ["N/A", str(0x7FFFFFF0), str(0x7FFFFFFFFFFFFFF2)])
def test_a_blank_is_unknown(dcgmi, blank):
    used = dcgmi()
    with gp.measure_memory(backend="dcgm") as memory:
        put(used, blank)
    assert (memory.start_bytes, memory.peak_bytes, memory.end_bytes) == (1000 * MIB, None, None)
    assert "DCGM has no value" in memory.warnings[0]


def test_dmon_fails_midway(dcgmi):
    used = dcgmi()
    with gp.measure_memory(backend="dcgm") as memory:
        put(used, "crash")
        time.sleep(0.05)
    assert memory.end_bytes is None
    assert "connection invalid/disconnected). Start DCGM" in memory.warnings[0]


@pytest.mark.parametrize(
    ("behaviour", "message"),
    [("no host engine", "unable to establish"), ("silent", "within 1 s"), (None, "not on PATH")],
)
def test_the_code_runs_without_dcgm(dcgmi, monkeypatch, behaviour, message):
    if behaviour == "silent":
        monkeypatch.setattr(dcgm_backend, "_PATIENCE_S", 1)
    dcgmi(behaviour) if behaviour else monkeypatch.setenv("PATH", "")
    with gp.measure_memory(backend="dcgm") as memory:
        pass
    assert memory.peak_bytes is None
    assert message in memory.warnings[0]
    assert "--backend nvml" in memory.warnings[0]
