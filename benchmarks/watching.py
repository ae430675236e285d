"""What --watch costs a training loop, with its windows counted in. Needs a GPU to itself.

    python -m benchmarks.watching [SECONDS_OF_EACH_HOST_BOUND_LOOP]

A host's own speed varies by far more than a percent from run to run, so each cost is set against its close
neighbours within one watched run. The watch's thread takes one look, half a second, and then rests for
as many steps. A look against the rests on either side gives the steady cost. The steps of each window are set
against those nearby. Noting a step's time is in both halves of a pair, so it is timed apart and added.

A second, shorter run hurries the thread: it takes the same samples and readings in about a fifth of the time.
That cost, spread over a look's usual length, is the steady cost too, with a far smaller margin.

Target: under 1% in all.
"""

import sys
import threading
import time
import timeit
from unittest import mock

import numpy as np
import torch

import gpuprof_ext as gp
from benchmarks.loops import workloads
from gpuprof_ext.api.watch import signals
from gpuprof_ext.capture.cupti.state import state
from gpuprof_ext.capture.watch import host

_NEIGHBOURS = 8
_HURRY = 5
# Its pace hardly varies.
_GPU_BOUND_SECONDS = 36


def gpu_bound():
    model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(8))).cuda().bfloat16()
    optimizer = torch.optim.SGD(model.parameters(), 1e-9)
    x = torch.randn(16384, 4096, device="cuda", dtype=torch.bfloat16)

    def step():
        optimizer.zero_grad()
        (loss := model(x).mean()).backward()
        optimizer.step()
        loss.item()

    return step


def small():
    layers = (layer for _ in range(8) for layer in (torch.nn.Linear(256, 256), torch.nn.ReLU()))
    model = torch.nn.Sequential(*layers).cuda()
    optimizer, x = torch.optim.SGD(model.parameters(), 1e-6), torch.randn(64, 256, device="cuda")

    def step():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return step


def noting_seconds():
    """What a watch adds to each step of an optimizer, here of one that has nothing to do."""
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1e-6)

    def usual():
        return np.median(timeit.repeat(optimizer.step, number=10, repeat=200))

    added = []
    for _ in range(5):
        before = usual()
        with gp.record(watch=True):
            watched = usual()
        added.append(watched - (before + usual()) / 2)
    # The host's noise can exceed it, and must not be taken off the other costs.
    return max(np.median(added) / 10, 0)


def watched_by_turns(step, seconds, hurry=1):
    """Each step's time, whether a window was open after it, and the first step of each turn."""
    resting, awake, look = threading.Event(), threading.Semaphore(0), signals.Signals.look
    ends, opened, turns = [time.perf_counter()], [], [0]

    def look_when_woken(self, stopping):
        resting.set()
        awake.acquire()
        return look(self, stopping)

    def take_step():
        step()
        ends.append(time.perf_counter())
        opened.append(bool(state.session))

    # Looks of full length, wherever the rest before them ends.
    clock = mock.Mock(time_ns=int)
    # The thread is awake for half of the time, and is to read NVML as often in that as it always does.
    with (
        mock.patch.object(signals.Signals, "look", look_when_woken),
        mock.patch.object(signals, "_VITALS_EVERY_NS", 2 * signals._VITALS_EVERY_NS // hurry),
        mock.patch.object(host, "_LOOK_US", host._LOOK_US // hurry),
        mock.patch.object(host, "_INTERVAL_US", host._INTERVAL_US // hurry),
        mock.patch.object(host, "time", clock),
        gp.record(watch=True) as recording,
    ):
        resting.wait()
        ends[0] = time.perf_counter()
        while ends[-1] - ends[0] < seconds or state.session:
            resting.clear()
            awake.release()
            while not resting.is_set():
                take_step()
            turns.append(len(opened))
            for _ in range(turns[-1] - turns[-2]):
                take_step()
            turns.append(len(opened))
        awake.release(100)
    print(f"  {recording.trace!r}", *recording.trace.summary().warnings)
    return np.diff(ends), np.array(opened), np.array(turns)


def window_steps(opened):
    return [
        slice(first, last + 2)
        for first, last in np.flatnonzero(np.diff(opened, prepend=False)).reshape(-1, 2)
    ]


def window_seconds(times, own):
    nearby = np.append(times[: own.start][-_NEIGHBOURS:], times[own.stop :][:_NEIGHBOURS])
    return times[own].sum() - np.median(nearby) * len(times[own])


def steady_costs(times, opened, turns):
    """Each look's cost in percent, and the seconds that the first one took to start NVML."""
    in_window = np.zeros(len(times), bool)
    for own in window_steps(opened):
        in_window[own] = True
    sums = np.add.reduceat(times, turns[:-1])
    pace, clean = sums / np.diff(turns), ~np.logical_or.reduceat(in_window, turns[:-1])
    looks, rests = pace[2::2], (pace[1:-2:2] + pace[3::2]) / 2
    # Not a mean of ratios, which a noisy host would raise.
    more = 100 * (looks - rests)[clean[1:-2:2] & clean[2::2] & clean[3::2]] / rests.mean()
    return more, max(sums[0] - sums[1], 0) * clean[:2].all()


def report(usual, hurried, noting):
    times, opened, _ = usual
    more, once = steady_costs(*usual)
    added = [window_seconds(times, own) for own in window_steps(opened)]
    windows, noted = 100 * (sum(added) + once) / times.sum(), 100 * noting / times.mean()
    print(f"  windows: {', '.join(f'{1000 * each:.0f}' for each in added)} ms, {windows:.2f}%")
    print(f"  noting: {1e6 * noting:.1f} µs in a step of {1000 * times.mean():.1f} ms, {noted:.2f}%")
    usual_turn, hurried_turn = (steps.sum() / (len(turns) - 1) for steps, _, turns in (usual, hurried))
    scaled = steady_costs(*hurried)[0] * hurried_turn / usual_turn
    for name, each in ("steady", more), (f"hurried {usual_turn / hurried_turn:.1f} times", scaled):
        margin, quartiles = 2 * each.std() / len(each) ** 0.5, np.percentile(each, [25, 50, 75]).round(2)
        print(f"  {name}: {each.mean():.2f}% ± {margin:.2f} (95%), {len(each)} pairs, quartiles {quartiles}")
        print(f"    in all: {each.mean() + windows + noted:.2f}% ± {margin:.2f}")


def main(seconds):
    loops = {
        "GPU-bound": (gpu_bound(), _GPU_BOUND_SECONDS),
        "host-bound, small": (small(), seconds),
        "host-bound, ResNet-50": (workloads.resnet(1), seconds),
    }
    noting = noting_seconds()
    for name, (step, length) in loops.items():
        print(name)
        for _ in range(20):
            step()
        report(watched_by_turns(step, length), watched_by_turns(step, length / 3, _HURRY), noting)


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 180)
