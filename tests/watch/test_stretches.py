"""Which runs have slow stretches, on made-up step times and samples."""

import tracemalloc

import numpy as np
import pytest

from gpuprof_ext.analysis.watch.causes import finding_for, slowdowns
from gpuprof_ext.analysis.watch.history import History
from gpuprof_ext.analysis.watch.surroundings import Look
from gpuprof_ext.capture.watch.schedule import Schedule
from gpuprof_ext.model.beyond.run import Site, Vitals
from gpuprof_ext.model.provenance import Process

MS = 10**6
MODEL, BACKWARD = Site("a.py", 1, activity="launching"), Site("a.py", 2, activity="waiting")
LOADER, SLEEP = Site("a.py", 3, activity="loading"), Site("a.py", 4)


def watch(usual_ms, extra=(), clock=lambda _: 1.9e9, collecting=(), seed=0, traced=()):
    """`extra` has steps, their added milliseconds and the site of those."""
    rng, history = np.random.default_rng(seed), History(0, 128 * 10**6)
    parts = np.outer(usual_ms, [0.6, 0.4, *[0] * len(extra)])
    for column, (steps, ms, _) in enumerate(extra, 2):
        parts[steps, column] = ms
    sites, bounds = [MODEL, BACKWARD, *(site for *_, site in extra)], np.cumsum(parts * MS).astype(np.int64)
    ends = bounds[len(sites) - 1 :: len(sites)]
    for start in range(0, ends[-1], 250 * MS):
        times = np.sort(rng.integers(start, min(start + 250 * MS, ends[-1]), 10))
        samples = [
            (time, sites[at % len(sites)]) for time, at in zip(times, bounds.searchsorted(times), strict=True)
        ]
        first, stop = ends.searchsorted([start, start + 250 * MS], "right")
        hertz = clock(first)
        vitals = Vitals(1, 1.0, 700.0, hertz, frozenset(["its power cap", *["heat"] * (hertz < 1.8e9)]))
        collected = sum(ms * MS for step, ms in collecting if first <= step < stop)
        history.add_look(Look(start, start + 250 * MS, samples, collected, {0: vitals}))
        history.log.add(ends[first:stop].tolist(), any(first <= step < stop for step in traced))
        history.judge()
    history.judge(at_end=True)
    return history.run(int(ends[-1]), 0, True)


def found(run):
    return [(each.first_step, each.steps, each.host[0].site if each.host else None) for each in run.stretches]


def steady(kind, seed):
    rng, steps = np.random.default_rng(seed), np.arange(3000)
    return (
        rng.normal(1, 0.03, 3000)
        * {
            "plain": lambda: 20,
            "a compilation first": lambda: np.where(steps, 20, 30_000),
            "a host whose speed wanders": lambda: np.repeat(rng.uniform(15, 21, 20), 150),
            "inputs of many lengths": lambda: rng.uniform(5, 60, 3000),
            "long steps of many lengths": lambda: rng.uniform(300, 900, 3000)[:3000],
            "a wait in every 50th step": lambda: np.where(steps % 50 == 49, 951, 1),
            "a deep queue, emptied rarely": lambda: np.select(
                [steps % 400 == 399, steps % 400 < 40], [780, 1], 20
            ),
            "a longer fourth step": lambda: np.where(steps % 4 == 3, 700, 300),
        }[kind]()
    )


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "kind",
    [
        "plain",
        "a compilation first",
        "a host whose speed wanders",
        "inputs of many lengths",
        "long steps of many lengths",
        "a wait in every 50th step",
        "a deep queue, emptied rarely",
        "a longer fourth step",
    ],
)
def test_a_steady_run_has_none(kind, seed):
    times = steady(kind, seed)
    assert found(watch(times[: np.cumsum(times).searchsorted(120_000)], seed=seed)) == []


UNEVEN = {
    "widely spread": lambda rng: rng.uniform(100, 2000, 100),
    "with a long tail": lambda rng: 500 * rng.lognormal(0, 0.3, 200),
    "short, with a longer tail": lambda rng: 100 * rng.lognormal(0, 0.5, 500),
    "padded to three lengths": lambda rng: rng.choice([300, 500, 800], 200) * rng.normal(1, 0.02, 200),
}


@pytest.mark.parametrize("more_lines", [0, 11])
@pytest.mark.parametrize("kind", UNEVEN)
def test_batches_of_uneven_lengths_are_seldom_taken_for_a_stretch(kind, more_lines):
    def run(seed):
        part = UNEVEN[kind](np.random.default_rng(seed)) / (1 + more_lines)
        lines = [(slice(None), part, Site("a.py", 10 + line)) for line in range(more_lines)]
        return watch(part, lines, seed=seed)

    assert sum(bool(run(seed).stretches) for seed in range(40)) <= 1


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", UNEVEN)
@pytest.mark.parametrize(("site", "times_usual"), [(SLEEP, 4), (BACKWARD, 30)])
def test_a_step_that_stood_still_among_them_is_found(kind, site, times_usual, seed):
    times = UNEVEN[kind](np.random.default_rng(seed))
    ((first, steps, named),) = found(watch(times, [(70, max(times_usual * times.mean(), 1000), site)]))
    assert first <= 70 < first + steps
    assert named == site


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", list(UNEVEN)[1:])  # Widely spread steps can hide it.
def test_so_is_a_while_in_which_every_line_was_slow(kind, seed):
    times = UNEVEN[kind](np.random.default_rng(seed))
    times[100:140] *= 3
    ((first, steps, _),) = found(watch(times))
    assert (first, steps) == pytest.approx((100, 40), abs=8)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", ["plain", "a host whose speed wanders"])
@pytest.mark.parametrize("more_ms", [10, 40, 400])
def test_a_loader_and_a_sleep_are_found(kind, more_ms, seed):
    first, count, sleeps = 500 + 37 * seed, 3000 // (20 + more_ms), 2000 + 41 * seed
    run = watch(
        steady(kind, seed), [(slice(first, first + count), more_ms, LOADER), (sleeps, 1000, SLEEP)], seed=seed
    )
    loader, sleep = found(run)
    assert (loader[2], sleep) == (LOADER, (sleeps, 1, SLEEP))
    assert abs(loader[0] - first) <= count // 2
    assert run.stretches[0].lost_ns == pytest.approx(
        count * more_ms * MS, rel=0.1 if kind == "plain" else 0.7
    )


@pytest.mark.parametrize("first_ms", [500, 30_000])
@pytest.mark.parametrize("sleeps", [80, 110, 140, 200])
def test_a_slow_first_step_hides_no_sleep(first_ms, sleeps):
    run = watch(np.where(np.arange(300), 22, first_ms), [(sleeps, 1000, SLEEP)], traced=range(5, 9))
    assert found(run) == [(sleeps, 1, SLEEP)]


def test_nor_does_one_that_only_traced_steps_follow():
    run = watch(np.where(np.arange(170), 22, 3000), [(140, 1000, SLEEP)], traced=range(5, 70))
    assert found(run) == [(140, 1, SLEEP)]
    run = watch(np.where(np.arange(60), 22, 3000), traced=range(5, 60))
    assert run.usual_ns == pytest.approx(22 * MS, rel=0.01)


@pytest.mark.parametrize("set_up_ms", [{1: 2000}, {1: 2000, 2: 900}, {5: 600, 9: 600}])
@pytest.mark.parametrize("sleeps", [140, 200, 400])
def test_nor_do_several_slow_steps_at_the_start(set_up_ms, sleeps):
    times = np.full(500, 22)
    times[[0, *set_up_ms]] = 3000, *set_up_ms.values()
    assert found(watch(times, [(sleeps, 1000, SLEEP)], traced=range(5, 9))) == [(sleeps, 1, SLEEP)]


@pytest.mark.parametrize("steps", [1200, 1201, 1215])
def test_a_run_may_end_with_its_usual_wait_but_not_with_a_sleep(steps):
    times = steady("a deep queue, emptied rarely", 0)[:steps]
    assert found(watch(times)) == []
    assert found(watch(times, [(1199, 1000, SLEEP)])) == [(1199, 1, SLEEP)]


def test_a_sleep_within_a_slowdown_that_stays():
    run = watch(np.full(3000, 20), [(slice(300, None), 20, LOADER), (2000, 1000, SLEEP)])
    assert found(run) == [(300, 2700, LOADER), (2000, 1, SLEEP)]


def test_a_slowdown_that_creeps_up():
    (stretch,) = watch(np.interp(np.arange(4000), [1500, 2500], [100, 135])).stretches
    assert 1500 < stretch.first_step < 2500
    assert stretch.first_step + stretch.steps > 3800


def message(*runs):
    ranks = [(Process(rank=rank), run) for rank, run in enumerate(runs)]
    (finding,) = map(finding_for, slowdowns(ranks))
    return f"{finding.message} {finding.advice}"


def test_a_hot_gpu():
    hot = (np.arange(2000) >= 1000) & (np.arange(2000) < 1400)
    said = message(watch(np.where(hot, 25, 20), clock=lambda step: 1.5e9 if hot[step] else 1.9e9))
    assert "clock fell from 1.9 GHz to 1.5 GHz, held down by heat and its power cap" in said


def test_a_garbage_collection():
    assert "gc.freeze()" in message(watch(np.full(600, 20), [(400, 500, MODEL)], collecting=[(400, 490)]))


def test_of_several_ranks_the_one_that_did_not_wait_is_named():
    def rank(site):
        return watch(np.full(600, 20), [(400, 900, site)])

    assert "It was rank 2 that slowed, and 2 others waited" in message(
        rank(BACKWARD), rank(MODEL), rank(LOADER)
    )
    assert "2 processes slowed, and none stands out" in message(rank(LOADER), rank(LOADER))


@pytest.mark.parametrize(("site", "named"), [(LOADER, True), (BACKWARD, False)])
def test_a_rank_that_slowed_alone_is_named_unless_it_only_waited(site, named):
    said = message(watch(np.full(600, 20), [(400, 900, site)]), watch(np.full(600, 20)))
    assert ("It was rank 0 that slowed." in said) == named


def test_only_the_worst_stretches_are_kept_and_the_others_counted():
    run = watch(np.full(26_000, 20), [(slice(250, None, 250), 400 + np.arange(103), SLEEP)])
    assert (len(run.stretches), run.lesser_stretches) == (64, 39)
    assert min(each.lost_ns for each in run.stretches) == pytest.approx(439 * MS, rel=0.001)


def test_memory_stays_level_past_the_buffer():
    history, sizes = History(0, 10**6), []
    tracemalloc.start()
    for second in range(600):
        history.log.add(range(second * 10**9 + MS, (second + 1) * 10**9 + 1, MS), False)
        history.judge()
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert max(sizes[300:]) < max(sizes[:300]) + 50_000
    run = history.run(600 * 10**9, 0, True)
    assert (run.steps, run.first_listed + len(run.step_ns)) == (600_000, 600_000)
    assert set(run.step_ns) == {MS}


@pytest.mark.parametrize("step_ms", [0.5, 7, 31, 400, 9000])
def test_ranks_choose_the_same_steps_within_the_budget(step_ms):
    def windows(pace, cost_ms):
        schedule, chosen = Schedule(0.01), [0]
        while chosen[-1] * step_ms < 8 * 3600 * 1000:
            chosen.append(schedule.regular(chosen[-1] + 2 * (len(chosen) > 1), pace * step_ms * MS))
            schedule.note(chosen[-1], cost_ms * MS, False)
        assert schedule.spent_ns < 0.005 * chosen[-1] * step_ms * MS
        return chosen

    ours = windows(1, 40)
    assert ours == windows(1.002, 55)
    assert set(windows(1, 200)[:-1]) <= set(ours)
    assert 20 < len(ours) < 250
