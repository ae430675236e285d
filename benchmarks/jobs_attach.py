"""How fast a listening training loop runs between attaches. Needs a GPU and torch.

    python benchmarks/jobs_attach.py

Two equal processes take turns, and only one listens, so a drift of the machine's speed cancels out.
"""

import os
import select
import statistics
import subprocess
import sys
import tempfile
import time

ROUNDS, STEPS = 150, 2


def train(listens):
    """Reads orders: `round` gives the best of three short timings, and `run` trains until the next order."""
    import torch

    if listens:
        import gpuprof_ext as gp

        gp.listen()
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(8))).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    batch = torch.randn(64, 256, device="cuda")

    def timed_round():
        began = time.perf_counter()
        for _ in range(STEPS):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
        torch.cuda.synchronize()
        return time.perf_counter() - began

    for order in sys.stdin:
        # Waking autograd's thread is most of a short round's noise, so only the traced steps use it.
        with torch.autograd.set_multithreading_enabled(False):
            print(min(timed_round() for _ in range(3)), flush=True)
        while order == "run\n" and not select.select([sys.stdin], [], [], 0)[0]:
            timed_round()


def ask(process, order):
    print(order, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def ratio(subject, control):
    """The median over pairs of rounds, and half the width of its 95% interval."""
    ratios = []
    for pair in range(ROUNDS):
        seconds = {process: ask(process, "round") for process in (subject, control)[:: 1 if pair % 2 else -1]}
        ratios.append(seconds[subject] / seconds[control])
    ratios.sort()
    margin = round(ROUNDS**0.5)
    return statistics.median(ratios), (ratios[ROUNDS // 2 + margin] - ratios[ROUNDS // 2 - margin]) / 2


def main(folder):
    import gpuprof_ext as gp
    from gpuprof_ext.cli import main as gpuprof

    os.environ["GPUPROF_SOCKETS"] = folder
    # Both get the same few cores, or one could sit on slower ones for a whole phase.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-4:])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([sys.executable, __file__, "listen"], **pipes) as subject,
        subprocess.Popen([sys.executable, __file__, "plain"], **pipes) as control,
    ):
        print("round", file=control.stdin, flush=True)
        ask(subject, "round")
        control.stdout.readline()
        for _ in range(2):
            print(
                "before any attach: {:.3f} ± {:.3f} times the other process".format(*ratio(subject, control))
            )
        for attach in (1, 2, 3):
            ask(subject, "run")
            export = f"{folder}/window.json"
            gpuprof(["attach", "--pids", str(subject.pid), "--iterations", "10", "-q", "--export", export])
            after, margin = ratio(subject, control)
            kernels = gp.load(export).summary().kernels
            print(f"after attach {attach}, of {kernels} kernels: {after:.3f} ± {margin:.3f}")
    if subject.returncode:
        sys.exit(f"The listening process ended with status {subject.returncode}.")


if __name__ == "__main__":
    if sys.argv[1:]:
        train(listens=sys.argv[1] == "listen")
    else:
        with tempfile.TemporaryDirectory(dir="/tmp") as temporary:
            main(temporary)
