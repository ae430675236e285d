"""What the replay predicts, beside what each remedy really gains.

    python -m benchmarks.predictions [GROUP...]    # needs a GPU to itself; records into $GPUPROF_RESULTS
    python -m benchmarks.predictions FOLDER        # judges such recordings again, without a GPU

A group is a module of benchmarks/loops.

A shared host changes its pace by half from one second to the next. So a faulty loop's steps are repeated
until they last 150 ms, and it takes turns with its remedies for 3 to 13 rounds: until the untraced times and
the predictions each have a standard error of 3%. Whether the two agree plays no part in that. The median
prediction is set beside the median of the untraced runs. The errors of the single traces, which are what a
user gets, are given too.

Targets: the step time after a remedy has a median error of at most 10%, and 25% at worst. Eight gains in
ten are within 20%.
"""

import gc
import json
import math
import os
import sys
import time
import traceback
from importlib import import_module
from itertools import chain
from pathlib import Path
from statistics import median

import numpy as np

import gpuprof_ext as gp

GROUPS = ("faulty", "models", "busy", "busy_models", "applied", "variations", "trials")
FEWEST_ROUNDS, MOST_ROUNDS = 3, 13
SHORTEST_NS = 150_000_000
STANDARD_ERROR = 0.03


def trace_path(stem, take=0):
    return f"{stem}.{take}.json.gz" if take else f"{stem}.json.gz"


class Variant:
    """A loop with some of its remedies applied, and its times."""

    def __init__(self, loop, fixed):
        import torch

        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.allow_tf32 = True
        self.step, self.steps = loop.make(fixed), loop.steps
        self.precision = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
        self.untraced, self.traced, self.traces = [], [], []

    def _timed(self):
        import torch

        began = time.perf_counter_ns()
        torch.zeros(1, device="cuda")  # a trace runs from its first GPU event to its last
        for _ in range(self.steps):
            self.step()
            gp.step()
        torch.zeros(1, device="cuda")
        torch.cuda.synchronize()
        return time.perf_counter_ns() - began

    def warm_up(self):
        """The other variants have had the settings, the caches and the allocator."""
        import torch

        torch.set_float32_matmul_precision(self.precision[0])
        torch.backends.cudnn.allow_tf32 = self.precision[1]
        self._timed()

    def steps_lasting(self, duration_ns):
        self.warm_up()
        return self.steps * math.ceil(duration_ns / self._timed())

    def time_untraced(self):
        self.untraced.append(self._timed())

    def trace(self):
        with gp.record() as recording:
            self.traced.append(self._timed())
        self.traces.append(recording.trace)
        return recording.trace

    def save(self, stem):
        for take, trace in enumerate(self.traces):
            trace.save(trace_path(stem, take))
        return {"steps": self.steps, "untraced_ns": self.untraced, "traced_ns": self.traced}


def is_settled(times):
    return np.std(np.log(times), ddof=1) <= STANDARD_ERROR * math.sqrt(len(times))


def record_loop(loop, folder):
    import torch

    remedies = dict.fromkeys([(), *((fault,) for fault in loop.faults), loop.faults])
    variants = {"+".join(fixed) or "before": Variant(loop, fixed) for fixed in remedies}
    faulty, *cured = variants.values()
    if "first-call" not in loop.faults:  # repeated, it would be another fault
        steps = faulty.steps_lasting(SHORTEST_NS)
        for variant in variants.values():
            variant.steps = steps
    predicted = {fixed: [] for fixed in remedies if fixed}
    for done in range(1, MOST_ROUNDS + 1):
        for variant in (*cured, faulty):
            variant.warm_up()
            variant.time_untraced()
        trace = faulty.trace()
        findings = trace.findings()
        for fixed, times in predicted.items():
            times.append(predict(trace, findings, set(fixed))[0].after_ns)
        series = [*(each.untraced for each in variants.values()), *predicted.values()]
        if done >= FEWEST_ROUNDS and all(map(is_settled, series)):
            break
    for variant in cured:
        variant.warm_up()
        variant.trace()
    runs = {name: each.save(folder / f"{loop.make.__name__}.{name}") for name, each in variants.items()}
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


def predict(trace, findings, rules):
    """The replay, and whether each rule was found."""
    found = [row for row in findings if row.rule in rules]
    return trace.what_if(*found), {row.rule for row in found} == rules


def judge_loop(name, runs, folder):
    """For each remedy, the errors of the step time and the gain: of the medians, then of each trace."""
    steps, before = runs["before"]["steps"], median(runs["before"]["untraced_ns"])
    takes = range(len(runs["before"]["traced_ns"]))
    traces = [gp.load(trace_path(folder / f"{name}.before", take)) for take in takes]
    diagnosed = [(trace, trace.findings()) for trace in traces]
    for remedy in list(runs)[1:]:
        rules, after = set(remedy.split("+")), median(runs[remedy]["untraced_ns"])
        replays, found = zip(*(predict(*each, rules) for each in diagnosed), strict=True)
        left = {row.rule for row in gp.load(trace_path(folder / f"{name}.{remedy}")).findings()}
        ours = np.array([(each.before_ns, each.after_ns, each.before_ns - each.after_ns) for each in replays])
        middle, real = np.median(ours, axis=0), np.array([before, after, before - after])
        errors, error = (ours / real - 1)[:, 1:], (middle / real - 1)[1:]
        pairs = zip(middle, real, strict=True)
        state = "STAYS" if left & rules else "gone" if all(found) else f"FOUND IN {sum(found)}"
        times = (f"{one / steps / 1e6:7.2f} {other / steps / 1e6:7.2f} " for one, other in pairs)
        print(f"{name:35}{remedy:30}", *times, *(f"{each:+6.0%}" for each in error), state)
        yield error, errors


def summary(errors):
    times, gains = ([abs(error) for error in column] for column in zip(*errors, strict=True))
    return (
        f"median error {median(times):.1%}, worst {max(times):.1%}, {sum(error > 0.25 for error in times)} "
        f"over 25%; {sum(error <= 0.2 for error in gains)} of {len(gains)} gains within 20%"
    )


def judge(folder):
    results = json.loads((folder / "measured.json").read_text())
    for held_aside in (False, True):
        chosen = {
            name: each["runs"] for name, each in results.items() if each.get("held_aside") is held_aside
        }
        if not chosen:
            continue
        print("\nms a step, predicted and measured: before, after, gain. Then the errors of the last two.")
        medians, singles = zip(
            *(e for name in chosen for e in judge_loop(name, chosen[name], folder)), strict=True
        )
        print(f"{'Held aside' if held_aside else 'Tuned on'}: {summary(medians)}")
        print(f"Its single traces: {summary(chain(*singles))}")


if __name__ == "__main__":
    if set(sys.argv[1:]) - set(GROUPS):
        judge(Path(sys.argv[1]))
    else:
        target = Path(os.environ.get("GPUPROF_RESULTS", "out/gpu")) / "predictions"
        target.mkdir(parents=True, exist_ok=True)
        record(sys.argv[1:] or GROUPS, target)
        print(f"Recorded. To judge it: python -m benchmarks.predictions {target}")
        judge(target)
