"""`gpuprof run`, and %%gputrace over commands."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest

import gpuprof_ext as gp
from tests import standin
from tests.support.jobs import (
    GPUPROF,
    environment,
    isolated,
    kernels_by_process,
    run,
    running,
    torchrun,
    write,
)

pytestmark = pytest.mark.usefixtures("pretend_gpu")
RUN = (*GPUPROF, "run", "--export", "out.json.gz")
LAUNCHES = "from cupy import gpu\nfor _ in range({}):\n    gpu.launch()\n"


def script(source, name="train.py"):
    return sys.executable, write(Path(name), source)


@pytest.fixture
def program():
    source = """
        int cuInit(unsigned);
        void standin_launch(const char *, unsigned long, unsigned);
        int main(void) {
            cuInit(0);
            for (int i = 0; i < 25; i++) standin_launch("compiled", 1000, 7);
            return 4;
        }
    """
    run("cc", write(Path("main.c"), source), *standin.link_flags())
    return "./a.out"


def test_status_and_streams_pass_through():
    source = LAUNCHES.format(30) + "import sys\nprint(input(), sys.argv[1:])\nsys.exit(7)"
    done = run(*RUN, "--", *script(source), "--ops", "a b", input="typed\n", status=7)
    assert done.stdout == "typed ['--ops', 'a b']\n"
    assert "30 kernels" in done.stderr
    trace = gp.load("out.json.gz")
    assert [(row.file, row.line, row.kernels) for row in trace.lines()] == [("train.py", 3, 30)]
    assert trace.summary().warnings == []


def test_the_users_sitecustomize_still_runs_and_the_path_is_as_ever():
    os.mkdir("mine")
    write(Path("mine/sitecustomize.py"), "MARK = 'mine'")
    command = script("import sys; print(sys.modules['sitecustomize'].MARK, sys.path, 'numpy' in sys.modules)")
    env = environment(PYTHONPATH="mine")
    done = run(*RUN, "--", *command, env=env)
    assert done.stdout == run(*command, env=env).stdout
    assert "no GPU work was recorded" in done.stderr


def test_a_signal_reaches_the_command_and_its_trace_is_kept_as_incomplete():
    source = LAUNCHES.format(30) + "import time\ntime.sleep(2)\nprint('flushed', flush=True)\ntime.sleep(99)"
    with running(*RUN, "--", *script(source)) as process:
        assert process.stdout.readline() == "flushed\n"
        process.terminate()
        assert process.wait() == -signal.SIGTERM
    summary = gp.load("out.json.gz").summary()
    assert summary.kernels == 30
    assert "In train.py" in summary.warnings[0]
    assert "incomplete" in summary.warnings[0]


def test_an_interrupt_at_the_terminal_arrives_once():
    import pexpect

    source = """
        import signal, time
        received = []
        signal.signal(signal.SIGINT, lambda *_: received.append(1))
        print("ready", flush=True)
        while not received:
            time.sleep(0.01)
        time.sleep(0.3)
        print("interrupts:", len(received))
    """
    program, *words = map(str, (*RUN, "--", *script(source)))
    with pexpect.spawn(program, words, encoding="utf-8", timeout=120) as terminal:
        terminal.expect("ready")
        terminal.sendintr()
        assert "interrupts: 1" in terminal.read()
        assert terminal.wait() == 0


def test_forked_and_spawned_processes():
    source = """
        import multiprocessing, os, sys
        from cupy import gpu

        def work():
            for _ in range(5):
                gpu.launch()

        if __name__ == "__main__":
            work()
            if os.fork() == 0:
                sys.exit()  # which runs the parent's exit functions
            os.wait()
            with multiprocessing.get_context("fork").Pool(2) as pool:
                pool.map(abs, range(4))
            spawned = multiprocessing.get_context("spawn").Process(target=work)
            spawned.start()
            spawned.join()
            work()
    """
    run(*RUN, "--", *script(source))
    trace = gp.load("out.json.gz")
    assert sorted(kernels_by_process(trace, "pid").values()) == [5, 10]
    assert trace.summary().warnings == []


FORKS_BEFORE_CUDA = """
import multiprocessing, os, sys

def work(count):
    from cupy import gpu
    for _ in range(count):
        gpu.launch()

def train():
    context = multiprocessing.get_context("fork")
    with context.Pool(2) as pool:  # which kills its workers
        pool.map(abs, range(4))
    workers = [context.Process(target=work, args=[count]) for count in (5, 6)]
    [worker.start() for worker in workers], [worker.join() for worker in workers]
    if os.fork() == 0:
        work(7)
        ctypes.CDLL(None).exit(0)
    os.wait()
    work(8)
"""


def check_forked_workers(trace):
    assert sorted(kernels_by_process(trace, "pid").values()) == [5, 6, 7, 8]
    assert sum(row.kernels for row in trace.lines() if row.source.strip() == "gpu.launch()") == 5 + 6 + 8
    assert trace.summary().warnings == []


def test_workers_that_a_script_forks_before_cuda_starts():
    command = script(f"import ctypes, cupy\n{FORKS_BEFORE_CUDA}\ntrain()")
    run(*RUN, "--", *command, env=environment(CUDA_STARTS_LATE="1"))
    check_forked_workers(gp.load("out.json.gz"))


def notebook(*cells):
    shell = "from IPython import InteractiveShell\nshell = InteractiveShell.instance()\n"
    cells = "import ctypes, cupy\n%load_ext gpuprof_ext", *cells
    source = shell + f"for cell in {cells!r}:\n    shell.run_cell(cell, store_history=True).raise_error()"
    return run(*script(source), env=environment(CUDA_STARTS_LATE="1", IPYTHONDIR="ipython"))


def test_workers_that_a_cell_forks_before_cuda_starts():
    notebook(FORKS_BEFORE_CUDA, "%%gputrace --export out.json.gz\ntrain()")
    check_forked_workers(gp.load("out.json.gz"))


FORK = """
worker = multiprocessing.get_context("fork").Process(target=target, args=[5], daemon=True)
worker.start(), worker.join(30)
worker.kill()
assert worker.exitcode == 0
"""
INHERITED = "forked while CUPTI was attached, which does not survive that; use the start"


@pytest.mark.parametrize("wait", ["", "while library.is_subscribed(): time.sleep(0.01)"])
def test_a_worker_that_inherits_cupti_is_named(wait):
    setup = "import time, gpuprof_ext as gp\nfrom gpuprof_ext.capture.cupti import library\ntarget = work"
    cell = f"%%gputrace --iterations 1 --quiet --detach never\ngp.step()\n{wait}{FORK}"
    assert INHERITED in notebook(FORKS_BEFORE_CUDA, setup, cell).stderr


@pytest.mark.parametrize("collector", ["native", "portable"])
def test_a_worker_cannot_trace_itself_on_a_cupti_that_an_earlier_trace_left(collector):
    if collector == "portable":
        pytest.importorskip("cupti")
    setup = "import gpuprof_ext as gp\ndef target(count):\n    with gp.record():\n        work(count)"
    cell = f"%%gputrace --quiet --detach never --collector {collector}\npass"
    said = notebook(FORKS_BEFORE_CUDA, setup, cell, FORK)
    assert INHERITED in said.stderr + said.stdout


def test_the_injected_collector_keeps_out_of_processes_that_have_the_portable_one(program):
    pytest.importorskip("cupti")
    python, path = script(LAUNCHES.format(12), "child.py")
    cell = f"%%gputrace --collector portable --export out.json.gz\n{LAUNCHES.format(3)}"
    said = notebook(f"{cell}!{python} {path}\n!{program}")
    assert sorted(kernels_by_process(gp.load("out.json.gz"), "pid").values()) == [3, 12, 25]
    assert "untraced" not in said.stdout + said.stderr


def test_options_reach_the_child():
    source = "import gpuprof_ext as gp\n" + LAUNCHES.format(40) + "    gp.step()"
    run(*RUN, "--warmup", "3", "--iterations", "4", "--", *script(source))
    assert [row.kernels for row in gp.load("out.json.gz").steps()] == [1] * 4


def test_a_python_without_numpy_is_traced_by_injection():
    run(*RUN, "--", sys.executable, "-m", "venv", "--without-pip", "bare")
    run(*RUN, "--", "bare/bin/python", script(LAUNCHES.format(9))[1])
    assert gp.load("out.json.gz").summary().kernels == 9


def test_another_tool_is_left_alone(program):
    env = environment(CUDA_INJECTION64_PATH="/opt/tool.so")
    done = run(*RUN, "--", "sh", "-c", f"echo $CUDA_INJECTION64_PATH; {program}", env=env, status=4)
    assert done.stdout == "/opt/tool.so\n"
    assert "Not traced: another tool is injected" in done.stderr


def test_mistakes_are_named_before_anything_runs():
    assert "cannot run 'nowhere'" in run(*RUN, "--", "nowhere", status=127).stderr
    assert "Give a command" in run(*RUN, status=2).stderr
    assert "does not exist" in run(*GPUPROF, "run", "--export", "no/a.json", "touch", "ran", status=2).stderr
    assert not os.path.exists("ran")


def test_a_cell_merges_its_own_work_a_script_and_a_program(gpu, shell, program):
    before = dict(os.environ)
    shell.user_ns["gpu"] = gpu
    python, path = script(LAUNCHES.format(12))
    shell.run_cell(f"%%gputrace -o trace\ngpu.launch()\n!{python} {path}\n!{program}").raise_error()
    trace = shell.user_ns["trace"]
    assert sorted(kernels_by_process(trace, "pid").values()) == [1, 12, 25]
    kernels = trace.to_pandas().query("name in ('kernel', 'compiled')").sort_values("start_ns")
    assert list(kernels.name) == ["kernel"] * 13 + ["compiled"] * 25
    assert [device.processes for device in trace.summary().devices] == [3]
    assert dict(os.environ) == before


def test_a_child_that_outlives_the_cell_hands_over_and_detaches(gpu, shell):
    source = (
        LAUNCHES.format(6)
        + "print(flush=True)\ninput()\nimport time; time.sleep(0.1)\nprint(gpu.get('attached'))"
    )
    shell.user_ns["command"] = script(source)
    shell.run_cell(
        "%%gputrace -o trace\nfrom subprocess import Popen, PIPE\n"
        "child = Popen(command, stdin=PIPE, stdout=PIPE, text=True)\nchild.stdout.readline()"
    ).raise_error()
    assert shell.user_ns["child"].communicate("\n")[0] == "0\n"
    summary = shell.user_ns["trace"].summary()
    assert (summary.kernels, summary.warnings) == (6, [])


@pytest.mark.parametrize(
    ("stuck", "cause"),
    [
        ("ctypes.PyDLL(None).system(b'echo; read line')", "it may be holding the GIL"),
        ("time.sleep(1.5); os.system(f'kill -STOP {os.getpid()}; echo')", "it is stopped"),
        ("ctypes.CDLL(None).system(b'echo; read line')", ""),
        ("print(flush=True); time.sleep(99)", ""),
    ],
)
def test_a_child_that_is_stuck_does_not_hold_the_cell(gpu, shell, stuck, cause):
    shell.user_ns["command"] = script(f"import ctypes, os, time\n{LAUNCHES.format(6)}{stuck}")
    began = time.monotonic()
    shell.run_cell(
        "%%gputrace -o trace --timeout 90s\nfrom subprocess import Popen, PIPE\n"
        "child = Popen(command, stdin=PIPE, stdout=PIPE)\nchild.stdout.readline()"
    ).raise_error()
    with shell.user_ns["child"] as child:
        assert child.poll() is None
        child.kill()
    assert time.monotonic() - began < 60
    trace = shell.user_ns["trace"]
    assert [(row.line, row.kernels) for row in trace.lines()] == [(4, 6)]
    said = " ".join(trace.summary().warnings)
    assert f"still alive, but did not answer when the trace ended ({cause})" in said if cause else not said
    assert "killed" not in said
    assert trace._events.provenance.cut_short == ("incomplete" in said) == (cause == "it is stopped")


def test_a_child_whose_gpu_is_still_working_is_waited_for(gpu, shell):
    source = "from cupy import gpu\ngpu.launch('long', 3 * 10**9)\nprint(flush=True)\ninput()"
    shell.user_ns["command"] = script(source)
    shell.run_cell(
        "%%gputrace -o trace\nfrom subprocess import Popen, PIPE\n"
        "child = Popen(command, stdin=PIPE, stdout=PIPE)\nchild.stdout.readline()"
    ).raise_error()
    shell.user_ns["child"].communicate(b"\n")
    summary = shell.user_ns["trace"].summary()
    assert (summary.kernels, summary.warnings) == (1, [])


def test_a_compiled_program_that_outlives_the_cell_hands_over_and_stops_recording(gpu, shell):
    source = """
        #include <stdio.h>
        int cuInit(unsigned);
        long standin_get(const char *);
        void standin_launch(const char *, unsigned long, unsigned);
        int main(void) {
            cuInit(0);
            for (int i = 0; i < 6; i++) standin_launch("compiled", 1000, 7);
            puts("launched"), fflush(stdout), getchar();
            return standin_get("subscribed");
        }
    """
    run("cc", write(Path("main.c"), source), *standin.link_flags())
    shell.run_cell(
        "%%gputrace -o trace\nfrom subprocess import Popen, PIPE\n"
        "child = Popen('./a.out', stdin=PIPE, stdout=PIPE)\nchild.stdout.readline()"
    ).raise_error()
    shell.user_ns["child"].communicate(b"\n")
    assert shell.user_ns["child"].returncode == 0
    summary = shell.user_ns["trace"].summary()
    assert (summary.kernels, summary.warnings) == (6, [])


def test_torchrun_writes_a_file_for_each_rank():
    pytest.importorskip("torch")
    source = """
        import torch.distributed as dist
        from cupy import gpu

        dist.init_process_group("gloo")
        for _ in range(10 + dist.get_rank()):
            gpu.launch()
        dist.barrier()
        dist.destroy_process_group()
    """
    os.mkdir("out")
    run(*isolated(*GPUPROF, "run", "--export", "out/{rank}.json.gz", "--", *torchrun(2, script(source)[1])))
    assert sorted(os.listdir("out")) == ["0.json.gz", "1.json.gz"]
    assert kernels_by_process(gp.load("out").timeline(0, 1)) == {0: 10, 1: 11}


def test_in_a_real_kernel_with_steps_counted_in_the_child(tmp_path):
    from tests.support.notebooks import run_cells, text_of

    python, path = script(
        "import gpuprof_ext as gp\n" + LAUNCHES.format(40) + "    gp.step()\nprint('trained')"
    )
    cells = "%load_ext gpuprof_ext", f"%%gputrace --iterations 5\n!{python} {path}"
    shown = text_of(run_cells(*cells, folder=tmp_path)[1])
    assert "trained" in shown
    assert "5 kernels" in shown
    assert "Warning" not in shown


def test_a_crash_before_anything_was_flushed_is_not_read_as_no_work():
    said = run(*RUN, "--", *script(LAUNCHES.format(3) + "import os\nos._exit(1)"), status=1).stderr
    assert "incomplete" in said
