import sys

import pytest

from tests.support.jobs import isolated, private_sockets, run, write

pytestmark = pytest.mark.gpu


def test_ray_actor(tmp_path, monkeypatch):
    pytest.importorskip("ray")
    script = write(
        tmp_path / "driver.py",
        """
        import time, ray
        from IPython.core.interactiveshell import InteractiveShell

        @ray.remote(num_gpus=1)
        class Trainer:
            def __init__(self):
                import torch
                self.x = torch.zeros(256, device="cuda")

            def train(self, count):
                for _ in range(count):
                    self.x.add_(1)

            def train_on(self):
                import gpuprof_ext as gp
                while True:
                    self.train(20)
                    time.sleep(0.002)
                    gp.step()

        ray.init(address="local", num_cpus=2, num_gpus=1, include_dashboard=False, object_store_memory=10**8)
        trainer = Trainer.remote()
        ray.get(trainer.train.remote(1))
        shell = InteractiveShell.instance(user_ns={"ray": ray, "trainer": trainer})
        shell.run_line_magic("load_ext", "gpuprof_ext")
        shell.run_cell("%%gputrace --ray -o cell\\nray.get(trainer.train.remote(1234))")
        trainer.train_on.remote()
        shell.run_cell("%gputrace --ray --iterations 5 -o busy")
        print("kernels", [shell.user_ns[name].summary().kernels for name in ("cell", "busy")])
        ray.shutdown()
        """,
    )
    monkeypatch.setenv("HOME", str(tmp_path))  # Ray keeps a token there
    with private_sockets(monkeypatch):
        done = run(*isolated(sys.executable, script))
    print(done.stdout, done.stderr[-2000:])
    assert "kernels [1234, 100]" in done.stdout
