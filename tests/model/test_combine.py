from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from gpuprof_ext.model.combine import between, merge
from gpuprof_ext.model.events import Events, Kind, Lane
from gpuprof_ext.model.provenance import Losses, Process

kernels = st.lists(st.tuples(st.integers(1, 90), st.integers(0, 30), st.sampled_from("abc")), max_size=12)


def launched(kernels, pid=1, origin_ns=0):
    """Each kernel follows its own launch, which takes 1 ns."""
    names = tuple(dict.fromkeys(["launch", *(name for *_, name in kernels)]))
    return Events.of(
        start=[time for start, *_ in kernels for time in (start - 1, start)],
        end=[time for start, length, _ in kernels for time in (start, start + length)],
        kind=[Kind.RUNTIME, Kind.KERNEL] * len(kernels),
        name=[index for *_, name in kernels for index in (0, names.index(name))],
        lane=[0, 1] * len(kernels),
        correlation=[index // 2 for index in range(2 * len(kernels))],
        names=names,
        lanes=(Lane(0, None, 1), Lane(0, 0, 7)),
        processes=(Process(pid),),
        origin_ns=origin_ns,
    )


@given(kernels, kernels)
def test_merge_keeps_epoch_times_names_and_launches(first, second):
    def described(events):
        launches = events.start[events.launch] + events.origin_ns
        rows = zip(
            events.start + events.origin_ns,
            events.name,
            launches,
            events.process_of(),
            events.kind,
            strict=True,
        )
        return [
            (time, events.names[n], at, events.processes[p].pid) for time, n, at, p, kind in rows if not kind
        ]

    parts = [launched(first, 1, 500), launched(second, 2, 100)]
    assert described(merge(parts)) == described(parts[0]) + described(parts[1])


def test_an_unknown_loss_stays_unknown():
    parts = [replace(launched([]), losses=Losses(2, 0, 0, dropped)) for dropped in (3, None)]
    assert merge(parts).losses == Losses(4, 0, 0, None)


@given(kernels, st.integers(0, 120))
def test_two_slices_add_up_and_keep_their_launches(given, cut):
    slices = [between(launched(given), *bounds) for bounds in ((0, cut), (cut, 200))]
    assert sum(part.duration[part.is_kind(Kind.KERNEL)].sum() for part in slices) == sum(k[1] for k in given)
    assert all((part.launch[part.is_kind(Kind.KERNEL)] >= 0).all() for part in slices)
