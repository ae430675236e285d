"""Time and memory from the end of 200,000 launches to a table and a file, beside torch.profiler.

    python -m benchmarks.after_the_cell

Each tool runs in a process of its own. So does the operator table of five ResNet-50 steps.

Targets, as ratios to torch.profiler: 100 for the kernel table, 5 for the export, 8 for memory, and 20 for the
operator table. The last has little margin on a busy host.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time

KERNELS = 200_000


def timed(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def measure(tool, task, path):
    import torch
    from torch.profiler import ProfilerActivity, profile

    import gpuprof_ext as gp
    from benchmarks.loops import workloads

    ops = task == "operators"
    run = workloads.resnet() if ops else workloads.launch(KERNELS)
    run()
    torch.cuda.synchronize()
    before = peak_bytes()
    if tool == "gpuprof":
        tracer = gp.record(ops=ops)
        table = lambda: tracer.trace.operators() if ops else tracer.trace.kernels()  # noqa: E731
        export = lambda: tracer.trace.save(path)  # noqa: E731
    else:
        tracer = profile(activities=[ProfilerActivity.CUDA, *[ProfilerActivity.CPU] * ops])
        table, export = tracer.key_averages, lambda: tracer.export_chrome_trace(path)
    tracer.start()
    run()
    torch.cuda.synchronize()
    figures = {"table s": timed(tracer.stop) + timed(table)}
    if not ops:
        figures |= {"export s": timed(export), "added MB": (peak_bytes() - before) / 1e6}
    print(json.dumps(figures))


def main():
    with tempfile.TemporaryDirectory() as folder:
        # The short task comes last, when scripts/gpu has the fewest tests running beside it.
        for task in ("kernels", "operators"):
            commands = (
                [sys.executable, "-m", __spec__.name, tool, task, f"{folder}/{tool}.json.gz"]
                for tool in ("gpuprof", "torch.profiler")
            )
            children = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
            ours, theirs = (json.loads(child.communicate()[0].splitlines()[-1]) for child in children)
            for name in ours:
                print(
                    f"{task:10}{name:10} gpuprof {ours[name]:8.3f}  torch.profiler {theirs[name]:9.3f}"
                    f"  {theirs[name] / ours[name]:6.1f} times",
                    flush=True,
                )


if __name__ == "__main__":
    measure(*sys.argv[1:]) if sys.argv[1:] else main()
