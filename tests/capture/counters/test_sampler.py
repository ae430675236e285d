"""--counters on the stand-in: what it records or says, and that nothing stays behind."""

import threading
import time

import pytest

import gpuprof_ext as gp
from gpuprof_ext.capture.counters import abi, gauge, obstacles, sampler, tracks
from gpuprof_ext.capture.cupti.state import state
from gpuprof_ext.cli import main
from gpuprof_ext.model import chip
from tests.standin.counters import INTERVAL_NS, Counters
from tests.support import perfetto
from tests.support.synthetic import MS
from tests.support.traces import traced


@pytest.fixture
def counters(gpu, monkeypatch):
    yield (counters := Counters(gpu, monkeypatch))
    assert counters.is_released, counters.misuses
    assert not {"gpuprof-counters", "gpuprof-pump"} & {thread.name for thread in threading.enumerate()}


@pytest.fixture
def work(gpu):
    def work(ms=40):
        gpu.launch("product", ms * MS)
        gpu.synchronize()

    return work


def track(trace, measure):
    return next(each for each in trace._events.counters if each.name == measure.name)


def test_the_magic_gives_figures_and_tracks_that_perfetto_reads(counters, work, shell, tmp_path, capsys):
    shell.user_ns["work"] = work
    shell.run_cell(f"%%gputrace --counters -o trace --export {tmp_path}/t.json.gz\nwork()").raise_error()
    assert "% of the tensor cores and 2" in capsys.readouterr().out
    for trace in shell.user_ns["trace"], gp.load(tmp_path / "t.json.gz"):
        for row in trace.kernels()[0], trace.lines()[0]:
            assert (round(row.tensor_share, 1), round(row.dram_share, 1), row.bound) == (0.9, 0.2, "compute")
        assert track(trace, chip.CLOCK).value.tolist() == [1.98e9]
    assert not state.attached
    assert perfetto.imported(tmp_path / "t.json.gz")["errors"] == {}


def test_nothing_is_sampled_unless_asked(counters, work):
    assert traced(work).kernels()[0].bound is None
    assert not counters.calls


@pytest.mark.parametrize(
    ("function", "result", "words"),
    [
        ("ProfilerInitialize", abi.NO_PERMISSION, "NVreg_RestrictProfilingToAdminUsers=0"),
        ("PmSamplingGetCounterAvailability", abi.NO_PERMISSION, "ask the administrator"),
        ("PmSamplingEnable", abi.HARDWARE_BUSY, "dcgmi profile --pause"),
        ("PmSamplingStart", abi.HARDWARE_BUSY, "dcgmi profile --pause"),
        ("ProfilerHostConfigAddMetrics", 17, "a Turing GPU or later"),
        *((name, 999, f"cupti{name} returned") for name in ("PmSamplingSetConfig", "PmSamplingDecodeData")),
        ("ProfilerHostEvaluateToGpuValues", 999, "cuptiProfilerHostEvaluateToGpuValues returned"),
    ],
)
def test_without_counters_the_trace_is_still_taken(counters, work, function, result, words):
    counters.results[function] = result
    trace = traced(work, counters=True)
    (warning,) = trace.summary().warnings
    assert warning.startswith("Hardware counters were not sampled: ")
    assert words in warning
    assert [(row.count, row.bound) for row in trace.kernels()] == [(1, None)]
    assert not state.attached


@pytest.mark.parametrize(("capabilities", "asks"), [("0000000000000000", True), ("0000000000200000", False)])
def test_an_unknown_error_is_put_down_to_permission_if_that_is_missing(
    counters, work, monkeypatch, tmp_path, capabilities, asks
):
    (both := tmp_path / "both").write_text(f"RmProfilingAdminOnly: 1\nCapEff:\t{capabilities}\n")
    monkeypatch.setattr(obstacles, "_DRIVER_SETTINGS", both)
    monkeypatch.setattr(obstacles, "_STATUS", both)
    counters.results["PmSamplingEnable"] = 999
    assert ("administrator" in traced(work, counters=True).summary().warnings[0]) == asks


def test_the_doctor_says_whether_they_work(counters, capsys):
    assert main(["doctor"]) == 0
    assert "counters          work\n" in capsys.readouterr().out
    counters.results["PmSamplingEnable"] = abi.NO_PERMISSION
    assert main(["doctor"]) == 0
    assert "counters          do not work: this user may not read them" in capsys.readouterr().out


def test_a_chip_without_a_metric_gives_the_others(counters, work):
    counters.unknown = ["tensor", "dram__"]
    counters.readings["dramc__read"] = 80
    (row,) = traced(work, counters=True).kernels()
    assert (row.tensor_share, round(row.dram_share, 1), row.bound) == (None, 0.8, "memory")


def test_sampling_stays_within_the_buffer(counters, work):
    assert traced(lambda: work(50), counters=True, max_buffer="8MB").kernels()[0].bound == "compute"
    assert 3 * 10**6 < counters.memory < 0.6 * 8 * 10**6


@pytest.mark.parametrize("first_look", [0, 0.005])
def test_after_an_overflow_it_goes_on_more_slowly_and_says_what_is_missing(
    counters, work, first_look, monkeypatch
):
    # It must not wait for its next look.
    monkeypatch.setattr("gpuprof_ext.capture.counters.sampler._PAUSE", 1000)
    counters.too_fine = [INTERVAL_NS]
    counters.PmSamplingCounterDataImageInitialize = lambda _: time.sleep(first_look)

    def overflowing():
        while len(counters.intervals) < 2:
            work()
        work(100)

    trace = traced(overflowing, counters=True)
    assert counters.intervals[:2] == [INTERVAL_NS, 4 * INTERVAL_NS]
    assert "sampled during only" in trace.summary().warnings[0]
    intervals = track(trace, chip.INTERVAL)
    resumed = intervals.value.tolist().index(4 * INTERVAL_NS)
    assert intervals.time[resumed] > 0
    # A first look that comes late finds a few samples. They are kept, and the gap follows them.
    assert resumed == 0 or intervals.value[resumed - 1] == 0


@pytest.fixture
def paced(counters, monkeypatch):
    monkeypatch.setattr(gauge, "_SLOWEST_PACE", 8)
    monkeypatch.setattr(gauge, "_TRIAL_SECONDS", 10)
    return counters


@pytest.mark.parametrize("options", [{}, {"warmup": "20ms"}])
def test_a_slow_host_gets_a_longer_interval_before_the_code_runs(paced, work, options):
    paced.decoding_ns = 2 * INTERVAL_NS

    def code():
        assert len(paced.intervals) == 2
        for _ in range(8):
            work(100)

    trace = traced(code, counters=True, **options)
    assert paced.intervals[0] == INTERVAL_NS
    assert paced.intervals[1] > paced.decoding_ns
    assert (trace.summary().warnings, trace.kernels()[0].bound) == ([], "compute")
    traced(work, counters=True, **options)
    assert len(paced.intervals) == 3
    assert paced.intervals[2] > paced.decoding_ns


def test_timing_the_host_does_not_use_up_the_warm_up(paced, gpu, work, monkeypatch):
    monkeypatch.setattr(gauge.Pumping, "wait_for_pace", lambda *_: time.sleep(0.6))
    with gp.record(counters=True, warmup="500ms") as recording:
        gpu.launch("cold")
        time.sleep(0.6)
        work()
    assert [row.name for row in recording.trace.kernels()] == ["product"]


def test_the_time_to_stop_is_not_taken_for_a_slow_host(paced, work, monkeypatch):
    # With rounds this far apart, only the last one has any samples.
    monkeypatch.setattr(gauge, "_LONGEST_PERIOD_NS", 300 * MS)
    monkeypatch.setattr(gauge, "_SPARE", 0.5)
    paced.stopping_seconds, gauge.Gauge.paces_ns[0] = 0.5, INTERVAL_NS
    for _ in range(2):
        traced(lambda: work(80), counters=True)
    assert paced.intervals == [INTERVAL_NS] * 2


def test_a_host_that_has_recovered_gets_the_finest_interval_again(paced, work, monkeypatch):
    monkeypatch.setattr(gauge, "_SPARE", 0.01)
    gauge.Gauge.paces_ns[0] = 3 * INTERVAL_NS // 2
    for _ in range(2):
        traced(lambda: work(400), counters=True)
    assert paced.intervals == [3 * INTERVAL_NS // 2, INTERVAL_NS]


def test_a_host_that_keeps_up_goes_on_with_the_sampler_that_timed_it(paced, work, monkeypatch):
    monkeypatch.setattr(gauge, "_SPARE", 0.01)
    assert traced(work, counters=True).kernels()[0].bound == "compute"
    assert (paced.intervals, list(gauge.Gauge.paces_ns)) == ([INTERVAL_NS], [0])


def test_a_known_duration_sets_the_interval_and_a_warm_up_is_not_sampled(counters, work):
    with gp.record(counters=True, warmup=2, duration="32s") as recording:
        for _ in range(2):
            work()
            assert not counters.calls["PmSamplingStart"]
            gp.step()
        work(100)
    assert counters.intervals == [32 * 10**9 // tracks.FINE_SAMPLES]
    assert recording.trace.kernels()[0].bound == "compute"


def test_counters_are_released_when_the_window_closes(counters, work):
    with gp.record(counters=True, duration="5ms"):
        deadline = time.monotonic() + 10
        while not counters.is_released and time.monotonic() < deadline:
            work(1)
        assert counters.is_released


def test_an_interrupt_leaves_nothing_behind(counters, work):
    def interrupted():
        work()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        traced(interrupted, counters=True)
    assert counters.is_released
    assert gp.last().kernels()[0].bound == "compute"


def test_cupti_that_hangs_is_given_up_and_neither_detached_nor_asked_again(counters, work, monkeypatch):
    monkeypatch.setattr(sampler, "_PATIENCE", 0.02)
    counters.gates["PmSamplingEnable"] = gate = threading.Event()
    for _ in range(2):
        assert "did not answer" in traced(work, counters=True).summary().warnings[0]
    traced(work)
    assert (state.attached, counters.calls["PmSamplingEnable"] <= 1) == (True, True)
    gate.set()
    for thread in [each for each in threading.enumerate() if each.name == "gpuprof-counters"]:
        thread.join()
    traced(work)
    assert not state.attached


def test_each_gpu_in_use_is_sampled(counters, gpu, work):
    gpu.set(devices=2)
    assert traced(work, counters=True, detach="always").kernels()[0].bound == "compute"
    assert counters.calls["PmSamplingStart"] == 2


def test_local_memory_comes_from_the_driver_and_is_unknown_in_a_graph(gpu):
    trace = traced(
        lambda: [gpu.launch("plain"), gpu.launch("spills", stream=1024), gpu.replay("replayed", 1)]
    )
    found = {row.name: row.configurations[0].local_bytes for row in trace.kernels()}
    assert found == {"plain": 0, "spills": 1024, "replayed": None}


def test_a_cupti_that_is_not_attached_yet_is_asked_again_once_it_is(counters, gpu, work, monkeypatch):
    initialise = counters.ProfilerInitialize
    monkeypatch.setattr(
        counters,
        "ProfilerInitialize",
        lambda own: initialise(own) if gpu.get("subscribed") else abi.NOT_INITIALIZED,
    )
    assert traced(work, counters=True).kernels()[0].bound == "compute"
