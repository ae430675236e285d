"""What must never harm the user's process. Each case has a process of its own, and they run side by side."""

from concurrent.futures import ThreadPoolExecutor
from textwrap import dedent

import pytest

from tests.support.traces import run_script

pytestmark = pytest.mark.gpu

PRELUDE = """
import ctypes, threading, time, psutil, torch, gpuprof_ext as gp
x = torch.zeros(256, device="cuda").add_(0)
def add(count):
    for _ in range(count):
        x.add_(1)
def next_trace_works():
    with gp.record() as recording:
        add(5)
    assert recording.trace.summary().kernels == 5, recording.trace.summary()
"""

BUSY_THREADS = """
    graph, y = torch.cuda.CUDAGraph(), torch.zeros(256, device="cuda")
    with torch.cuda.graph(graph):
        y.add_(1).mul_(1)
    done, failures = threading.Event(), []
    threading.excepthook = failures.append
    def repeat(action):
        while not done.is_set():
            action()
            torch.cuda.current_stream().synchronize()
    threads = [threading.Thread(target=repeat, args=[action], daemon=True) for action in ACTIONS]
    for thread in threads:
        thread.start()
    began, warnings = time.monotonic(), set()
    for turn in range(TRACES):
        with gp.record() as recording:
            add(10)
            time.sleep(0.02)
        assert not failures, (turn, failures[0].exc_value)
        assert sum(row.kernels for row in recording.trace.lines() if "x.add_" in row.source) == 10
        warnings.update(recording.trace.summary().warnings)
        if turn == 9:
            resident = psutil.Process().memory_info().rss
    growth = psutil.Process().memory_info().rss - resident
    print("grew", growth / 1e6, "MB in", time.monotonic() - began, "s", sorted(warnings)[:9])
    done.set()
    for thread in threads:
        thread.join()
    assert growth < 20e6
"""


# malloc_trim walks the heap, and so notices if it is corrupt.
IN_MID_CALL = """
    w, libc = torch.ones(256, device="cuda", requires_grad=True), ctypes.CDLL(None)
    def train(steps):
        for _ in range(steps):
            (w * x).sum().backward()
            gp.step()
    train(2)
    kernels = set()
    for turn in range(120):
        with gp.record(iterations=3, warmup=2, detach=DETACH) as recording:
            train(25)
        train(3)
        libc.malloc_trim(0)
        kernels.add(recording.trace.summary().kernels)
    assert len(kernels) == 1, kernels
"""


def under(actions, traces):
    return BUSY_THREADS.replace("ACTIONS", actions).replace("TRACES", str(traces))


CASES = {
    "200 traces under three busy threads": under("[x.neg_, x.abs_, graph.replay]", 200),
    "a thread that the window never saw": """
        graph, y = torch.cuda.CUDAGraph(), torch.zeros(256, device="cuda")
        with torch.cuda.graph(graph):
            y.add_(1)
        for turn in range(40):
            done, action = threading.Event(), (y.neg_, graph.replay)[turn % 2]
            def repeat():
                while not done.is_set():
                    action()
                    torch.cuda.current_stream().synchronize()
            thread = threading.Thread(target=repeat)
            with gp.record(duration="1ms"):
                add(1); time.sleep(0.1)
                thread.start()
            time.sleep(0.01); done.set(); thread.join()
            torch.cuda.synchronize()
        next_trace_works()
    """,
    "windows that close in mid-call, then detach": IN_MID_CALL.replace("DETACH", "'auto'"),
    "windows that close in mid-call, and stay": IN_MID_CALL.replace("DETACH", "'never'"),
    "portable windows that close in mid-call, then detach": """
        libc = ctypes.CDLL(None)
        for turn in range(20):
            with gp.record(collector="portable", duration="1ms") as recording:
                began = time.monotonic()
                while time.monotonic() - began < 0.15:
                    add(1); torch.cuda.synchronize()
            assert recording.trace.summary().kernels > 0
            next_trace_works()
            add(100)
            libc.malloc_trim(0)
    """,
    "traces from another thread, then detach": """
        from gpuprof_ext.api.recording import detach_now
        w, libc = torch.ones(256, device="cuda", requires_grad=True), ctypes.CDLL(None)
        def trace():
            with gp.record() as recording:
                time.sleep(0.02)
            warnings.update(recording.trace.summary().warnings)
        warnings = set()
        for turn in range(80):
            thread = threading.Thread(target=trace)
            thread.start()
            while thread.is_alive():
                (w * x).sum().backward()
            if turn % 2:
                detach_now()
            libc.malloc_trim(0)
        print(warnings)
        assert not [warning for warning in warnings if warning.startswith("No kernel")]
    """,
    "graphs of several kinds of node are replayed before, in and after windows": """
        from gpuprof_ext.capture.cupti import attachment
        from gpuprof_ext.capture.cupti.state import state
        attachment._HOLD_FOR_GRAPHS_NS = 900_000_000  # the other cases share the GPU
        a, side = torch.randn(1024, 1024, device="cuda").bfloat16(), torch.cuda.Stream()
        (a @ a).float().sum()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            b = a @ a
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                c = (a @ a).float().sum()
            d = b.clone().float().sum()
            torch.cuda.current_stream().wait_stream(side)
            total = c + d
        def replay(seconds):
            began = time.monotonic()
            while time.monotonic() - began < seconds:
                for _ in range(10):
                    graph.replay()
                float(total)
        replay(0.01)
        for options in ({}, {"duration": "50ms"}, {"duration": "50ms", "warmup": "50ms"}, None) * 2:
            with gp.record(**({"duration": "1ms"} if options is None else options)):
                if options is None:
                    add(1); time.sleep(0.002)
                replay(0.4)
            assert not state.attached, options
            replay(0.05)
        for detach in ("never", "always"):
            with gp.record(detach=detach):
                replay(0.05)
            replay(0.05)
        assert state.attached
    """,
    "a GPU that is busy at first, also with a driver that cannot record a context's work": """
        from gpuprof_ext.capture.driver import Driver
        from gpuprof_ext.capture.cupti.state import state
        Driver._records_contexts = lambda _: turn % 2 == 0
        for turn in range(10):
            with gp.record(duration="1ms"):
                torch.cuda._sleep(40_000_000); time.sleep(0.002)
                torch.cuda._sleep(300_000_000)
                graph, began = torch.cuda.CUDAGraph(), time.monotonic()
                while state.attached and time.monotonic() - began < 30:
                    add(1); time.sleep(0.001)
                assert not state.attached
            with torch.cuda.graph(graph):
                add(1)
        next_trace_works()
    """,
    "graphs are captured all along, after the window": """
        for turn in range(20):
            with gp.record(duration="1ms"):
                add(1)
                for _ in range(20):
                    graph = torch.cuda.CUDAGraph()
                    with torch.cuda.stream(torch.cuda.Stream()):
                        graph.capture_begin(); add(50); graph.capture_end()
                    graph.replay()
        next_trace_works()
    """,
    "unrelated work on another stream": """
        torch.cuda._sleep(1)
        side = torch.cuda.Stream()
        for detach in ("auto", "never"):
            with gp.record(detach=detach):
                pass
            with torch.cuda.stream(side):
                torch.cuda._sleep(12_000_000_000)
            began = time.monotonic()
            with gp.record(timeout="1s") as recording:
                add(1)
            print(detach, "back after", time.monotonic() - began, recording.trace.summary())
            assert not side.query()
            side.synchronize()
        next_trace_works()
    """,
    "200 traces, each of them detached": under("[]", 200),
    "a trace starts, ends or closes inside a graph capture": """
        def check(graph, adds):
            before = x[0].item()
            graph.replay()
            assert x[0].item() == before + adds
            next_trace_works()
        graph, recording = torch.cuda.CUDAGraph(), gp.record(timeout="3s")
        with torch.cuda.graph(graph):
            add(2); recording.start(); add(3)
        recording.stop()
        check(graph, 5)
        print("starts", recording.trace.summary())
        graph, recording = torch.cuda.CUDAGraph(), gp.record(timeout="3s").start()
        add(1)
        with torch.cuda.graph(graph):
            add(2); recording.stop(); add(4)
        check(graph, 6)
        print("ends", recording.trace.summary())
        graph = torch.cuda.CUDAGraph()
        with gp.record(duration="100ms", timeout="3s") as recording, torch.cuda.graph(graph):
            add(3); time.sleep(0.4); add(4)
        check(graph, 7)
        print("closes", recording.trace.summary())
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            add(1)
            with gp.record(timeout="3s") as recording:
                add(1)
        check(graph, 2)
        graph, recording = torch.cuda.CUDAGraph(), gp.record(duration="10ms").start()
        add(1); time.sleep(0.1)
        with torch.cuda.graph(graph):
            add(2); recording.stop(); add(1)
        check(graph, 3)
        print("within", recording.trace.summary())
    """,
    "a kernel that runs on": """
        torch.cuda._sleep(1)
        with gp.record(timeout="500ms") as recording:
            add(3); torch.cuda.synchronize()
            torch.cuda._sleep(5_000_000_000)
            began = time.monotonic()
        print("back after", time.monotonic() - began, recording.trace.summary())
        assert not torch.cuda.current_stream().query()
        assert recording.trace.summary().kernels == 3
        assert "still working" in " ".join(recording.trace.summary().warnings)
        with gp.record(timeout="500ms") as recording:
            add(1)
        print("next", time.monotonic() - began, recording.trace.summary())
        torch.cuda.synchronize()
        next_trace_works()
    """,
    "a long kernel after the window": """
        torch.cuda._sleep(1)
        with gp.record(duration="50ms") as recording:
            add(3); time.sleep(0.3)
            torch.cuda._sleep(5_000_000_000)
            began = time.monotonic()
        print("back after", time.monotonic() - began)
        add(1)
        assert not torch.cuda.current_stream().query()
        assert recording.trace.summary().kernels == 3
        torch.cuda.synchronize()
        next_trace_works()
    """,
    "a device-side assert": """
        index = torch.tensor([999], device="cuda")
        x[index - 999]
        try:
            with gp.record(timeout="5s") as recording:
                add(3); time.sleep(0.5); add(2)
                x[index]
                torch.cuda.synchronize()
        except RuntimeError as error:
            assert "device-side assert" in str(error)
        summary = recording.trace.summary()
        print(summary)
        assert summary.kernels >= 3 and "faulted" in " ".join(summary.warnings)
        with gp.record(timeout="5s") as recording:
            pass
        print(recording.trace.summary())
    """,
    "a device-side assert that nobody waits for": """
        index = torch.tensor([999], device="cuda")
        x[index - 999]
        with gp.record(timeout="5s") as recording:
            add(3); torch.cuda.synchronize()
            x[index]
            began = time.monotonic()
        summary = recording.trace.summary()
        print("back after", time.monotonic() - began, summary)
        assert summary.kernels >= 3 and "faulted" in " ".join(summary.warnings)
    """,
    "forking, and exit during a trace": """
        with gp.record() as recording:
            for batch in torch.utils.data.DataLoader(torch.ones(8, 256), num_workers=2, pin_memory=True):
                x.add_(batch[0].cuda())
        assert recording.trace.summary().kernels == 8
        gp.record().start()
        add(100)
    """,
    "after torch's older profiler": """
        for _ in range(3):
            with torch.autograd.profiler.profile(use_device="cuda", use_kineto=True):
                add(2)
            with gp.record() as recording:
                add(5)
            summary = recording.trace.summary()
            assert (summary.kernels, summary.warnings) == (5, []), summary
            assert 2000 < summary.kernel_ns < 50_000
    """,
    "a portable trace after a native one that stayed attached": """
        for collector in ("native", "portable") * 2:
            with gp.record(collector=collector, detach="never") as recording:
                add(4)
            summary = recording.trace.summary()
            assert (summary.kernels, len(summary.warnings)) == (4, collector == "portable"), summary
        next_trace_works()
    """,
    "a step that comes late for its trace": """
        from gpuprof_ext.capture.cupti.state import state
        with gp.record(iterations=1):
            steps = state.session.steps
            add(1)
            gp.step()
        with gp.record() as recording:
            steps.mark(state.steps_taken)
            add(3)
        assert recording.trace.summary().kernels == 3
    """,
    "staying attached": """
        for _ in range(3):
            with gp.record(detach="never") as recording:
                add(4)
            assert (recording.trace.summary().kernels, recording.trace.summary().warnings) == (4, [])
        with torch.profiler.profile() as profile:
            add(6); torch.cuda.synchronize()
        kernels = [event for event in profile.events() if event.device_type.name == "CUDA"]
        print([event.device_time for event in kernels])
        assert len(kernels) == 6 and all(0.3 < event.device_time < 100 for event in kernels)
        next_trace_works()
    """,
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    with ThreadPoolExecutor(len(CASES)) as pool:
        return {
            name: pool.submit(
                run_script, tmp_path_factory.mktemp("case"), f"print({name!r}){PRELUDE}{dedent(case)}"
            )
            for name, case in CASES.items()
        }


@pytest.mark.parametrize("case", CASES)
def test_fault(outcomes, case):
    assert outcomes[case].result().count(case) == 1
    assert "CUPTI stays attached" not in outcomes[case].result()
