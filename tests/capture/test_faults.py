"""The guard, and a CUPTI that misbehaves. The code always runs, and nothing is left behind."""

import itertools
import os
import signal
import sys
import threading
import time

import pytest

import gpuprof_ext as gp
from gpuprof_ext.api.recording import Recorder
from gpuprof_ext.capture import guard, session
from gpuprof_ext.capture.cupti import attachment, libcupti, library, native_collector
from gpuprof_ext.capture.cupti.state import state
from gpuprof_ext.capture.decode.recording import read_recording
from gpuprof_ext.cli import main
from tests import standin
from tests.support.traces import NO_FOLDING, counts, only_warning, run_script, traced

pytestmark = pytest.mark.usefixtures("next_trace_works")


@pytest.mark.parametrize("value", ["", "none", "NONE"])
def test_an_injection_path_that_names_nothing_is_no_tool(gpu, monkeypatch, value):
    monkeypatch.setenv("CUDA_INJECTION64_PATH", value)
    assert traced(gpu.launch).summary().kernels == 1


def test_gives_way_to_nsight(gpu, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_INJECTION64_PATH", "/opt/libToolsInjection64.so")
    monkeypatch.setenv("NSYS_PROFILING_SESSION_ID", "1")
    warning = only_warning(gpu.launch)
    assert warning.startswith("Not traced: Nsight Systems is injected")
    assert capsys.readouterr().err == warning + "\n"
    assert not gpu.get("attached")


def test_gives_way_to_torch_profiler_around_and_inside(gpu):
    torch = pytest.importorskip("torch")
    with torch.profiler.profile():
        assert "torch.profiler is active" in only_warning(gpu.launch)

    def work():
        gpu.launch("before")
        with torch.profiler.profile():
            assert not gpu.get("attached")
            gpu.launch("inside")

    trace = traced(work)
    assert counts(trace) == {"before": 1}
    assert "torch.profiler was started" in trace.summary().warnings[0]


def test_clears_what_torch_profiler_left_but_not_another_tool(gpu, monkeypatch):
    pytest.importorskip("torch")
    gpu.set(foreign_subscriber=1)
    assert traced(gpu.launch).summary().kernels == 1
    gpu.set(foreign_subscriber=1, devices=2)
    assert "--detach always" in only_warning(gpu.launch)
    gpu.set(devices=1)
    gpu.fail("cuptiFinalize")
    assert "left CUPTI attached, and cuptiFinalize returned CUPTI_ERROR_UNKNOWN" in only_warning(gpu.launch)
    monkeypatch.delitem(sys.modules, "torch")
    assert "another profiler" in only_warning(gpu.launch)


def test_traces_do_not_nest(gpu):
    inner = []
    outer = traced(lambda: inner.append(only_warning(gpu.launch)))
    assert "do not nest" in inner[0]
    assert outer.summary().kernels == 1


@pytest.mark.parametrize(
    ("version", "advice"), [(24, "--no-deps cupti-python==12.8.0"), (130100, "<=13.1.99")]
)
def test_the_advice_on_cupti_python_keeps_the_installed_cupti(gpu, monkeypatch, version, advice):
    gpu.set(version=version)
    monkeypatch.setattr(guard, "find_spec", lambda _: None)
    assert advice in only_warning(gpu.launch, collector="portable")


def test_no_gpu_no_cupti_no_collector(gpu, monkeypatch):
    gpu.set(devices=0)
    assert "no GPU is visible" in only_warning(gpu.launch)
    gpu.set(devices=1)
    monkeypatch.setattr(library, "PATH", "absent.so")
    assert "native collector was not built" in only_warning(gpu.launch, collector="native")
    monkeypatch.setattr(libcupti, "find", lambda _: None)
    assert "pip install nvidia-cuda-cupti" in only_warning(gpu.launch)
    monkeypatch.setattr(sys, "platform", "darwin")
    assert "needs Linux" in only_warning(gpu.launch)


@pytest.mark.parametrize(("version", "sentence"), [(22, "CUPTI 12.4 ("), (140001, "CUPTI 14.0 is newer")])
def test_other_cupti_versions(gpu, version, sentence):
    gpu.set(version=version)
    summary = traced(gpu.launch).summary()
    assert sentence in summary.warnings[0]
    assert summary.kernels == (version > 22)


@pytest.mark.parametrize("warmup", ["0", "1ms"])
@pytest.mark.parametrize(
    "call",
    [
        "cuptiSubscribe",
        "cuptiActivityRegisterTimestampCallback",
        "cuptiActivityRegisterCallbacks",
        "cuptiActivityEnable",
        "cuptiEnableCallback",
        "cuptiActivityDisable",
        "cuptiActivityFlushAll",
        "cuptiActivityGetNextRecord",
        "cuptiActivityGetNumDroppedRecords",
    ],
)
def test_a_failing_call_is_named(gpu, call, warmup):
    gpu.fail(call)
    warnings = " ".join(traced(lambda: (time.sleep(0.05), gpu.launch()), warmup=warmup).summary().warnings)
    assert f"{call} returned CUPTI_ERROR_UNKNOWN (999)" in warnings
    assert "gpuprof doctor" in warnings
    gpu.reset()
    assert traced(gpu.launch).summary().kernels == 1


@pytest.mark.parametrize(("call", "detach"), [("cuptiFinalize", "auto"), ("cuptiUnsubscribe", "never")])
def test_a_failure_to_leave_cupti_is_named_and_made_good(gpu, capsys, call, detach):
    gpu.fail(call)
    for _ in range(2):
        summary = traced(gpu.launch, detach=detach).summary()
        assert (summary.kernels, summary.warnings) == (1, [])
        assert f"slows launches: {call} returned CUPTI_ERROR_UNKNOWN (999)" in capsys.readouterr().err
    gpu.reset()
    assert traced(gpu.launch).summary().kernels == 1
    assert not capsys.readouterr().err
    assert not libcupti.load(libcupti.find()).is_subscribed_to()


def test_drops_are_unknown_when_their_counter_fails(gpu):
    gpu.fail("cuptiActivityGetNumDroppedRecords")
    trace = traced(gpu.launch)
    assert trace._events.losses.dropped is None
    assert [warning.split(":")[0] for warning in trace.summary().warnings] == ["Recording failed"]


def test_records_that_never_come_are_counted(gpu):
    gpu.set(lose_records=1)
    assert "No kernel was recorded for 2 launches" in only_warning(lambda: (gpu.launch(), gpu.launch()))


@pytest.mark.usefixtures("no_folding")
def test_buffer_cap_stops_the_recording_and_not_the_code(gpu):
    recorder = Recorder({"max_buffer": "1MB"})
    recorder.start()
    held = 0
    for _ in range(20_000):
        gpu.launch(ns=10)
        held = max(held, sum(library.load().gp_take(stream, None, 0) for stream in range(19)))
    recorder.stop()
    summary = gp.Trace(recorder.events).summary()
    assert 700_000 < held <= 1_000_000
    assert 3000 < summary.kernels == summary.runtime_calls < 5000
    assert recorder.events.losses.dropped is None
    assert "at the buffer cap of 1 MB" in summary.warnings[0]


@pytest.mark.parametrize("version", [24, 26, 27, 130001])
def test_one_launch_that_overflows_the_cap_is_counted(tmp_path, version):
    """In a process of its own, since the stand-in ends one that refuses a buffer to a CUPTI before 12.9."""
    source = f"""
        import gpuprof_ext as gp
        from gpuprof_ext.capture.cupti import library
        from tests.standin import Gpu
        gpu = Gpu()
        gpu.set(version={version})
        {NO_FOLDING}
        for kernels in (20_000, 5, 20_000):
            with gp.record(max_buffer="1MB") as recording:
                gpu.replay("node", kernels)
                assert sum(library.load().gp_take(stream, None, 0) for stream in range(19)) <= 1_000_000
            summary, dropped = recording.trace.summary(), recording.trace._events.losses.dropped
            assert summary.kernels + dropped == kernels
            overflow = f"{{dropped:,}} records did not fit in the buffer. Raise --max-buffer."
            assert summary.warnings == [overflow] * (kernels > 5), summary.warnings
    """
    run_script(tmp_path, source, standin.environment())


@pytest.mark.parametrize("version", [26, 130001])
def test_records_between_traces_harm_neither(tmp_path, version):
    source = f"""
        import ctypes, gpuprof_ext as gp
        from tests.standin import Gpu
        gpu, cupti, kernel_records = Gpu(), ctypes.CDLL(None), 10
        gpu.set(version={version})
        for _ in range(3):
            with gp.record(detach="never") as recording:
                gpu.launch()
            assert (recording.trace.summary().kernels, recording.trace.summary().warnings) == (1, [])
            assert not any(vars(recording.trace._events.losses).values())
            cupti.cuptiActivityEnable(kernel_records)
            gpu.replay("late", 10_000)
            cupti.cuptiActivityDisable(kernel_records)
    """
    run_script(tmp_path, source, standin.environment())


def test_records_that_cupti_drops_are_not_blamed_on_the_cap(gpu):
    gpu.set(drop_records=2)
    trace = traced(lambda: gpu.replay("node", 5))
    assert (trace.summary().kernels, trace._events.losses.dropped) == (3, 2)
    (warning,) = trace.summary().warnings
    assert warning.startswith("CUPTI dropped 2 records")
    assert "--max-buffer" not in warning


@pytest.mark.parametrize("options", [{"warmup": 1}, {"warmup": "1ns"}])
def test_another_threads_steps_count_only_once_the_trace_has_started(gpu, options):
    def train():
        while not done.wait(0.001):
            gpu.replay("node", 5)
            gp.step()

    done, closed = threading.Event(), threading.Event()
    thread = threading.Thread(target=train)
    thread.start()
    try:
        for delay in (0, 50):
            gpu.set(registration_ms=delay)
            closed.clear()
            recorder = Recorder({"iterations": 10, **options}, on_close=lambda _: closed.set())
            recorder.start()
            closed.wait(20)
            recorder.stop()
            summary = gp.Trace(recorder.events).summary()
            assert (summary.kernels, summary.warnings) == (50, [])
    finally:
        done.set()
        thread.join()


def test_a_step_that_comes_late_for_its_trace_does_not_close_the_next(gpu):
    with gp.record(iterations=1):
        steps = state.session.steps
        gpu.launch()
        gp.step()
    assert counts(traced(lambda: (steps.mark(state.steps_taken), gpu.launch()))) == {"kernel": 1}


def test_a_kernel_that_runs_on(gpu, monkeypatch):
    monkeypatch.setattr(attachment, "_BACKLOG_NS", 100_000_000)
    trace = traced(lambda: (gpu.launch("quick"), gpu.launch("endless", 10**12)), timeout="200ms")
    assert counts(trace) == {"quick": 1}
    assert trace._events.losses.without_time == 1
    assert "still working" in trace.summary().warnings[0]
    assert counts(traced(lambda: gpu.launch("beside it", stream=8))) == {"beside it": 1}
    assert gpu.get("attached")


@pytest.mark.parametrize("waits", [False, True])
def test_a_fault_on_the_gpu_ends_the_wait(gpu, waits):
    def work():
        gpu.launch("good")
        gpu.launch("bad", 10**12)
        gpu.set(fault=710)
        assert not waits or gpu.synchronize() == 710

    trace = traced(work, timeout="1h")
    assert counts(trace) == {"good": 1}
    assert "CUDA error 710" in trace.summary().warnings[0]


def test_a_flush_that_never_returns(gpu, monkeypatch):
    for module in (session, native_collector):
        monkeypatch.setattr(module, "PATIENCE_NS", 100_000_000)
    trace = traced(lambda: (gpu.set(hang_flush=1), gpu.launch()), timeout="100ms")
    assert trace.summary().runtime_calls == 1
    assert "incomplete" in trace.summary().warnings[0]
    assert "has not returned from the last trace" in only_warning(gpu.launch)


@pytest.mark.parametrize("ending", ["", "gpu.set(hang_flush=1)", "gpu.launch(ns=10**12)"])
def test_exit_during_a_trace(tmp_path, ending):
    source = "import gpuprof_ext as gp; from tests.standin import Gpu; gpu = Gpu()\n"
    source += f"gp.record(timeout='100ms').start(); gpu.launch(); {ending}"
    assert run_script(tmp_path, source, standin.environment()) == ""


def test_an_interrupt_while_waiting_keeps_the_trace(gpu):
    timer = threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT])
    with pytest.raises(KeyboardInterrupt), gp.record(timeout="1h") as recording:  # noqa: PT012
        gpu.launch("quick")
        gpu.launch("endless", 10**12)
        timer.start()
    timer.join()
    assert counts(recording.trace) == {"quick": 1}


@pytest.mark.parametrize("stage", ["start", "stop"])
def test_an_interrupt_at_any_call_leaves_nothing(gpu, stage):
    """Interrupts the nth function that is entered, for every few n, until one run gets through."""

    def interrupted(action, nth):
        entered = itertools.count()

        def interrupt(frame, event, _):
            if event == "call" and "gpuprof_ext" in frame.f_code.co_filename and next(entered) == nth:
                signal.raise_signal(signal.SIGINT)

        sys.setprofile(interrupt)
        try:
            action()
        except KeyboardInterrupt:
            return True
        finally:
            sys.setprofile(None)
        return False

    # The first three calls come before interrupts can be held back.
    for nth in range(3, 1000, 7):
        recording = gp.record()
        if stage == "stop":
            recording.start()
            gpu.launch()
        was_interrupted = interrupted(getattr(recording, stage), nth)
        if not was_interrupted:
            recording.stop()
            break
        assert state.session is None, nth
    assert nth > 20


def test_forking_in_a_trace(tmp_path):
    run_script(
        tmp_path,
        """
        import os, sys, gpuprof_ext as gp
        from tests.standin import Gpu
        gpu = Gpu()
        with gp.record(export="run.json") as recording:
            gpu.launch()
            if not (child := os.fork()):
                with gp.annotate("child"):
                    gp.step()
                sys.exit(0)
            assert os.waitpid(child, 0)[1] == 0 and not os.path.exists("run.json")
            gpu.launch()
        assert gp.load("run.json").summary().kernels == 2
        """,
        standin.environment(),
    )


def test_a_recording_cut_off_anywhere_opens(gpu, tmp_path):
    path = tmp_path / "run.raw"
    recorder = Recorder({}, raw_file=str(path))
    recorder.start()
    for _ in range(2):
        with gp.annotate("range"):
            gpu.launch()
            gpu.copy(8)
        time.sleep(0.25)
    recorder.stop()
    whole = path.read_bytes()
    assert gp.Trace(read_recording(path)).summary() == gp.Trace(recorder.events).summary()
    for size in range(16, len(whole), 23):
        path.write_bytes(whole[:size])
        summary = gp.Trace(read_recording(path)).summary()
        assert summary.kernels == 2 or "incomplete" in summary.warnings[0]


def test_doctor(gpu, capsys, monkeypatch):
    assert main(["doctor"]) == 0
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("Stand-in GPU", str(standin.folder()), "worked", "Ready to trace"))
    gpu.fail("cuptiActivityEnable")
    assert main(["doctor"]) == 1
    assert "Blocked: cuptiActivityEnable returned" in capsys.readouterr().out
    gpu.set(devices=0)
    monkeypatch.setattr(libcupti, "find", lambda: None)
    assert main(["doctor"]) == 1
    shown = capsys.readouterr().out
    assert "Blocked: no GPU" in shown
    assert "not found: `pip install nvidia-cuda-cupti" in shown
