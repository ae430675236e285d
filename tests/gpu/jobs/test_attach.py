import json
import sys

import pytest

import gpuprof_ext as gp
from tests.support.jobs import GPUPROF, isolated, private_sockets, run, running, write

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    script = write(
        tmp_path_factory.mktemp("job") / "train.py",
        """
        import time, torch, torch.distributed as dist, gpuprof_ext as gp
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        x = torch.zeros(256, device="cuda")
        dist.all_reduce(x)
        print("running", flush=True)
        while True:
            for _ in range(50):
                x.add_(1)
            time.sleep(0.002)
            gp.step()
        """,
    )
    command = isolated(*GPUPROF, "run", "--listen", "--", sys.executable, script, required=False)
    with pytest.MonkeyPatch.context() as patch, private_sockets(patch), running(*command) as process:
        assert "running\n" in iter(process.stdout.readline, "")
        yield process


def attach(job, tmp_path, *options):
    done = run(*GPUPROF, "attach", "--pids", job.pid, "--export", tmp_path / "window.json", *options)
    print(done.stdout[:1500], done.stderr)
    return gp.load(tmp_path / "window.json")


def test_attaches_in_a_row_hold_exactly_their_steps(job, tmp_path):
    # After a warm-up of one step, the job's thread wants the window open as soon as the recording exists.
    for warmup in [("--warmup", 1), ()] * 4:
        trace = attach(job, tmp_path, "--iterations", 10, *warmup)
        assert (trace.summary().kernels, trace.summary().warnings) == (500, [])
        assert [(row.line, row.kernels) for row in trace.lines() if row.kernels] == [(8, 500)]


def test_operators_and_memory_on_demand_twice(job, tmp_path):
    for _ in range(2):
        trace = attach(job, tmp_path, "--iterations", 2, "--record-shapes", "--profile-memory")
        assert {row.name: row.kernels for row in trace.operators()}["aten::add_"] == 100
        assert trace._events.counters
    assert not attach(job, tmp_path, "--duration-ms", 50).operators()


def test_flight_recorder_of_nccl(job, tmp_path):
    done = run(*GPUPROF, "attach", "--all", "--flight-recorder", "--json", "--export", tmp_path / "dumps")
    print(done.stdout, done.stderr)
    hang = json.loads(done.stdout)
    assert (hang["ranks"], hang["culprits"], hang["warnings"]) == ([0], [], [])


def test_an_attach_starts_at_a_round_step(job, tmp_path):
    trace = attach(job, tmp_path, "--iterations", 3, "--profile-start-iteration-roundup", 50)
    assert [(row.step % 50, row.kernels) for row in trace.steps()] == [(0, 50), (1, 50), (2, 50)]
