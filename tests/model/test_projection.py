from hypothesis import given
from hypothesis import strategies as st

from gpuprof_ext.model.causes.projection import with_gpu_ranges
from gpuprof_ext.model.events import Kind
from tests.support.synthetic import Builder

times = st.integers(0, 30)


@given(
    st.lists(st.tuples(times, times), max_size=8),
    st.lists(st.tuples(times, times, st.integers(1, 4)), max_size=12),
)
def test_a_gpu_range_spans_what_its_range_launched_on_each_stream(ranges, kernels):
    built = Builder()
    for index, (start, length) in enumerate(ranges):
        built.scope(Kind.RANGE, str(index), start, length)
    for launch, delay, stream in kernels:
        built.kernel("k", launch + delay, 5, launch=launch, stream=stream)
    expected = []
    for index, (start, length) in enumerate(ranges):
        for stream in range(1, 5):
            if ran := [
                at + delay for at, delay, on in kernels if on == stream and start <= at < start + length
            ]:
                expected.append((str(index), stream, min(ran), max(ran) + 5))
    events = with_gpu_ranges(built.events())
    found = events.take(events.kind == Kind.GPU_RANGE)
    rows = zip(found.name, found.lane, found.start, found.end, strict=True)
    assert sorted((found.names[name], found.lanes[lane].id, *span) for name, lane, *span in rows) == expected
