"""Python stacks in torch.profiler's files, and its profile objects."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpuprof_ext as gp
from gpuprof_ext.model.errors import OptionError
from gpuprof_ext.model.events import Frame, Kind
from tests.support.chrome import document, event, kernel, launch, names


def function(name, ts, dur, tid=100):
    return event("python_function", name, ts, dur, tid=tid)


def test_work_gets_the_stack_around_its_launch(read):
    events = read(
        document(
            function("train.py(3): step", 10, 90),
            function("nn.Module: Linear_0", 11, 20),
            function("torch/nn/modules/linear.py(124): forward", 12, 10),
            function("<built-in function linear>", 13, 8),
            launch(14, 1),
            function("train.py(9): learn", 50, 40),
            function("<built-in method run_backward of torch._C._EngineBase object at 0x7f>", 51, 30),
            launch(60, 2, tid=101),
            launch(95, 3, tid=101),
            *(kernel(200 + 10 * number, correlation=number) for number in (1, 2, 3)),
        )
    )
    step = Frame("train.py", 3, "step")
    linear = Frame("torch/nn/modules/linear.py", 124, "forward", "library")
    assert [events.stacks[index] for index in events.stack[events.kind == Kind.KERNEL]] == [
        (step, Frame("Linear", 0, "Linear", "module"), linear),
        (step, Frame("train.py", 9, "learn")),
        (),
    ]


@given(
    st.recursive(st.just("launch"), lambda inner: st.lists(inner, max_size=4), max_leaves=20), st.randoms()
)
def test_stacks_follow_any_nesting(read, tree, chance):
    listed, expected = [], {}

    def visit(node, time, stack):
        if node == "launch":
            expected[time] = stack
            listed.append(launch(time, time))
            return time + 2
        line, end = chance.randint(1, 3), time + 1
        for child in node:
            end = visit(child, end, (*stack, line))
        listed.append(function(f"a.py({line}): f", time, end - time))
        return end

    visit([tree], 1, ())
    chance.shuffle(listed)
    events = read(document(*listed))
    calls = (events.kind == Kind.RUNTIME).nonzero()[0]
    lines = {
        events.correlation[call]: tuple(f.line for f in events.stacks[events.stack[call]]) for call in calls
    }
    assert lines == expected


@pytest.mark.parametrize("exported", [False, True])
def test_a_finished_profile_opens_again_and_again(tmp_path, exported):
    torch = pytest.importorskip("torch")
    with torch.profiler.profile(record_shapes=True) as profile:
        with pytest.raises(OptionError, match="not finished"):
            gp.load(profile)
        with torch.profiler.record_function("forward"):
            torch.ones(2, 3) @ torch.ones(3, 4)
    if exported:
        profile.export_chrome_trace(str(tmp_path / "theirs.json"))
    for _ in range(2):
        events = gp.load(profile)._events
        assert names(events, Kind.RANGE) == ["forward"]
        product = names(events).index("aten::mm")
        assert events.arg_sets[events.args[product]]["Input Dims"] == [[2, 3], [3, 4]]
        assert (bool(events.warnings), events.provenance.file) == (exported, "")


def test_other_objects_are_refused():
    with pytest.raises(OptionError, match="type dict"):
        gp.load({})
