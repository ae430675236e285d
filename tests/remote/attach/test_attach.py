"""gp.listen(), `gpuprof attach` and %gputrace --attach."""

import json
import os
import signal
import socket
import stat
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from IPython.core.error import UsageError

import gpuprof_ext as gp
from gpuprof_ext.cli import main
from gpuprof_ext.remote.attach.flags import in_our_spelling
from tests.support.jobs import GPUPROF, environment, kernels_by_process, run, running, wait_for, write

pytestmark = pytest.mark.usefixtures("pretend_gpu", "sockets")

LOOP = """
    import ctypes, select, sys, time
    import gpuprof_ext as gp
    from cupy import gpu

    def obey(order):
        return eval(order)

    print("running", flush=True)
    while True:
        for _ in range(3):
            gpu.launch()
        gp.step()
        if select.select([sys.stdin], [], [], 0.002)[0]:
            print(obey(input()), flush=True)
"""


@contextmanager
def job(*ranks, **variables):
    with ExitStack() as stack:
        command = *GPUPROF, "run", "--listen", "--", sys.executable, write(Path("loop.py"), LOOP)
        processes = [
            stack.enter_context(running(*command, env=environment(RANK=str(rank), **variables)))
            for rank in ranks
        ]
        assert all(process.stdout.readline() == "running\n" for process in processes)
        yield processes


def order(process, expression):
    print(expression, file=process.stdin, flush=True)


def evaluate(process, expression):
    order(process, expression)
    return process.stdout.readline().strip()


def attach(*words):
    return main(["attach", "--export", "out.json", *map(str, words)])


@contextmanager
def connected(path):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(path))
        yield connection


def test_listening_costs_one_sleeping_thread_and_leaves_nothing(sockets):
    source = (
        "import gpuprof_ext as gp, os, sys, threading; gp.listen(); gp.listen();"
        "files = os.listdir(os.environ['GPUPROF_SOCKETS']);"
        "print(threading.active_count(), 'numpy' in sys.modules, len(files))"
    )
    sockets.rmdir()
    assert run(sys.executable, "-c", source).stdout == "2 False 2\n"
    assert stat.S_IMODE(sockets.stat().st_mode) == 0o700
    assert not list(sockets.iterdir())


def test_again_and_again_with_whole_steps_and_nothing_left_attached(sockets, capsys):
    with job(0) as (process,):
        for _ in range(3):
            assert attach("--pids", process.pid, "--iterations", 4) == 0
            trace = gp.load("out.json")
            assert [row.kernels for row in trace.steps()] == [3] * 4
            assert [(row.line, row.kernels) for row in trace.lines() if row.kernels] == [(11, 12)]
            assert trace.summary().warnings == []
            wait_for(lambda: evaluate(process, "gpu.get('attached')") == "0")
        assert sorted(path.suffix for path in sockets.iterdir()) == [".json", ".sock"]
    assert f"Traced: rank 0 (loop.py {process.pid})." in capsys.readouterr().err


@pytest.mark.parametrize("warmup", [(), ("--warmup", 1)])
def test_steps_taken_while_cupti_is_being_attached_open_no_window(warmup):
    with job(0) as (process,):
        # Longer than the lead, so that the common start has passed before CUPTI can record.
        evaluate(process, "gpu.set(registration_ms=400)")
        for _ in range(2):
            assert attach("--pids", process.pid, "--iterations", 10, *warmup) == 0
            summary = gp.load("out.json").summary()
            assert (summary.kernels, summary.warnings) == (30, [])


def test_dynos_spellings_choose_a_job_and_start_together(capsys):
    with job(0, 1, 2, SLURM_JOB_ID="41") as ours, job(0, TORCHELASTIC_RUN_ID="other") as (other,):
        start_ms = time.time_ns() // 10**6 + 1500
        words = f"--duration-ms 100 --log-file t.json --process-limit 2 --profile-start-time {start_ms}"
        assert main(["attach", "--job-id", "41", *words.split(), "--with-stacks"]) == 0
        assert f"Left out: rank 2 (loop.py {ours[2].pid}): --process-limit" in capsys.readouterr().err
        assert set(map(str, Path().glob("t_*"))) == {f"t_{process.pid}.json" for process in ours[:2]}
        for process in ours[:2]:
            events = gp.load(f"t_{process.pid}.json")._events
            assert events.origin_ns >= (start_ms - 1) * 10**6
            assert any(frame.role == "library" for stack in events.stacks for frame in stack)
        assert attach("--job-id", "other", "--iterations", 1) == 0
        assert kernels_by_process(gp.load("out.json"), "pid") == {other.pid: 3}


def test_dynos_iterations_overrule_its_duration_and_start_at_a_round_step():
    with job(0) as (process,):
        words = "--duration-ms 1 --iterations 4 --profile-start-iteration-roundup 50 --fail-on-no-process"
        assert attach("--pids", process.pid, *words.split()) == 0
        steps = gp.load("out.json").steps()
        assert [(row.step % 50, row.kernels) for row in steps] == [(0, 3), (1, 3), (2, 3), (3, 3)]
        assert steps[0].step >= 50
    assert attach("--job-id", "none", "--fail-on-no-process") == 1
    assert attach("--job-id", "none") == 2


@pytest.mark.parametrize(("flag", "option"), [("with_flops", "shapes"), ("with_modules", "ops")])
def test_dynos_switches_stand_for_ours(flag, option):
    assert in_our_spelling({flag: True}) == {option: True}


def test_it_says_who_was_busy_silent_or_gone(sockets, capsys):
    with job(0, 1, 2, 3, 4) as (fine, busy, stopped, locked, killed):
        assert attach("--pids", fine.pid, "--iterations", 1) == 0
        evaluate(busy, "globals().update(recording=gp.record().start())")
        stopped.send_signal(signal.SIGSTOP)
        evaluate(locked, "ctypes.PyDLL(None).system(b'echo; sleep 99')")
        killed.kill()
        killed.wait()
        pids = ",".join(str(process.pid) for process in (fine, busy, stopped, locked, killed))
        assert attach("--pids", pids, "--duration", "50ms", "--timeout", "3s") == 0
        said = capsys.readouterr().err
        assert f"Busy: rank 1 (loop.py {busy.pid}): it is already being traced." in said
        assert f"{stopped.pid}): no answer within 3 s; it is stopped." in said
        assert f"{locked.pid}): no answer within 3 s; it may be holding the GIL." in said
        assert f"Not reached: process {killed.pid}: it is not listening." in said
        assert list(kernels_by_process(gp.load("out.json"))) == [0]
        assert not list(sockets.glob(f"{killed.pid}.*"))
        # It does not act on the request whose time is up.
        stopped.send_signal(signal.SIGCONT)
        assert attach("--pids", stopped.pid, "--iterations", 1) == 0


def test_a_process_that_falls_silent_in_its_window_gives_what_it_has():
    with job(0) as (process,):
        words = "attach", "--all", "--duration", "2s", "--timeout", "90s", "--export", "out.json"
        with running(*GPUPROF, *words) as asker:
            wait_for(lambda: evaluate(process, "gpu.get('attached')") == "1")
            time.sleep(0.6)
            evaluate(process, "ctypes.PyDLL(None).system(b'echo; sleep 99')")
            assert asker.wait(60) == 0
    summary = gp.load("out.json").summary()
    assert summary.kernels
    assert "still alive, but did not answer" in summary.warnings[0]


def test_a_process_stops_recording_when_the_asker_dies(sockets):
    with job(0) as (process,):
        with running(*GPUPROF, "attach", "--all", "--duration", "1h"):
            wait_for(lambda: evaluate(process, "gpu.get('attached')") == "1")
        wait_for(lambda: evaluate(process, "gpu.get('attached')") == "0")
        wait_for(lambda: attach("--all", "--iterations", 1) == 0)
        assert not list(sockets.glob("results*"))


def test_a_process_that_exits_during_its_window_leaves_it():
    command = *GPUPROF, "attach", "--all", "--duration", "1h", "--export", "out.json"
    with job(0) as (process,), running(*command) as asker:
        wait_for(lambda: evaluate(process, "gpu.get('attached')") == "1")
        order(process, "time.sleep(1) or gpu.launch('last') or sys.exit(0)")
        assert (process.wait(), asker.wait()) == (0, 0)
    assert "last" in [row.name for row in gp.load("out.json").kernels()]


def test_bad_requests_are_refused_and_do_no_harm(sockets):
    request = {"protocol": 1, "verb": "trace", "folder": "results-x"}
    (sockets / "results-x").mkdir()
    with job(0) as (process,):
        for message, complaint in [
            (b"hello", "JSON object"),
            (b"[" * 30_000, "JSON object"),
            (b" " * 70_000, "at most 65,536 bytes"),
            (request | {"protocol": 99}, "another version"),
            (request | {"folder": "../elsewhere"}, "names no folder"),
            (request | {"verb": "run"}, "neither"),
            (request | {"options": {"duration": "soon"}}, "not a duration"),
        ]:
            with connected(sockets / f"{process.pid}.sock") as connection:
                connection.sendall(
                    (message if isinstance(message, bytes) else json.dumps(message).encode()) + b"\n"
                )
                assert complaint in json.loads(connection.makefile().readline())["detail"]
        assert attach("--all", "--iterations", 1) == 0


@pytest.mark.skipif(
    not hasattr(os, "geteuid") or os.geteuid() != 0, reason="only root can become another user"
)
def test_another_user_is_refused_by_the_folder_and_then_by_the_listener(sockets):
    client = (
        "import os, socket, sys; s = socket.socket(socket.AF_UNIX); os.setuid(65534);"
        "s.connect(sys.argv[1]); print(s.recv(999))"
    )
    with job(0) as (process,):
        path = sockets / f"{process.pid}.sock"
        assert "PermissionError" in run(sys.executable, "-c", client, path, status=1).stderr
        sockets.chmod(0o755)
        path.chmod(0o777)
        assert "it belongs to another user" in run(sys.executable, "-c", client, path).stdout
    os.chown(sockets, 65534, 65534)
    with pytest.raises(gp.GpuprofError, match="not a folder that belongs to you"):
        gp.listen()


def test_mistakes_are_named(sockets, capsys):
    for words, complaint in [
        ("", "Say which processes"),
        ("--all", "No listening process matches"),
        ("--pids 1,x", "--pids: 'x' is not a whole number"),
        ("--all --duration 1s --duration-ms 5", "either --duration or --duration-ms"),
        ("--all --profile-start-time 5", "within the next day"),
    ]:
        assert attach(*words.split()) == 2
        assert complaint in capsys.readouterr().err
    sockets.chmod(0o755)
    assert attach("--all") == 2
    assert "Other users can enter" in capsys.readouterr().err


def test_the_magic_takes_a_window_or_follows_a_cell_without_a_gpu_of_its_own(shell, capsys):
    with pytest.raises(UsageError, match="No listening process"):
        shell.run_line_magic("gputrace", "--attach --all")
    with job(0, 1) as processes:
        shell.run_line_magic("gputrace", "--attach --all --iterations 2 -o window --export r{rank}.json")
        assert kernels_by_process(shell.user_ns["window"]) == {0: 6, 1: 6}
        assert kernels_by_process(gp.load("r1.json")) == {1: 6}
        shell.user_ns["work"] = lambda: evaluate(processes[1], "gpu.launch('asked')")
        shell.run_cell(f"%%gputrace --attach --pids {processes[1].pid}\nwork()").raise_error()
    assert {row.name: row.count for row in gp.last().kernels()}["asked"] == 1
    assert "Not traced" not in capsys.readouterr().err


def test_a_kernel_listens():
    source = (
        "%load_ext gpuprof_ext\n%gputrace --listen\nimport sys; sys.stdout.flush()\nfrom cupy import gpu\n"
    )
    write(Path("kernel.ipy"), source + "import time\nwhile True: gpu.launch(); time.sleep(0.002)")
    with running(sys.executable, "-m", "IPython", "--HistoryManager.enabled=False", "kernel.ipy") as kernel:
        assert f"--pids {kernel.pid}" in kernel.stdout.readline()
        wait_for(lambda: attach("--all", "--duration", "50ms") == 0)
    assert gp.load("out.json").summary().kernels > 0
