"""What a recording says that it added."""

import gpuprof_ext as gp
from gpuprof_ext.model.events import CALL_KINDS
from tests.support.traces import traced


def test_the_cost_is_timed_in_the_trace_and_survives_its_export(gpu, tmp_path):
    trace = traced(lambda: [gpu.launch() for _ in range(2000)])
    events = trace._events
    cost = events.provenance.tracer_cost
    assert 0 < cost.call_ns <= 40_000
    assert 0 < cost.launch_ns < events.duration[events.is_kind(*CALL_KINDS)].max()
    assert cost.operator_ns == 0
    assert gp.load(trace.save(tmp_path / "trace.json.gz"))._events.provenance.tracer_cost == cost
