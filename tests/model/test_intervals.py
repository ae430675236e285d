import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gpuprof_ext.model.intervals import pack_rows, union

intervals = st.lists(st.tuples(st.integers(-20, 60), st.integers(0, 15)), max_size=40).map(
    lambda pairs: (
        np.array([start for start, _ in pairs], np.int64),
        np.array([start + length for start, length in pairs], np.int64),
    )
)


def points(start, end):
    return {point for first, stop in zip(start, end, strict=True) for point in range(first, stop)}


@given(intervals)
def test_union_covers_the_same_points_once(given):
    spans = union(*given)
    assert points(*spans) == points(*given)
    assert spans.total == len(points(*given))
    assert (spans.start[1:] > spans.end[:-1]).all()


@given(intervals, intervals)
def test_within_counts_shared_points(first, second):
    expected = [len(points(*first) & set(range(start, end))) for start, end in zip(*second, strict=True)]
    assert union(*first).within(*second).tolist() == expected


@given(intervals)
def test_rows_are_those_of_a_greedy_pass(given):
    start, end = given
    row_ends, expected = [], np.zeros(len(start), int)
    for index in np.lexsort((-end, start)):
        row = next((row for row, last in enumerate(row_ends) if last <= start[index]), len(row_ends))
        row_ends[row : row + 1] = [end[index]]
        expected[index] = row
    assert pack_rows(start, end).tolist() == expected.tolist()
