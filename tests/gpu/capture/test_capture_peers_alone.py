"""Agreement with torch.profiler, and living beside it."""

import pytest

import gpuprof_ext as gp
from tests.support.notebooks import results_folder
from tests.support.traces import counts, traced

pytestmark = pytest.mark.gpu
torch = pytest.importorskip("torch")


@pytest.fixture(scope="module")
def step():
    from benchmarks.loops import workloads

    run = workloads.resnet(steps=1)
    for _ in range(3):
        run()
    return lambda: (run(), torch.cuda.synchronize())


def profiled(action, cpu=False):
    activities = [torch.profiler.ProfilerActivity.CUDA, *[torch.profiler.ProfilerActivity.CPU] * cpu]
    with torch.profiler.profile(activities=activities) as profile:
        action()
    return profile


def kernel_totals(profile):
    on_gpu = [event for event in profile.events() if event.device_type.name == "CUDA"]
    kernels = [event for event in on_gpu if not event.name.startswith(("Memcpy", "Memset"))]
    return len(kernels), sum(event.device_time for event in kernels) * 1000


def test_collectors_and_torch_profiler_agree_in_any_order(step):
    first = traced(step)
    totals = {"first": (first.summary().kernels, first.summary().kernel_ns)}
    for collector in ("native", "portable"):
        totals[f"torch.profiler before {collector}"] = kernel_totals(profiled(step))
        trace = traced(step, collector=collector)
        totals[collector] = (trace.summary().kernels, trace.summary().kernel_ns)
        print(totals, trace.summary().warnings)
        assert counts(trace) == counts(first)
    for kernels, total_ns in totals.values():
        assert kernels == totals["first"][0]
        assert total_ns == pytest.approx(totals["torch.profiler before native"][1], rel=0.03)


def test_nearly_all_time_has_a_line(step):
    trace = traced(step)
    print(trace.lines())
    with_line = sum(row.gpu_ns for row in trace.lines() if row.line)
    assert with_line >= 0.99 * sum(row.gpu_ns for row in trace.lines())
    heaviest = max(trace.lines(), key=lambda row: row.gpu_ns)
    assert "model(images)" in heaviest.source
    assert heaviest.backward_ns > heaviest.forward_ns > 0


def test_operator_times_match(step):
    trace = traced(step, ops=True)
    print(trace.summary().warnings, trace.ranges())
    ours = {row.name: row.gpu_ns for row in trace.operators()}
    averages = [row for row in profiled(step, cpu=True).key_averages() if row.device_type.name == "CPU"]
    top = sorted(averages, key=lambda row: -row.self_device_time_total)[:10]
    theirs = {row.key: row.self_device_time_total * 1000 for row in top}
    print({name: round(ours.get(name, 0) / total, 3) for name, total in theirs.items()})
    assert {name: ours.get(name) for name in theirs} == pytest.approx(theirs, rel=0.05)


def test_torch_profiler_inside_a_trace_and_around_one(step):
    with gp.record() as recording:
        step()
        inside = profiled(step)
    summary = recording.trace.summary()
    assert summary.kernels == kernel_totals(inside)[0] > 0
    assert "torch.profiler was started" in summary.warnings[0]

    traces = []
    around = profiled(lambda: traces.append(traced(step)))
    assert kernel_totals(around)[0] == summary.kernels
    assert "torch.profiler is active" in traces[0].summary().warnings[0]


def test_keep_a_full_recording(step):
    def steps():
        for _ in range(3):
            with gp.annotate("train"):
                step()
            gp.step()

    for name, options in {"resnet": {}, "resnet_everything": {"shapes": True, "stacks": True}}.items():
        trace = traced(steps, export=results_folder() / f"{name}.json.gz", **options)
        assert len(trace.steps()) == 3
