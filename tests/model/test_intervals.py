from unittest.mock import Mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gpuprof_ext.model.intervals import _first_row, innermost, pack_rows, reduce_slices, union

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


@given(st.integers(0, 2**32), st.sampled_from([0, 1, 7, 300]))
def test_deep_overlap_agrees_with_looking_at_every_interval(seed, count):
    random = np.random.default_rng(seed)
    start = random.integers(0, 60, count)
    end, times = start + random.integers(0, 90, count), np.arange(-1, 152)
    order = sorted(range(count), key=lambda at: (start[at], -end[at]))
    rows, reached = [0] * count, [0] * count
    for at in order:
        rows[at] = next(row for row in range(count) if reached[row] <= start[at])
        reached[rows[at]] = end[at]
    assert pack_rows(start, end).tolist() == rows
    around = [next((at for at in order[::-1] if start[at] <= time < end[at]), -1) for time in times]
    assert innermost(start, end, times).tolist() == around
    values = random.integers(0, 1000, 151)
    least = [values[first : last + 1].min() for first, last in zip(start, end, strict=True)]
    assert reduce_slices(np.minimum, values, start, end + 1).tolist() == least


def test_the_number_of_passes_does_not_grow_with_the_depth(monkeypatch):
    def passes(depth):
        counter = Mock(wraps=_first_row)
        monkeypatch.setattr("gpuprof_ext.model.intervals._first_row", counter)
        start = np.arange(depth)
        assert pack_rows(start, 2 * depth - start).tolist() == start.tolist()
        return counter.call_count

    assert passes(500) == passes(5000)
