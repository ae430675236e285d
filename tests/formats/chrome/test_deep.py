import tracemalloc

from gpuprof_ext.view.timeline.sampling import overview
from tests.support.chrome import document, event, kernel, launch


def with_peak(function, argument):
    tracemalloc.start()
    try:
        return function(argument), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_deep_python_stacks_need_memory_in_proportion_to_what_is_kept(read):
    depth = 3000
    frames = [event("python_function", f"a.py({at}): f", 10 * at, 11 * (depth - at)) for at in range(depth)]
    calls = [
        each for at in range(depth) for each in (launch(10 * at + 1, at), kernel(10 * at + 5, correlation=at))
    ]
    content = document(*frames, *calls)
    events, peak = with_peak(read, content)
    assert [frame.line for frame in events.stacks[events.stack[-1]]] == list(range(depth - 256, depth))
    assert peak < 100 * 256 * depth


def test_a_sketch_of_thousands_of_streams_keeps_each_in_little_memory(read):
    streams = 5000
    events = read(document(*(kernel(1 + 10 * at, stream=at) for at in range(streams))))
    sketch, peak = with_peak(overview, events)
    assert sorted(sketch.lane) == sorted(events.lane)
    assert sketch.duration.sum() == events.duration.sum()
    assert peak < 64 * 2**20
