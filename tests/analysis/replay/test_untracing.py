"""The tracer's own cost is not in a replay's `before_ns`."""

import pytest

import gpuprof_ext as gp
from gpuprof_ext.model.provenance import Provenance, TracerCost
from gpuprof_ext.model.source.stacks import BACKWARD
from tests.analysis.programs import Program
from tests.support.synthetic import MS, US, Builder, line


def test_cuptis_set_up_in_the_first_launch_is_taken_out():
    built = Builder()
    built.kernel("first", 150 * US, 100 * US, launch=0, call_ns=MS)
    built.kernel("second", 1010 * US, 100 * US, launch=1005 * US)
    trace = gp.Trace(
        built.events(provenance=Provenance("native", tracer_cost=TracerCost(first_launch_ns=MS)))
    )
    assert trace.summary().span_ns > 900 * US
    assert trace.what_if().before_ns == pytest.approx(200 * US, rel=0.02)


@pytest.mark.parametrize("lines", [1, 50])
def test_the_first_call_from_each_line_costs_the_tracer_more(lines):
    program = Program()
    for at in range(100):
        program.host(96 * US).kernel(2 * US, stack=line(at % lines + 1))
    trace = gp.Trace(program.trace.events(provenance=Provenance("native", tracer_cost=TracerCost(0, 5 * US))))
    assert trace.what_if().before_ns == pytest.approx((99 * 95 - (lines - 1) * 10) * US, abs=10 * US)


@pytest.mark.parametrize(("marks", "cost_us"), [((), 6), ((BACKWARD,), 4)])
def test_a_launch_in_the_backward_pass_costs_the_tracer_less(marks, cost_us):
    program = Program()
    for _ in range(101):
        program.host(96 * US).kernel(2 * US, stack=(*marks, *line(1)))
    trace = gp.Trace(program.trace.events(provenance=Provenance("native", tracer_cost=TracerCost(0, 6 * US))))
    assert trace.summary().span_ns - trace.what_if().before_ns == pytest.approx(100 * cost_us * US, rel=0.02)


@pytest.mark.parametrize("warmed_up", [False, True])
def test_the_hosts_slow_start_after_attaching_is_taken_out_but_not_a_stall(warmed_up):
    program = Program()
    for at in range(2000):
        program.host(96 * US).kernel(2 * US).host(20 * MS * (at == 200))
    source = Provenance("native", begins_late=warmed_up, tracer_cost=TracerCost(first_launch_ns=MS))
    trace = gp.Trace(program.trace.events(provenance=source))
    saved = 0 if warmed_up else 10 * MS * (0.25 + 0.03) / 2 + 40 * MS * 0.03 / 2 - 20 * MS * 0.015
    assert trace.summary().span_ns - trace.what_if().before_ns == pytest.approx(saved, rel=0.01)


def test_cuptis_cost_on_the_gpu_is_taken_out():
    built = Builder()
    for at in range(100):
        built.kernel("queued", (50 + at) * US, US, launch=at * 100, call_ns=100)
    trace = gp.Trace(built.events(provenance=Provenance("native", tracer_cost=TracerCost(kernel_ns=160))))
    assert (trace.summary().span_ns, trace.what_if().before_ns) == (100 * US, 84 * US)


@pytest.mark.parametrize(
    ("slow_one", "pause", "is_cold"), [(0, 300 * US, True), (20, 300 * US, False), (0, 2 * MS, False)]
)
def test_a_slow_launch_is_partly_the_tracers_only_just_after_its_thread_woke(slow_one, pause, is_cold):
    built, now = Builder(thread_names={2: "pt_autograd_0"}), 0
    for thread, slow in (1, None), (2, slow_one):
        for at in range(30):
            way, call_ns = (pause, 90 * US) if at == slow else (20 * US, 5 * US)
            now += way + call_ns
            built.kernel("step", now + 4 * US, 2 * US, launch=now - call_ns, call_ns=call_ns, thread=thread)
    trace = gp.Trace(built.events(provenance=Provenance("native", tracer_cost=TracerCost(launch_ns=1))))
    saved = trace.summary().span_ns - trace.what_if().before_ns
    assert saved == pytest.approx(is_cold * (pause + 90 * US) / 3, abs=US)
