import signal
import sys

import pytest

import gpuprof_ext as gp
from tests.support.jobs import GPUPROF, isolated, kernels_by_process, run, torchrun, write

pytestmark = pytest.mark.gpu


def traced_cell(shell, cell):
    shell.run_cell(f"%%gputrace -o trace\n{cell}").raise_error()
    return shell.user_ns["trace"]


def test_python_script_that_chooses_its_gpu_late_and_forks(shell, tmp_path):
    script = write(
        tmp_path / "train.py",
        """
        import multiprocessing, os, torch
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        def use_gpu():
            torch.empty(8, device="cuda").fill_(1).sum().item()
        child = multiprocessing.get_context("fork").Process(target=use_gpu)
        child.start(), child.join(30), child.kill()
        open(__file__ + ".forked", "w").write(str(child.exitcode))
        x = torch.empty(256, device="cuda")
        for batch in torch.utils.data.DataLoader(range(1000), num_workers=2, multiprocessing_context="fork"):
            x.add_(1)
        open(__file__ + ".done", "w").write(str(os.getpid()))
        """,
    )
    trace = traced_cell(shell, f"!{sys.executable} {script}")
    print(kernels_by_process(trace, "pid"), trace.summary().warnings)
    assert kernels_by_process(trace, "pid")[int((tmp_path / "train.py.done").read_text())] == 1000
    assert (10, 1000) in [(row.line, row.kernels) for row in trace.lines()]
    assert (tmp_path / "train.py.forked").read_text() == "0"
    assert len(kernels_by_process(trace, "pid")) == 2 or "forked" in trace.summary().warnings[0]


def test_program_built_by_nvcc(shell, tmp_path):
    source = write(
        tmp_path / "main.cu",
        """
        __global__ void touch(float *x) { x[threadIdx.x] += 1; }
        int main() {
            float *x;
            cudaMalloc(&x, 1024);
            for (int i = 0; i < 777; i++) touch<<<1, 256>>>(x);
            return 3;
        }
        """,
    )
    run("nvcc", "-arch=native", source, "-o", tmp_path / "a.out")
    trace = traced_cell(shell, f"!{tmp_path}/a.out")
    assert [(row.name, row.count) for row in trace.kernels()] == [("touch(float*)", 777)]
    assert trace.summary().warnings == []
    print(run(*GPUPROF, "run", "--export", tmp_path / "a.json", "--", tmp_path / "a.out", status=3).stderr)
    assert gp.load(tmp_path / "a.json").summary().kernels == 777


def test_killed_child_leaves_what_it_had_flushed(tmp_path):
    script = write(
        tmp_path / "dies.py",
        """
        import os, time, cupy
        x = cupy.empty(256, "float32")
        for _ in range(500):
            x += 1
        time.sleep(2)
        os.kill(os.getpid(), 9)
        """,
    )
    export = tmp_path / "dies.json.gz"
    print(
        run(*GPUPROF, "run", "--export", export, "--", sys.executable, script, status=-signal.SIGKILL).stderr
    )
    summary = gp.load(export).summary()
    assert summary.kernels == 500
    assert "incomplete" in " ".join(summary.warnings)


def test_torchrun_with_two_processes(tmp_path):
    script = write(
        tmp_path / "train.py",
        """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        x = torch.empty(256, device="cuda")
        for _ in range(1000 + dist.get_rank()):
            x.add_(1)
        dist.barrier()
        dist.destroy_process_group()
        """,
    )
    (tmp_path / "out").mkdir()
    command = (
        *GPUPROF,
        "run",
        "--ops",
        "--export",
        tmp_path / "out/{rank}.json.gz",
        "--",
        *torchrun(2, script),
    )
    print(run(*isolated(*command, required=False)).stderr)
    job = gp.load(tmp_path / "out")
    assert {row.rank: row.kernels for row in job.ranks()} == {0: 1000, 1: 1001}
    assert ("aten::add_", 1001) in [(row.name, row.kernels) for row in job.timeline(1).operators()]
