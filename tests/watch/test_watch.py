"""--watch, from the magic and from Python."""

import gc
import json
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time

import pytest

import gpuprof_ext as gp
from gpuprof_ext.analysis.watch.history import History
from gpuprof_ext.api.watch import checkpoints
from gpuprof_ext.capture.cupti.state import state
from gpuprof_ext.magics import meanwhile
from tests import standin
from tests.support import perfetto

# Steps sleep, so that a busy machine changes them little.
TROUBLED = """\
def load(step):
    time.sleep(0.02)
    if 130 <= step < 160:
        time.sleep(0.06)
for step in range(260):
    load(step)
    gpu.launch("forward", 1_000_000)
    gpu.synchronize()
    if step == 220:
        time.sleep(1)
    gp.step()"""


def loop(gpu, steps, seconds=0.001, ns=lambda _: 100_000):
    for step in range(steps):
        time.sleep(seconds)
        gpu.launch("forward", ns(step))
        gpu.synchronize()
        gp.step()


def watched(code, **options):
    with gp.record(watch=True, **options) as recording:
        code()
    return recording.trace


def warnings_of(trace):
    return [each for each in trace.summary().warnings if "NVML" not in each]


@pytest.fixture
def run(shell, gpu, capsys):
    shell.user_ns |= {"gpu": gpu, "gp": gp, "time": time}

    def run(cell):
        shell.run_cell(cell, store_history=True).raise_error()
        return "".join(capsys.readouterr())

    return run


def test_a_slower_loader_and_a_sleep_are_found_with_their_lines(run, shell, tmp_path):
    shown = run(f"%%gputrace --watch -o t --export {tmp_path}/run.json.gz\n{TROUBLED}")
    trace = shell.user_ns["t"]
    loader, sleep = trace.findings()[:2]
    assert (loader.rule, loader.line, loader.source.strip()) == ("slow-stretch", 5, "time.sleep(0.06)")
    assert (sleep.rule, sleep.line, sleep.source.strip()) == ("slow-stretch", 11, "time.sleep(1)")
    assert loader.cost_ns == pytest.approx(1.8e9, rel=0.3)
    assert "The GPU's work was as usual." in loader.message
    assert sleep.message.startswith("Step 220 took 1.")
    assert shown.startswith("260 steps of 2")
    assert "Covers 2 windows: " in shown

    steps = trace.steps()
    assert [row.step for row in steps] == list(range(260))
    first, slow = trace.windows()
    assert (first.step, "slow" in slow.kept_as, 130 < slow.step < 160) == (5, True, True)
    traced = [*range(5, 7), *range(slow.step, slow.step + slow.steps)]
    assert [(row.step, row.kernels) for row in steps if row.kernels is not None] == [(at, 1) for at in traced]
    # The time between the windows is neither span nor idle.
    summary = trace.summary()
    assert summary.kernels == len(traced)
    assert summary.span_ns == summary.busy_ns + sum(row.idle_ns for row in trace.lines()) < 1e9
    assert trace.between(slow.start_ns, slow.end_ns).summary().kernels == slow.steps

    reopened = gp.load(tmp_path / "run.json.gz")
    for table in ("steps", "findings", "windows", "kernels", "summary"):
        assert getattr(reopened, table)() == getattr(trace, table)()
    assert [row.gpu_ns for row in reopened.lines()] == [row.gpu_ns for row in trace.lines()]
    assert gp.compare(trace, reopened).span_ns.verdict == "same"
    with pytest.raises(gp.GpuprofError, match="measured, not replayed"):
        trace.what_if(loader)
    assert "only a typical window" in repr(trace.what_if(trace.kernels()[0], speedup=2))


def test_more_work_on_the_gpu_is_named_by_line_and_kernel(gpu):
    trace = watched(lambda: loop(gpu, 170, 0, lambda step: 80_000_000 if 120 <= step < 145 else 20_000_000))
    (finding,) = trace.findings()
    assert "gpu.launch" in finding.source
    assert "By kernel, that is 60 ms more a step in forward." in finding.message


def test_between_windows_cupti_is_detached_and_nothing_is_left(gpu):
    attached, callbacks, threads = [], list(gc.callbacks), set(threading.enumerate())

    def code():
        for _ in range(40):
            attached.append(bool(gpu.get("attached")))
            loop(gpu, 1)

    trace = watched(code)
    assert [step for step, is_attached in enumerate(attached) if is_attached] == [5, 6]
    assert (trace.findings(), warnings_of(trace)) == ([], [])
    assert (gc.callbacks, set(threading.enumerate()), state.watched_step) == (callbacks, threads, None)


def test_where_it_cannot_detach_it_says_what_that_costs(gpu):
    (warning,) = warnings_of(watched(lambda: loop(gpu, 10), detach="never"))
    assert "about a tenth slower: --detach never" in warning
    with gp.record():
        pass


def test_steps_on_another_thread(gpu):
    # Forget this thread's calls in earlier tests, also those that the collector has yet to tell of.
    if state.last_collector:
        state.last_collector.new_callers()
    state.callers.clear()

    def code():
        (thread := threading.Thread(target=loop, args=(gpu, 20))).start()
        thread.join()
        assert not gpu.get("attached")

    trace = watched(code)
    assert (len(trace.steps()), trace.summary().kernels, warnings_of(trace)) == (20, 2, [])


@pytest.mark.parametrize("marks", [0, 12])
def test_the_optimizer_counts_unless_steps_are_marked(gpu, marks):
    torch = pytest.importorskip("torch")
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)

    def code():
        for step in range(96):
            gpu.launch()
            optimizer.step()
            if marks and step % 8 == 7:
                gp.step()

    trace = watched(code)
    assert (len(trace.steps()), trace.summary().kernels) == ((12, 16) if marks else (96, 2))
    assert not sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks


def test_a_loader_that_pins_memory_does_not_keep_cupti_attached(gpu, monkeypatch):
    torch = pytest.importorskip("torch")

    def pin(batch, device=None):
        gpu.allocate()
        return batch

    monkeypatch.setattr("torch.utils.data._utils.pin_memory.pin_memory", pin)
    pretended = {"is_available": True, "current_accelerator": torch.device("cuda"), "current_device_index": 0}
    for name, answer in (pretended | {"set_device_index": None}).items():
        monkeypatch.setattr(torch.accelerator, name, lambda *_, answer=answer, **__: answer)
    stayed = []

    def code():
        for _ in torch.utils.data.DataLoader(torch.ones(80_000, 8), 4, num_workers=1, pin_memory=True):
            gpu.launch()
            was_open = state.session
            gp.step()
            if was_open and not state.session:
                stayed.append(state.attached)
            if len(stayed) == 21:
                break

    watched(code, budget="100%")
    assert len(stayed) > 10 * max(sum(stayed), 1)
    assert not state.attached


def test_code_without_steps_gets_windows_by_time(gpu):
    def code():
        deadline = time.monotonic() + 20
        while state.session is None and time.monotonic() < deadline:
            gpu.launch()
            time.sleep(0.002)
        while state.session and time.monotonic() < deadline:
            gpu.launch()
            time.sleep(0.002)
        assert not gpu.get("attached")

    trace = watched(code)
    (window,) = trace.windows()
    assert (window.step, trace.steps(), trace.findings()) == (None, [], [])
    assert 10**8 < window.end_ns - window.start_ns <= 2.1 * 10**8
    assert "without steps" in repr(trace)


def test_no_window_opens_or_closes_inside_a_graph_capture(gpu):
    def code():
        loop(gpu, 4)
        gpu.capture(lambda: [gp.step() for _ in range(3)])
        loop(gpu, 2)
        replay = gpu.capture(lambda: [(gpu.launch(), gp.step()) for _ in range(3)])
        for _ in range(5):
            replay()
            gp.step()

    assert watched(code).windows()
    assert [gpu.get(name) for name in ("broke_capture", "broke_graph", "attached")] == [0, 0, 0]


def test_a_window_that_no_step_closes_is_cut_off(gpu):
    def code():
        loop(gpu, 6)
        deadline = time.monotonic() + 20
        while gpu.get("attached") and time.monotonic() < deadline:
            time.sleep(0.01)
        assert not gpu.get("attached")

    assert [row.steps for row in watched(code).windows()] == [1]


def test_many_windows_keep_only_a_few(gpu):
    trace = watched(lambda: loop(gpu, 3000, 0.0005), budget="100%")
    (run,) = trace._events.runs
    assert run.windows_taken > 10
    assert len(trace.windows()) <= 6
    assert (trace.windows()[0].step, "latest" in trace.windows()[-1].kept_as) == (5, True)
    assert all(row.kernels in (None, 1) for row in trace.steps())


def test_a_duration_ends_the_watch_while_the_code_runs_on(run, shell):
    code = "while 't' not in globals():\n    gpu.launch()\n    gp.step()\n    time.sleep(0.005)"
    assert run(f"%%gputrace --watch --duration 300ms -o t\n{code}").count(" steps of ") == 1
    assert shell.user_ns["t"].summary().kernels >= 2
    assert (state.watched_step, state.attached) == (None, False)


def test_an_error_in_the_cell_still_gives_the_run(run, shell):
    with pytest.raises(ZeroDivisionError):
        run("%%gputrace --watch -o t\nfor n in range(7):\n    gpu.launch()\n    1 / (6 - n)\n    gp.step()")
    assert len(shell.user_ns["t"].steps()) == 6
    assert not state.attached


def test_an_interrupt_inside_a_window_reaches_the_code(gpu):
    def code():
        loop(gpu, 5)
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt), gp.record(watch=True) as recording:
        code()
    assert (len(recording.trace.steps()), state.attached) == (5, False)


def test_a_forked_worker_is_not_watched(gpu):
    def code():
        for steps in (3, 2):
            loop(gpu, steps)
            if not (child := os.fork()):
                gp.step()
                os._exit(state.watched_step is not None)
            assert os.waitpid(child, 0)[1] == 0
        loop(gpu, 5)

    trace = watched(code)
    assert (len(trace.steps()), trace.summary().kernels) == (10, 2)


def test_across_cells(run):
    run("%gputrace --watch --start")
    run("for _ in range(8):\n    gpu.launch()\n    gp.step()")
    assert run("%gputrace --stop").startswith("8 steps")


def test_perfetto_opens_it(gpu, tmp_path):
    found = perfetto.imported(watched(lambda: loop(gpu, 10)).save(tmp_path / "run.json.gz"))
    assert (found["kernels"], found["errors"]) == (2, {})


def test_a_failure_of_ours_is_not_the_code_s(gpu, monkeypatch):
    monkeypatch.setattr(History, "add_window", lambda *_: 1 / 0)
    trace = watched(lambda: loop(gpu, 20))
    assert (len(trace.steps()), state.attached) == (20, False)
    assert "No more windows were taken" in warnings_of(trace)[0]


def test_secrets_in_a_slow_line_are_masked(run, tmp_path):
    line = "time.sleep(dict(token='hf_abcdefgh12345678', s=0.025 + (step == 72))['s'])"
    code = f"for step in range(75):\n    {line}"
    shown = run(f"%%gputrace --watch --export {tmp_path}/run.json\n{code}\n    gp.step()")
    assert "slow-stretch" in shown
    assert "abcdefgh" not in shown + (tmp_path / "run.json").read_text()


def test_traces_do_not_nest_in_a_watch(gpu, capsys):
    assert len(watched(lambda: (gp.record().start().stop(), loop(gpu, 8))).steps()) == 8
    assert "being watched" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "said"), [({"warmup": "1s"}, "leave out --warmup"), ({"budget": "0.1"}, "such as 1%")]
)
def test_options_that_do_not_fit(options, said):
    with pytest.raises(gp.GpuprofError, match=said):
        gp.record(watch=True, **options)


def test_a_default_window_gives_way_to_the_flag(run):
    run('%config GpuProf.duration = "1s"')
    assert run("%%gputrace --watch\nfor _ in range(8):\n    gpu.launch()\n    gp.step()").startswith(
        "8 steps"
    )


def test_a_long_cell_suggests_it(run, monkeypatch):
    run("%%gputrace -q\ngpu.launch()")
    monkeypatch.setattr(meanwhile, "_LONG_SECONDS", 0.7)
    assert "--watch costs about 1%" in run("%%gputrace -q\ngpu.launch()\ntime.sleep(1)")
    assert "--watch" not in run("%%gputrace -q --duration 1ms\ngpu.launch()\ntime.sleep(1)")


def test_checkpoints_are_never_a_minute_apart(monkeypatch):
    now, saved = [0.0], [0.0]
    monkeypatch.setattr(checkpoints.time, "monotonic", lambda: now[0])
    saving = checkpoints.Checkpoints(lambda: saved.append(now[0]))
    for now[0] in range(1000):
        saving.save_if_due()
    assert max(later - earlier for earlier, later in zip(saved, [*saved[1:], 1000], strict=True)) <= 45


JOB = """
    import os, sys, time
    import gpuprof_ext as gp
    from gpuprof_ext.api.watch import checkpoints
    from tests import standin

    checkpoints._FIRST_PAUSE = 0.3
    gpu = standin.Gpu()
"""


def test_a_killed_process_leaves_a_file_that_opens(tmp_path):
    source = f"""{JOB}
    with gp.record(watch=True, export="run.json.gz"):
        while not os.path.exists("run.json.gz") or len(gp.load("run.json.gz").steps()) <= 10:
            gpu.launch()
            time.sleep(0.002)
            gp.step()
        os.kill(os.getpid(), 9)
    """
    command, env = [sys.executable, "-c", textwrap.dedent(source)], os.environ | standin.environment()
    assert subprocess.run(command, cwd=tmp_path, env=env, timeout=60).returncode == -signal.SIGKILL
    trace = gp.load(tmp_path / "run.json.gz")
    assert len(trace.steps()) > 10
    assert trace.summary().kernels == 2
    assert "while it went on" in (tmp_path / trace.save(tmp_path / "run.html")).read_text()


def test_the_job_names_the_rank_that_slowed(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "train.py").write_text(
        textwrap.dedent(f"""
    import torch{JOB}
    torch.distributed.init_process_group("gloo", "file://{tmp_path}/store", None, 2, int(os.environ["RANK"]))
    for step in range(170):
        time.sleep(0.02)
        if step == 140 and os.environ["RANK"] == "1":
            time.sleep(1)
        gpu.launch()
        torch.distributed.all_reduce(torch.zeros(1))
        gp.step()
    """)
    )
    launcher = f"for r in 0 1; do RANK=$r WORLD_SIZE=2 {sys.executable} train.py & done; wait"
    command = [sys.executable, "-m", "gpuprof_ext", "run", "--watch", "--export", "job/{rank}.json.gz"]
    env = os.environ | standin.environment() | {"GLOO_SOCKET_IFNAME": "lo"}
    (tmp_path / "job").mkdir()
    subprocess.run([*command, "--", "sh", "-c", launcher], cwd=tmp_path, env=env, timeout=120, check=True)
    job = gp.load(tmp_path / "job")
    assert "because of rank 1" in repr(job)
    both = job.timeline(0, 1)
    assert [(row.rank, row.step) for row in both.windows() if "first" in row.kept_as] == [(0, 5), (1, 5)]
    finding = both.findings()[0]
    assert "It was rank 1 that slowed, and 1 other waited for it." in finding.message
    assert finding.source.strip() == "time.sleep(1)"
    said = subprocess.run(
        [*command[:3], "findings", "--json", "job/0.json.gz"], cwd=tmp_path, capture_output=True
    )
    assert "all_reduce" in json.loads(said.stdout)[0]["source"]
