"""what_if, the critical path and the gains in a report, as users call them."""

import json
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

import gpuprof_ext as gp
from gpuprof_ext.cli import main
from gpuprof_ext.model.compiler_events import GRAPH_BREAK
from gpuprof_ext.model.events import Frame, Kind
from gpuprof_ext.model.provenance import Provenance, TracerCost
from tests.analysis.programs import FAULTS, GEMM, IN_ADAM, SGEMM, Program, idle_gap, played, unsynced_copy
from tests.support import jobs_generated
from tests.support.perfetto import OfflineTraceProcessor
from tests.support.synthetic import MS, US, line


def report(trace, capsys):
    trace.show()
    return " ".join(capsys.readouterr().out.split())


def training(steps=4):
    """Each step: kernels of 3 ms on line 2 and 1 ms on line 3, a wait, and 2 ms of Python on line 5."""
    program = Program()
    for step in range(steps):
        began = program.now
        program.kernel(3 * MS, "attention", stack=line(2, "attend(x)"))
        program.trace.scope(Kind.RANGE, "attend", began, program.now - began)
        program.kernel(MS, "mlp", stack=line(3, "mlp(x)")).sync()
        program.trace.scope(Kind.SAMPLE, "log", program.now, 2 * MS, stack=line(5, "log()"))
        program.host(2 * MS).trace.step(step, began, program.now - began)
    return gp.Trace(program.trace.events(provenance=Provenance("native", tracer_cost=TracerCost())))


def named(rows, field, value):
    return next(row for row in rows if getattr(row, field) == value)


@pytest.mark.parametrize(
    ("table", "field", "value", "gain_ms"),
    [
        ("kernels", "name", "attention", 6),
        ("lines", "line", 2, 6),
        ("lines", "line", 5, 3),
        ("critical_path", "line", 3, 2),
        ("ranges", "name", "attend", 6),
    ],
)
def test_a_row_twice_as_fast(table, field, value, gain_ms):
    trace = training()
    replay = trace.what_if(named(getattr(trace, table)(), field, value), speedup=2)
    assert replay.before_ns == trace.summary().span_ns
    assert replay.before_ns - replay.after_ns == pytest.approx(gain_ms * MS, rel=0.01)


def test_a_replay_reads_as_a_sentence():
    trace = training()
    text = " ".join(repr(trace.what_if(trace.kernels()[0], speedup=2)).split())
    assert "with kernel attention twice as fast, a step would go from 6.01 ms to 4.51 ms" in text
    assert "the GPU's work sets 62% of the time" in text


def test_a_kernel_that_the_host_outlasts_gains_nothing():
    program = Program()
    for _ in range(100):
        program.host(100 * US).kernel(50 * US)
    trace = gp.Trace(program.trace.events())
    replay = trace.what_if(trace.kernels()[0], speedup=2)
    assert replay.before_ns - replay.after_ns == 25 * US  # the last one's


def test_the_critical_path_names_the_host_and_the_gpu(capsys):
    rows = {row.line: (round(row.host_ns / MS), round(row.gpu_ns / MS)) for row in training().critical_path()}
    assert rows == {2: (0, 12), 5: (6, 0), 3: (0, 4), 4: (0, 0)}
    assert "Critical path" in report(training(), capsys)


@pytest.mark.parametrize("fault", [fault for fault in FAULTS if fault is not unsynced_copy])
def test_a_cost_is_its_replays_gain(fault):
    trace = gp.Trace(played(fault).trace.events())
    (finding,) = trace.findings()
    replay = trace.what_if(finding)
    assert finding.cost_ns == replay.before_ns - replay.after_ns > 0.05 * replay.before_ns
    assert replay.trace.summary().span_ns == pytest.approx(replay.after_ns, abs=10 * US)


def test_a_later_gain_counts_as_a_share_of_the_time_that_is_left():
    program = Program()
    for _ in range(3):
        for _ in range(100):
            program.host(200 * US).kernel(20 * US)
        program.kernel(MS, "lerp", stack=IN_ADAM).kernel(200 * US, "addcdiv", stack=IN_ADAM)
    found = program.findings()
    assert list(found) == ["launch-bound", "unfused-optimizer"]
    assert "until launch-bound is fixed, and then about 2.4 ms" in found["unfused-optimizer"].message


def test_a_remedy_that_waits_for_another_says_so(capsys):
    program = Program()
    for _ in range(300):
        program.host(200 * US).kernel(70 * US, SGEMM)
    trace = gp.Trace(program.trace.events())
    first, second = trace.findings()
    assert (first.rule, second.rule) == ("launch-bound", "no-tensor-cores")
    assert "gains nothing until launch-bound is fixed, and then about 17 ms" in second.message
    assert "TF32 runs them 7 times as fast" in second.message
    assert second.cost_ns < 100 * US
    both = trace.what_if(first, second)
    assert both.after_ns == pytest.approx(300 * 13.88 * US, rel=0.02)
    assert "With all these remedies, a replay goes from 61.1 ms to 4.16 ms. Then the GPU's" in report(
        trace, capsys
    )


def test_a_convolution_by_tiles_loses_its_launches_with_tf32():
    program = Program()
    for _ in range(5):
        program.host(20 * US).kernel(5 * MS, "sm80_xmma_fprop_implicit_gemm_f32f32_f32f32_f32_ffma")
        for _ in range(200):
            program.host(20 * US).kernel(7 * US, "void fft2d_r2c_32x32<float, false>(float2*)")
    trace = gp.Trace(program.trace.events())
    (finding,) = trace.findings()
    assert trace.what_if(finding).after_ns == pytest.approx(5 * (5 / 7**0.85 + 1.4 / 7**0.5) * MS, rel=0.02)


@pytest.mark.parametrize("breaks", [1, 3])
def test_a_mended_graph_saves_the_hosts_time_at_each_break(breaks):
    program = Program()
    for _ in range(100):
        for _ in range(breaks):
            program.kernel(2 * US, "triton_poi_fused_0")
            program.trace.scope(Kind.OTHER, GRAPH_BREAK, program.now - US, 0)
            program.host(99 * US)
        program.kernel(2 * US, "triton_poi_fused_0").host(399 * US)
    trace = gp.Trace(program.trace.events())
    (finding,) = (each for each in trace.findings() if each.rule == "graph-break")
    cold = 200 / 4
    assert trace.what_if(finding).after_ns / 99 == pytest.approx((403 - cold) * US, abs=3 * US)


@pytest.mark.parametrize(
    ("cost", "rules"), [(TracerCost(), ["launch-bound"]), (TracerCost(9 * US, 9 * US), [])]
)
def test_nothing_fires_for_a_fault_that_the_tracer_made(cost, rules, capsys):
    program = Program()
    for _ in range(1000):
        program.host(26 * US).kernel(12 * US)
    trace = gp.Trace(program.trace.events(provenance=Provenance("native", tracer_cost=cost)))
    assert [finding.rule for finding in trace.findings()] == rules
    untraced = "30 ms" if rules else "13.5 ms"
    assert f"of 30 ms: 1,000 kernels. Untraced, it would take about {untraced}." in report(trace, capsys)


@pytest.mark.parametrize(("pause", "left"), [(2 * MS, 0), (8 * MS, 8 * MS)])
def test_a_graph_takes_in_an_optimizers_pause_but_not_a_stall(pause, left):
    program = Program()
    for _ in range(2):
        for _ in range(500):
            program.host(40 * US).kernel(2 * US)
        program.host(pause)
    trace = gp.Trace(program.trace.events())
    (finding,) = (each for each in trace.findings() if each.rule == "launch-bound")
    assert trace.what_if(finding).after_ns == pytest.approx(max(2.45 * MS, left + 1.2 * MS), rel=0.1)


def test_fixed_shapes_need_no_kernels_that_select_on_that_line():
    program, here = Program(), line(4, "x[mask]")
    # Only a wait's stack has the libraries' frames.
    waiting = (Frame("torch/utils/_contextlib.py", 124, "decorate_context", "library"), *here)
    for _ in range(20):
        program.kernel(400 * US).kernel(2 * US, "DeviceReduceSingleTileKernel<NonZeroOp<bool>>", stack=here)
        program.call("cudaStreamSynchronize", until=program.free_at[7] + 2 * US, stack=waiting, stream=7)
        program.kernel(2 * US, "DeviceCompactInitKernel", stack=here).host(300 * US)
        program.kernel(2 * US, "DeviceSelectSweepKernel", stack=line(5, "x.unique()"))
    trace = gp.Trace(program.trace.events())
    (finding,) = trace.findings()
    assert [row.name for row in trace.what_if(finding).trace.kernels()] == [GEMM, "DeviceSelectSweepKernel"]


@pytest.mark.parametrize("direction", ["HtoD", "DtoH"])
def test_one_copy_leaves_no_small_tensors_to_free(direction):
    program = Program()
    for _ in range(5):
        for _ in range(400):
            program.copy(direction, 64, "Pageable").sync()
        program.host(3 * MS).kernel(2 * US)
    trace = gp.Trace(program.trace.events())
    (finding,) = (each for each in trace.findings() if each.rule == "small-copies")
    assert trace.what_if(finding).after_ns == pytest.approx(5 * 2.6 * MS, rel=0.02)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("models/gnn-float64", "models/gnn-float32"),
        ("models/unet-nchw", "models/unet-nhwc"),
        ("models/convolutions-float32", "models/convolutions-tf32"),
        *(
            (f"recorded/{rule}", f"recorded/{rule}-healthy")
            for rule in ("no-tensor-cores", "pageable-copy", "small-copies", "allocator-churn", "small-grid")
        ),
    ],
)
def test_gains_agree_with_recordings_from_a_gpu(before, after):
    folder = Path(__file__).parents[1] / "findings"
    faulty, cured = (gp.load(folder / f"{name}.json.gz") for name in (before, after))
    measured = faulty.summary().span_ns - cured.summary().span_ns
    assert faulty.findings()[0].cost_ns == pytest.approx(measured, rel=0.1)


def test_another_profilers_cost_is_said_to_be_in(capsys):
    trace = gp.Trace(played(idle_gap).trace.events(provenance=Provenance("torch.profiler")))
    for text in (report(trace, capsys), " ".join(repr(trace.what_if()).split())):
        assert "own cost is not known, so it is still in" in text
        assert "ntraced" not in text


def test_a_simulation_is_marked_wherever_it_goes(tmp_path, capsys):
    recorded = training()
    trace = recorded.what_if(recorded.kernels()[0], speedup=2).trace
    path = trace.save(tmp_path / "simulated.json.gz")
    for each in (trace, gp.load(path), trace.between(0, 9 * MS), trace.what_if().trace):
        shown = repr(each), repr(each.kernels()[:1]), each.lines()._repr_html_(), report(each, capsys)
        for text in (*shown, repr(gp.compare(recorded, each)), each.figure().layout.title.text):
            assert "Simulated" in text
        assert "simulated, not recorded" in each.summary().warnings[0]
        assert each.to_pandas()["simulated"].all()
    assert "A recording" not in report(gp.load(path), capsys)
    with closing(OfflineTraceProcessor(path)) as perfetto:
        names = [row["name"] for row in perfetto.query("select name from process where name is not null")]
    assert names
    assert all(name.startswith("Simulated") for name in names)
    assert "imulated" not in report(recorded, capsys)
    assert gp.compare(recorded, trace).span_ns.verdict == "shrank"


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda trace: trace.what_if(trace.kernels()[0]), "Say how much faster"),
        (lambda trace: trace.what_if(speedup=2), "speedup is for a row"),
        (lambda trace: trace.what_if(trace.kernels()[0], speedup=0), "above 0"),
        (lambda trace: trace.what_if(trace.kernels()[0], speedup=float("nan")), "above 0"),
        (lambda trace: trace.what_if(trace.kernels()[0], speedup="2"), "above 0"),
        (lambda trace: trace.what_if(trace.findings()), r"Unpack a list with \*"),
        (lambda trace: trace.what_if(trace.steps()[0], speedup=2), "not a StepRow"),
        (lambda trace: trace.what_if(replace(trace.kernels()[0], name="other"), speedup=2), "has no kernel"),
        (lambda trace: trace.what_if(*played(idle_gap).findings().values()), "another trace's"),
        (lambda trace: trace.between(10**12, 10**13).what_if(), "no GPU work"),
    ],
)
def test_a_bad_question_gets_a_clear_error(ask, message):
    with pytest.raises(gp.GpuprofError, match=message):
        ask(training())


@pytest.mark.parametrize("ranks", [4, 40])
def test_a_job_without_its_straggler(ranks, tmp_path):
    job = gp.load(jobs_generated.save_all(jobs_generated.generate(ranks, {3: 500 * US}, jitter=0), tmp_path))
    replay = job.what_if(*job.stragglers())
    assert replay.before_ns == pytest.approx(20 * 1700 * US, rel=0.01)
    assert replay.after_ns == pytest.approx(20 * 1200 * US, rel=0.01)
    assert ("holds only ranks" in repr(replay)) == (ranks > 16)
    assert "without the wait for rank 3" in repr(replay)
    assert job.what_if(hide_communication=True).after_ns == pytest.approx(20 * 1500 * US, rel=0.02)
    assert job.what_if(3, hide_communication=True).after_ns == pytest.approx(20 * 1000 * US, rel=0.02)
    with pytest.raises(gp.GpuprofError, match="no trace of rank 99"):
        job.what_if(99)


def test_the_command_replays_a_job(tmp_path, capsys):
    folder = str(jobs_generated.save_all(jobs_generated.generate(4, {1: 500 * US}, jitter=0), tmp_path))
    assert main(["ranks", folder, "--what-if", "--json"]) == 0
    gain = json.loads(capsys.readouterr().out)["without_stragglers"]
    assert gain["before_ns"] - gain["after_ns"] == pytest.approx(10 * MS, rel=0.01)
    main(["ranks", folder, "--what-if"])
    assert "Simulated: with all communication hidden" in capsys.readouterr().out


def test_the_host_is_faster_for_a_while_once_a_stall_is_gone():
    program = Program()
    for _ in range(5):
        program.host(20 * MS)
        for _ in range(100):
            program.host(47 * US).kernel(2 * US)
    trace = gp.Trace(program.trace.events())
    (finding,) = (each for each in trace.findings() if each.rule == "idle-gap")
    assert trace.what_if(finding).after_ns == pytest.approx(5 * 5 * MS - 4 * 2.5 * MS / 4, rel=0.02)


@pytest.mark.parametrize(("call_ns", "left"), [(3 * US, 0.75), (30 * US, 0.5)])
def test_a_slow_launch_after_a_stall_shows_that_more_of_its_time_was_the_cold(call_ns, left):
    program = Program().kernel(2 * US)
    for _ in range(5):
        program.host(20 * MS).kernel(2 * US).host(799 * US).kernel(2 * US, call_ns=call_ns)
    trace = gp.Trace(program.trace.events())
    (finding,) = trace.findings()
    assert trace.what_if(finding).after_ns == pytest.approx(5 * left * (800 * US + call_ns), rel=0.04)
