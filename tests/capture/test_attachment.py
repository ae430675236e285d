"""CUPTI is attached for no longer than the window, and neither attaching nor detaching holds the code up."""

import os
import queue
import signal
import threading
import time

import pytest

import gpuprof_ext as gp
from gpuprof_ext.api.recording import detach_now
from gpuprof_ext.capture.cupti import attachment
from gpuprof_ext.capture.cupti.native_collector import NativeCollector
from gpuprof_ext.capture.driver import Driver
from gpuprof_ext.capture.python import threads
from tests import standin
from tests.support.traces import counts, only_warning, run_script, traced

pytestmark = pytest.mark.usefixtures("next_trace_works")
ENDLESS = 10**12


@pytest.fixture(autouse=True)
def does_no_harm(gpu, next_trace_works, monkeypatch):
    monkeypatch.setattr(attachment, "_FIRST_PAUSE", 0.005)
    monkeypatch.setattr(attachment, "_LONGEST_PAUSE", 0.05)
    # Other tests' libraries leave threads behind, any of which could be capturing a graph.
    left, every = set(threading.enumerate()) - {threading.main_thread()}, threads.python_threads
    monkeypatch.setattr(threads, "python_threads", lambda: [each for each in every() if each not in left])
    yield
    assert [gpu.get(harm) for harm in ("waited_for_gpu", "broke_capture", "broke_graph")] == [0, 0, 0]


@pytest.fixture(params=["CUDA 12.5", "older"])
def any_driver(request, monkeypatch):
    monkeypatch.setattr(Driver, "_records_contexts", lambda _: request.param != "older")


def train(gpu, until, seconds=20):
    """Launches until the condition holds, and returns whether it came to."""
    deadline = time.monotonic() + seconds
    while not until() and time.monotonic() < deadline:
        gpu.launch(ns=10)
    return bool(until())


@pytest.mark.usefixtures("any_driver")
@pytest.mark.parametrize(
    "window", [{"duration": "5ms"}, {"duration": "5ms", "warmup": "5ms"}, {"max_buffer": "1MB"}]
)
def test_the_rest_of_the_code_runs_detached(gpu, no_folding, window):
    with gp.record(**window) as recording:
        assert train(gpu, lambda: not gpu.get("attached"))
        finalized = gpu.get("finalized")
    assert recording.trace.summary().kernels > 0
    assert gpu.get("finalized") == finalized


def test_so_does_the_code_after_its_last_step(gpu):
    with gp.record(iterations=2) as recording:
        assert train(gpu, lambda: gp.step() or not gpu.get("attached"))
    assert len(recording.trace.steps()) == 2


@pytest.mark.usefixtures("any_driver")
def test_a_busy_gpu_is_asked_again(gpu):
    with gp.record(duration="1ms"):
        gpu.launch()
        time.sleep(0.002)
        gpu.launch(ns=500_000_000, stream=8)
        assert train(gpu, lambda: not gpu.get("attached"))


def test_code_far_ahead_of_the_gpu_is_detached_as_its_wait_ends(gpu, monkeypatch):
    monkeypatch.setattr(attachment, "_FIRST_PAUSE", 60)
    monkeypatch.setattr(attachment, "_LONGEST_PAUSE", 60)
    with gp.record(duration="1ms"):
        gpu.launch(ns=100_000_000)
        time.sleep(0.002)
        gpu.launch("late", 1_000_000_000)
        gpu.synchronize()
        assert train(gpu, lambda: not gpu.get("attached"), seconds=5)


@pytest.mark.parametrize("begins", ["before", "in the warm-up", "in the window", "after the window"])
def test_a_graph_capture_is_left_alone(gpu, begins):
    def capture(moment):
        if moment == begins:
            gpu.call("cuStreamBeginCapture_v2", 7 if moment == "before" else 8)

    capture("before")
    with gp.record(warmup="20ms", duration="20ms"):
        capture("in the warm-up")
        time.sleep(0.05)
        gpu.launch()
        capture("in the window")
        gpu.launch(ns=30_000_000)
        time.sleep(0.021)
        capture("after the window")
        assert not train(gpu, lambda: not gpu.get("attached"), seconds=0.2)
        gpu.call("cuStreamEndCapture")
        assert begins == "before" or train(gpu, lambda: not gpu.get("attached"))
    assert not gpu.get("attached")


@pytest.mark.parametrize("window", [{"duration": "5ms"}, {"max_buffer": "1MB"}, {"iterations": 3}])
def test_code_that_replays_graphs_is_held_for_the_detach(gpu, no_folding, window):
    for _ in range(3):
        with gp.record(**window) as recording:
            assert train(gpu, lambda: gpu.replay("node", 2) or gp.step() or not gpu.get("attached"))
        assert recording.trace.summary().kernels > 0


@pytest.mark.parametrize("delay", [0, 0.05], ids=["at once", "the window closes before the start returns"])
def test_so_is_a_job_that_another_thread_traces(gpu, monkeypatch, delay):
    start = NativeCollector.start
    monkeypatch.setattr(NativeCollector, "start", lambda self: (start(self), time.sleep(delay))[0])

    def trace():
        with gp.record(duration="5ms"):
            # The job is not held for the attach, which may meet a replay launched since the GPU was idle.
            gpu.set(waited_for_gpu=0)
            done.wait()

    done, thread = threading.Event(), threading.Thread(target=trace)
    finalized = gpu.get("finalized")
    thread.start()
    detached = train(gpu, lambda: gpu.replay("node", 2) or gpu.get("finalized") > finalized)
    done.set()
    thread.join()
    assert detached


@pytest.mark.parametrize(
    "first", ["detach='never'", "duration='1ms', detach='never'", "duration='1ms', collector='portable'"]
)
def test_a_traced_graph_that_is_replayed_untraced_keeps_cupti_for_good(tmp_path, first):
    source = f"""
        import time, gpuprof_ext as gp
        from tests.standin import Gpu
        gpu = Gpu()
        with gp.record({first}):
            gpu.replay("node", 2)
            time.sleep(0.1)
        gpu.replay("node", 2)
        with gp.record(detach="always") as recording:
            gpu.launch()
        assert (recording.trace.summary().kernels, gpu.get("attached"), gpu.get("broke_graph")) == (1, 1, 0)
    """
    run_script(tmp_path, source, standin.environment())


def test_torchs_leftovers_are_not_cleared_from_under_its_graphs(gpu, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch.cuda, "CUDAGraph", type("CUDAGraph", (), {}))
    graph = torch.cuda.CUDAGraph()
    gpu.set(foreign_subscriber=1)
    assert "a CUDA graph that it has traced can fault" in only_warning(gpu.launch)
    del graph
    assert traced(gpu.launch).summary().kernels == 1


def test_another_threads_capture_is_left_alone(gpu):
    began, done = threading.Event(), threading.Event()
    thread = threading.Thread(
        target=lambda: (gpu.call("cuStreamBeginCapture_v2", 8), began.set(), done.wait())
    )
    thread.start()
    began.wait()
    assert traced(gpu.launch).summary().kernels == 1
    done.set()
    thread.join()


def test_a_prefetching_thread_is_no_obstacle_while_it_waits(gpu):
    batches = queue.Queue(2)

    def prefetch():
        while not done:
            gpu.copy(8)
            batches.put(None)

    thread, done = threading.Thread(target=prefetch), False
    with gp.record(duration="5ms"):
        thread.start()
        detached = train(gpu, lambda: batches.get() or not gpu.get("attached"))
        done = True
        batches.get()
        thread.join()
    assert detached


@pytest.mark.parametrize("obstacle", ["never", "several GPUs", "a busy thread"])
def test_where_cupti_must_stay_its_callbacks_end(gpu, obstacle):
    done = threading.Event()
    thread = threading.Thread(target=train, args=[gpu, done.is_set if "thread" in obstacle else lambda: True])
    gpu.set(devices=2 if obstacle == "several GPUs" else 1)
    with gp.record(duration="5ms", detach="never" if obstacle == "never" else "auto"):
        thread.start()
        ended = train(gpu, lambda: not gpu.get("subscribed"))
        assert (ended, gpu.get("attached"), gpu.get("callbacks")) == (True, 1, 0)
        done.set()
        thread.join()
    assert gpu.get("attached") == ("thread" not in obstacle)


def test_an_interrupt_during_the_hold_reaches_the_code(gpu):
    def hold():
        with threads.holding_main_thread() as is_held:
            outcome.append(is_held(10**10))
            os.kill(os.getpid(), signal.SIGINT)
            before = turns
            time.sleep(0.05)
            outcome.append(turns == before)

    outcome, turns = [], 0
    holder = threading.Timer(0.05, hold)
    holder.start()
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        while turns < 10**9:
            turns += 1
    holder.join()
    assert outcome == [True, True]


@pytest.mark.usefixtures("any_driver")
def test_unrelated_work_holds_up_neither_end_of_a_trace(gpu, monkeypatch):
    monkeypatch.setattr(attachment, "_BEFORE_ATTACHING_NS", 50_000_000)
    monkeypatch.setattr(attachment, "_BACKLOG_NS", ENDLESS)
    traced(gpu.launch, detach="never")
    gpu.launch("unrelated", ENDLESS, stream=8)
    assert counts(traced(gpu.launch)) == {"kernel": 1}
    assert gpu.get("attached")
    gpu.reset()
    detach_now()
    gpu.launch("unrelated", ENDLESS, stream=8)
    assert "can attach only to an idle GPU" in only_warning(gpu.launch, timeout="1h")


def test_the_codes_own_backlog_is_waited_for(gpu, monkeypatch):
    monkeypatch.setattr(attachment, "_BEFORE_ATTACHING_NS", 20_000_000)
    gpu.launch("earlier", 200_000_000)
    assert counts(traced(gpu.launch)) == {"kernel": 1}
    gpu.launch("earlier", ENDLESS)
    assert "can attach only to an idle GPU" in only_warning(gpu.launch, timeout="50ms")


def test_several_gpus_stay_attached_unless_told(gpu):
    gpu.set(devices=2)
    assert traced(gpu.launch).summary().kernels == 1
    assert gpu.get("attached")
    assert traced(gpu.launch, detach="always").summary().kernels == 1
    assert not gpu.get("attached")


def test_a_conditional_graph_built_in_a_trace_is_doubted_and_keeps_cupti(tmp_path):
    source = """
        from tests.standin import Gpu
        from tests.support.traces import only_warning, traced
        gpu = Gpu()
        def replay():
            gpu.replay("node", 2)
        assert traced(replay).summary().warnings == []
        assert traced(gpu.add_conditional_node).summary().warnings == []
        assert gpu.get("attached")
        assert "conditional nodes" in only_warning(lambda: (gpu.add_conditional_node(), replay()))
        assert "conditional nodes" in only_warning(replay)
        assert traced(gpu.launch).summary().warnings == []
        assert gpu.get("attached")
    """
    run_script(tmp_path, source, standin.environment())


def test_stays_attached_while_an_older_thread_that_used_cuda_lives(gpu):
    go, launched, done = (threading.Event() for _ in range(3))
    thread = threading.Thread(target=lambda: (go.wait(), gpu.launch(), launched.set(), done.wait()))
    thread.start()
    traced(lambda: (go.set(), launched.wait()))
    assert gpu.get("attached")
    traced(gpu.launch)
    assert gpu.get("attached")
    done.set()
    thread.join()


def test_only_the_main_thread_detaches(gpu):
    thread = threading.Thread(target=traced, args=[gpu.launch])
    thread.start()
    thread.join()
    assert gpu.get("attached")
    detach_now()
    assert not gpu.get("attached")


@pytest.mark.parametrize(("backlog_ns", "attached"), [(10**8, 0), (10**12, 1)])
def test_work_after_the_window_is_waited_for_but_not_for_ever(gpu, monkeypatch, backlog_ns, attached):
    monkeypatch.setattr(attachment, "_BACKLOG_NS", 500_000_000)
    trace = traced(lambda: (gpu.launch(), time.sleep(0.002), gpu.launch("late", backlog_ns)), duration="1ms")
    assert counts(trace) == {"kernel": 1}
    assert gpu.get("attached") == attached


def test_a_first_replay_just_as_the_window_closes_does_not_keep_cupti(gpu):
    for delay in range(30):
        with gp.record(duration="1ms"):
            gpu.launch()
            until = time.perf_counter() + 0.0009 + delay * 2e-5
            while time.perf_counter() < until:
                pass
            assert train(gpu, lambda: gpu.replay("node", 2) or not gpu.get("attached"))
    assert not gpu.get("broke_graph")
