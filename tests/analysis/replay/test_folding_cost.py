"""What folding costs the traced code is the tracer's own, and no fault of the user's."""

import numpy as np
import pytest

import gpuprof_ext as gp
from gpuprof_ext.model.events import Kind
from gpuprof_ext.model.provenance import FOLDING, Provenance, TracerCost
from tests.analysis.programs import Program
from tests.support.synthetic import MS, US, line

STEPS, LAUNCHES = 60, 100


def loop(folded_steps, loader_ms, seed, *, slower=1.0, once_ms=0):
    """In some steps folding slows each launch, and now and then stalls one."""
    program, rng = Program(), np.random.default_rng(seed)
    for step in range(STEPS):
        began, folds = program.now, step in folded_steps
        program.host(loader_ms * MS + once_ms * MS * (step == 30))
        for at in range(LAUNCHES):
            stalled = folds and rng.random() < 0.003
            program.host(round(rng.uniform(15, 25) * US * slower**folds) + 6 * MS * stalled)
            program.kernel(30 * US, stack=line(2 + at % 4, "layer(x)"))
        program.sync()
        if folds:
            program.trace.scope(Kind.OTHER, FOLDING, began, program.now - began)
    return gp.Trace(program.trace.events(provenance=Provenance("native", tracer_cost=TracerCost())))


def rules(trace):
    return {finding.rule: finding.cost_ns for finding in trace.findings()}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("loader_ms", [0, 3, 20])
@pytest.mark.parametrize(("folded_steps", "slower"), [(range(10, 50), 1.8), (range(STEPS), 1)])
def test_the_time_and_the_findings_are_those_of_a_calm_run(folded_steps, slower, loader_ms, seed):
    calm, folded = loop((), loader_ms, seed), loop(folded_steps, loader_ms, seed, slower=slower)
    assert folded.summary().span_ns > calm.summary().span_ns + 40 * MS
    assert folded.what_if().before_ns == pytest.approx(calm.what_if().before_ns, rel=0.04)
    assert set(rules(folded)) <= set(rules(calm))
    assert rules(folded).get("idle-gap", 0) == pytest.approx((STEPS - 1) * loader_ms * MS, rel=0.1)


def test_a_long_stall_of_the_codes_own_stays():
    assert rules(loop(range(10, 50), 0, 0, once_ms=1000))["idle-gap"] == pytest.approx(1000 * MS, rel=0.11)


def test_its_stalls_do_not_lift_small_ones_over_the_threshold():
    program = Program()
    for step in range(STEPS):
        began, folds = program.now, 20 <= step < 40
        program.host(2 * MS).kernel(10 * MS, stack=line(2)).sync()
        program.host(5 * MS * folds).kernel(15 * MS, stack=line(3)).sync()
        if folds:
            program.trace.scope(Kind.OTHER, FOLDING, began, program.now - began)
    events = program.trace.events(provenance=Provenance("native", tracer_cost=TracerCost()))
    assert "idle-gap" not in rules(gp.Trace(events))
    assert "idle-gap" in rules(gp.Trace(events.take(events.kind != Kind.OTHER)))
