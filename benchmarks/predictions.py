"""What the replay predicts, beside what each remedy really gains.

    python -m benchmarks.predictions [GROUP...]    # needs a GPU to itself; records into $GPUPROF_RESULTS
    python -m benchmarks.predictions FOLDER        # judges such recordings again, without a GPU

A group is a module of benchmarks/loops.

Targets: the step time after a remedy has a median error of at most 10%, and 25% at worst. Eight gains in
ten are within 20%.
"""

import gc
import json
import os
import sys
import time
import traceback
from importlib import import_module
from pathlib import Path
from statistics import median

import gpuprof_ext as gp

GROUPS = ("faulty", "models", "busy", "busy_models")
UNTRACED_RUNS = 2  # on either side of the traced one


def measure(step, steps, path):
    """Saves a trace, and beside it the wall time with and without tracing."""
    import torch

    def timed():
        began = time.perf_counter_ns()
        torch.zeros(1, device="cuda")  # a trace begins with its first GPU event, not with the host's work
        for _ in range(steps):
            step()
            gp.step()
        torch.cuda.synchronize()
        return time.perf_counter_ns() - began

    timed()
    untraced = [timed() for _ in range(UNTRACED_RUNS)]
    with gp.record() as recording:
        traced = timed()
    untraced += [timed() for _ in range(UNTRACED_RUNS)]
    recording.trace.save(f"{path}.json.gz")
    return {"steps": steps, "untraced_ns": untraced, "traced_ns": traced}


def record_loop(loop, folder):
    import torch

    runs = {}
    for fixed in dict.fromkeys([(), *((fault,) for fault in loop.faults), loop.faults]):
        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.allow_tf32 = True
        name = "+".join(fixed) or "before"
        runs[name] = measure(loop.make(fixed), loop.steps, folder / f"{loop.make.__name__}.{name}")
    torch.cuda.empty_cache()
    return {"held_aside": loop.held_aside, "runs": runs}


def loops_of(*groups):
    from benchmarks.loops.faulty import LOOPS

    modules = [import_module(f"benchmarks.loops.{group}").__name__ for group in groups]
    return {name: loop for name, loop in LOOPS.items() if loop.make.__module__ in modules}


def record(groups, folder):
    began, results = time.monotonic(), {}
    for name, loop in loops_of(*groups).items():
        gc.collect()
        gc.freeze()
        try:
            results[name] = record_loop(loop, folder)
        except Exception:
            traceback.print_exc()
        print(f"{name}: done after {time.monotonic() - began:.1f} s")
        (folder / "measured.json").write_text(json.dumps(results, indent=1))


def judge_loop(name, runs, folder):
    """For each remedy, the relative errors of the step time and of the gain."""
    trace, steps = gp.load(folder / f"{name}.before.json.gz"), runs["before"]["steps"]
    found, before = {row.rule: row for row in trace.findings()}, median(runs["before"]["untraced_ns"])
    for remedy in list(runs)[1:]:
        rules, after = remedy.split("+"), median(runs[remedy]["untraced_ns"])
        replay = trace.what_if(*(found[rule] for rule in rules if rule in found))
        left = {row.rule for row in gp.load(folder / f"{name}.{remedy}.json.gz").findings()}
        gain, predicted = before - after, replay.before_ns - replay.after_ns
        errors = replay.after_ns / after - 1, predicted / gain - 1
        pairs = (replay.before_ns, before), (replay.after_ns, after), (predicted, gain)
        state = "NOT FOUND" if set(rules) - set(found) else "STAYS" if left & set(rules) else "gone"
        times = (f"{ours / steps / 1e6:7.2f} {real / steps / 1e6:7.2f} " for ours, real in pairs)
        print(f"{name:35}{remedy:30}", *times, *(f"{error:+6.0%}" for error in errors), state)
        yield [abs(error) for error in errors]


def judge(folder):
    results = json.loads((folder / "measured.json").read_text())
    for held_aside in (False, True):
        chosen = {
            name: each["runs"] for name, each in results.items() if each.get("held_aside") is held_aside
        }
        if not chosen:
            continue
        print("\nms a step, predicted and measured: before, after, gain. Then the errors of the last two.")
        times, gains = zip(
            *(e for name in chosen for e in judge_loop(name, chosen[name], folder)), strict=True
        )
        print(
            f"{'Held aside' if held_aside else 'Tuned on'}: median error {median(times):.1%}, worst "
            f"{max(times):.1%}; {sum(error <= 0.2 for error in gains)} of {len(gains)} gains within 20%"
        )


if __name__ == "__main__":
    if set(sys.argv[1:]) - set(GROUPS):
        judge(Path(sys.argv[1]))
    else:
        target = Path(os.environ.get("GPUPROF_RESULTS", "out/gpu")) / "predictions"
        target.mkdir(parents=True, exist_ok=True)
        record(sys.argv[1:] or GROUPS, target)
        print(f"Recorded. To judge it: python -m benchmarks.predictions {target}")
        judge(target)
