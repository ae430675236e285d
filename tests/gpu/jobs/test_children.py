import signal
import sys

import pytest

import gpuprof_ext as gp
from tests.support.jobs import GPUPROF, isolated, kernels_by_process, run, torchrun, write
from tests.support.notebooks import run_cells, text_of

pytestmark = pytest.mark.gpu


def traced_cell(shell, cell):
    shell.run_cell(f"%%gputrace -o trace\n{cell}").raise_error()
    return shell.user_ns["trace"]


def test_python_script_that_chooses_its_gpu_late_and_forks(shell, tmp_path):
    script = write(
        tmp_path / "train.py",
        """
        import multiprocessing, os, sys, torch
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        def use_gpu():
            torch.empty(8, device="cuda").fill_(1).add_(1).cpu()
        child = multiprocessing.get_context("fork").Process(target=use_gpu)
        child.start(), child.join()
        if not os.fork():
            use_gpu()
            sys.exit()
        os.wait()
        x = torch.empty(256, device="cuda")
        for batch in torch.utils.data.DataLoader(range(1000), num_workers=2, multiprocessing_context="fork"):
            x.add_(1)
        """,
    )
    trace = traced_cell(shell, f"!{sys.executable} {script}")
    assert sorted(kernels_by_process(trace, "pid").values()) == [2, 2, 1000]
    assert {(row.line, row.kernels) for row in trace.lines() if row.line and row.kernels} == {
        (4, 2),
        (13, 1000),
    }
    assert trace.summary().warnings == []


def test_a_cell_that_forks_its_ranks_as_notebook_launchers_do(tmp_path):
    cell = """%%gputrace --ops --warmup 2 --iterations 3 --export out.json.gz
def train(rank):
    os.environ["RANK"] = str(rank)
    x = torch.empty(256, device="cuda")
    for _ in range(9):
        for _ in range(1 + rank):
            x.add_(1)
        gp.step()
torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")"""
    first = "import os, torch, gpuprof_ext as gp\n%load_ext gpuprof_ext"
    last = "%gputrace --export later.json.gz x = torch.empty(8, device='cuda').add_(1)"
    print(text_of(run_cells(first, cell, last, folder=tmp_path)[1]))
    trace = gp.load(tmp_path / "out.json.gz")
    assert kernels_by_process(trace) == {0: 3, 1: 6}
    assert [(row.source.strip(), row.kernels) for row in trace.lines() if row.kernels] == [("x.add_(1)", 9)]
    assert [(row.name, row.kernels) for row in trace.operators()] == [("aten::add_", 9)]
    assert trace.summary().warnings == []
    assert gp.load(tmp_path / "later.json.gz").summary().kernels == 1


def test_a_cell_that_forks_and_then_starts_cuda_itself(tmp_path):
    cell = """%%gputrace --export out.json.gz
x = sum(torch.utils.data.DataLoader(range(9), num_workers=4, multiprocessing_context="fork"))
!true
x = torch.empty(8, device="cuda").add_(1).add_(1)"""
    run_cells("import torch\n%load_ext gpuprof_ext", cell, folder=tmp_path)
    summary = gp.load(tmp_path / "out.json.gz").summary()
    assert (summary.kernels, summary.warnings) == (2, [])


def test_the_portable_collector_in_a_cell_that_starts_cuda_and_then_a_child(tmp_path):
    pytest.importorskip("cupti")
    work = "import torch; torch.empty(8, device='cuda').add_(1)"
    cell = f"%%gputrace --collector portable --export out.json.gz\n{work};\n"
    cell += f"!{sys.executable} {write(tmp_path / 'child.py', f'{work}.add_(1)')}"
    run_cells("import torch\n%load_ext gpuprof_ext", cell, folder=tmp_path)
    assert sorted(kernels_by_process(gp.load(tmp_path / "out.json.gz"), "pid").values()) == [1, 2]


def test_program_built_by_nvcc(shell, tmp_path):
    source = write(
        tmp_path / "main.cu",
        """
        #include <stdio.h>
        __global__ void touch(float *x) { x[threadIdx.x] += 1; }
        int main(int outlives, char **) {
            float *x;
            cudaMalloc(&x, 1024);
            for (int i = 0; i < 777; i++) touch<<<1, 256>>>(x);
            if (outlives > 1) {
                puts("launched"), fflush(stdout), getchar();
                for (int i = 0; i < 9999; i++) touch<<<1, 256>>>(x);
            }
            return outlives > 1 ? cudaDeviceSynchronize() : 3;
        }
        """,
    )
    run("nvcc", "-arch=native", source, "-o", tmp_path / "a.out")
    trace = traced_cell(shell, f"!{tmp_path}/a.out")
    assert [(row.name, row.count) for row in trace.kernels()] == [("touch(float*)", 777)]
    assert trace.summary().warnings == []
    print(run(*GPUPROF, "run", "--export", tmp_path / "a.json", "--", tmp_path / "a.out", status=3).stderr)
    assert gp.load(tmp_path / "a.json").summary().kernels == 777

    shell.user_ns["command"] = [tmp_path / "a.out", "outlive"]
    start = "from subprocess import Popen, PIPE\nchild = Popen(command, stdin=PIPE, stdout=PIPE)"
    summary = traced_cell(shell, f"{start}\nchild.stdout.readline()").summary()
    shell.user_ns["child"].communicate(b"\n")
    assert (summary.kernels, summary.warnings, shell.user_ns["child"].returncode) == (777, [], 0)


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
