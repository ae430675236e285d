"""A real Ray cluster of two nodes."""

import json
import sys
import time
from contextlib import ExitStack

import pytest

import gpuprof_ext as gp
from gpuprof_ext.cli import main
from tests.support.jobs import GPUPROF, environment, kernels_by_process, require_isolation, run, running
from tests.support.jobs_generated import US, generate, save_all

require_isolation()
import ray  # noqa: E402
from ray.cluster_utils import Cluster  # noqa: E402

HOOK = {"worker_process_setup_hook": "gpuprof_ext.listen"}


@pytest.fixture(scope="module", autouse=True)
def cluster():
    cluster = Cluster()
    try:
        small = {"num_cpus": 1, "object_store_memory": 10**8, "node_ip_address": "127.0.0.1"}
        cluster.add_node(resources={"a": 9}, include_dashboard=False, **small)
        cluster.add_node(resources={"b": 9}, **small)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


@pytest.fixture
def connect(cluster):
    with ExitStack() as stack:

        def connect(as_client=False, **options):
            if not as_client:
                return ray.init(address=cluster.address, **options)
            # Ray's usual proxy forks a server for each client, and that fork hangs now and then.
            server = "ray.util.client.server", "--mode=legacy", "--host=127.0.0.1", "--port=10001"
            stack.enter_context(running(sys.executable, "-m", *server, f"--address={cluster.address}"))
            return ray.init(address="ray://127.0.0.1:10001")

        yield connect
        ray.shutdown()


def trainers():
    @ray.remote(num_cpus=0)
    class Trainer:
        def train(self, count):
            import os

            from cupy import gpu

            for _ in range(count):
                gpu.launch()
            return os.getpid()

        def import_slowly(self, seconds):
            def delay(event, arguments):
                if event == "import" and arguments[0] == "gpuprof_ext.remote.attach.listener":
                    time.sleep(seconds)

            sys.addaudithook(delay)

        def take_steps(self, steps):
            for _ in range(steps):
                self.train(1)
                gp.step()
                time.sleep(0.002)

        def train_on(self, count):
            while True:
                self.train(count)
                gp.step()
                time.sleep(0.002)

    actors = [Trainer.options(resources={node: 1}).remote() for node in "ab"]
    return actors, ray.get([actor.train.remote(1) for actor in actors])


@pytest.mark.parametrize("as_client", [False, True])
def test_actors_on_both_nodes_need_no_preparation_and_then_are_traced_while_busy(shell, connect, as_client):
    connect(as_client)
    actors, pids = trainers()
    shell.user_ns.update(ray=ray, a=actors[0], b=actors[1])
    shell.run_cell("%%gputrace --ray\nray.get([a.train.remote(11), b.train.remote(22)])").raise_error()
    assert kernels_by_process(gp.last(), "pid") == dict(zip(pids, (11, 22), strict=True))
    assert gp.last().summary().warnings == []

    shell.run_cell("%%gputrace --ray --watch\nray.get([a.take_steps.remote(20), b.take_steps.remote(20)])")
    assert sorted((row.pid, row.step) for row in gp.last().windows()) == [(pid, 5) for pid in sorted(pids)]
    assert len(gp.last().steps()) == 40
    assert [each for each in gp.last().summary().warnings if "NVML" not in each] == []

    for actor in actors:
        actor.train_on.remote(2)
    shell.run_line_magic("gputrace", "--ray --iterations 5")
    assert kernels_by_process(gp.last(), "pid") == dict.fromkeys(pids, 10)


def test_actors_that_were_busy_from_the_start(connect, cluster, tmp_path):
    connect(runtime_env=HOOK)
    actors, pids = trainers()
    for actor in actors:
        actor.train_on.remote(3)
    words = "attach", "--ray", "--iterations", 4, "--export", tmp_path / "ray.json"
    run(*GPUPROF, *words, env=environment(RAY_ADDRESS=cluster.address))
    assert kernels_by_process(gp.load(tmp_path / "ray.json"), "pid") == dict.fromkeys(pids, 12)


def test_tasks_whose_workers_start_and_end_within_the_cell(shell, connect):
    connect(runtime_env=HOOK)

    @ray.remote(max_calls=1, resources={"b": 1})
    def task(count):
        from cupy import gpu

        for _ in range(count):
            gpu.launch()

    shell.user_ns.update(ray=ray, task=task)
    shell.run_cell("%%gputrace --ray\nray.get([task.remote(7), task.remote(8)])").raise_error()
    assert sorted(kernels_by_process(gp.last(), "pid").values()) == [7, 8]
    assert gp.last().summary().warnings == []


def test_a_busy_actor_that_cannot_be_reached_is_named_with_the_remedy(shell, connect):
    connect()
    actors, pids = trainers()
    actors[0].train_on.remote(1)
    shell.user_ns.update(ray=ray, b=actors[1])
    shell.run_cell("%%gputrace --ray\nray.get(b.train.remote(5))").raise_error()
    assert kernels_by_process(gp.last(), "pid") == {pids[1]: 5}
    (warning,) = gp.last().summary().warnings
    assert f"Trainer {pids[0]}" in warning
    assert "worker_process_setup_hook" in warning


def test_an_idle_actor_that_is_slow_to_import_is_waited_for(shell, connect):
    connect()
    actors, pids = trainers()
    ray.get(actors[0].import_slowly.remote(8))
    shell.user_ns.update(ray=ray, a=actors[0])
    shell.run_cell("%%gputrace --ray\nray.get(a.train.remote(5))").raise_error()
    assert gp.last().summary().warnings == []
    assert kernels_by_process(gp.last(), "pid") == {pids[0]: 5}


def test_ranks_are_reduced_on_ray(connect, tmp_path, capsys):
    connect()
    save_all(generate(4, late={2: 300 * US}), tmp_path)
    (tmp_path / "rank0.json.gz").write_bytes(b"damaged")
    assert gp.load(tmp_path, engine="ray").ranks() == gp.load(tmp_path).ranks()
    capsys.readouterr()
    assert main(["ranks", str(tmp_path), "--engine", "ray", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["stragglers"], result["missing"]) == ([2], [0])
