import gzip
import json
import pickle

import numpy as np
import pytest

from gpuprof_ext import formats
from gpuprof_ext.model.combine import between, by_process, merge
from gpuprof_ext.model.events import Events, Kind, Lane
from gpuprof_ext.model.provenance import Process
from gpuprof_ext.model.units import PLAIN
from tests.support.chrome import document, event, launch
from tests.support.resolved import resolved


def operator(name, ts, number, forward_thread=0, tid=100):
    args = {"Sequence number": number, "Fwd thread id": forward_thread}
    return event("cpu_op", name, ts, 2, tid=tid, args=args)


def flow(phase, ts, tid):
    return {"ph": phase, "cat": "fwdbwd", "name": "fwdbwd", "id": 1, "pid": 100, "tid": tid, "ts": ts}


def links(events):
    name = np.array(events.names)[events.name]
    return {name[source]: name[target] for source, target in enumerate(events.linked) if target >= 0}


def test_a_node_links_to_the_last_operator_that_shows_its_number(read):
    forward = [operator("view", 1, 5), operator("mm", 4, 5), operator("relu", 8, 6)]
    backward = [operator(name, 20 + at, 6 - at, 1, 200) for at, name in enumerate(["dRelu", "dMm", "dLost"])]
    events = read(document(*forward, *backward))
    assert links(events) == {"dRelu": "relu", "dMm": "mm"}
    assert events.sequence.tolist() == [5, 5, 6, 6, 5, 4]
    assert events.arg_sets == ({},)


def test_only_a_flow_tells_apart_threads_that_count_alike(read):
    both = [operator(f"{n} on {tid}", 4 * n, n, tid=tid) for n in (1, 2) for tid in (100, 101)]
    both += [operator("d2", 20, 2, 7, 200), operator("d1", 24, 1, 7, 200)]
    assert links(read(document(*both))) == {}
    events = read(document(*both, flow("f", 20, 200), flow("s", 8, 101)))
    assert links(events) == {"d2": "2 on 101", "d1": "1 on 101"}
    assert (len(events), events.warnings) == (6, ())


def test_a_wait_links_to_the_record_of_its_event(read):
    calls = [launch(1, 8, name="record"), launch(5, 9, name="wait"), launch(9, 10, name="unrecorded")]
    syncs = [
        event("cuda_sync", "Sync", 12, 1, 0, 7, {"correlation": own, "wait_on_cuda_event_record_corr_id": of})
        for own, of in ((9, 8), (10, -1))
    ]
    assert links(read(document(*calls, *syncs))) == {"wait": "record"}


@pytest.mark.parametrize("name", ["mi300_stacks_memory", "mi250_rocm62_train"])
def test_sequence_numbers_alone_give_the_links_of_kinetos_flows(shared, read, name):
    trace = json.loads(gzip.decompress((shared / f"traces/{name}.json.gz").read_bytes()))
    events = read(json.dumps(trace).encode())
    flows = [each for each in trace["traceEvents"] if each.get("cat") == "fwdbwd"]
    trace["traceEvents"] = [each for each in trace["traceEvents"] if each.get("cat") != "fwdbwd"]
    assert (events.linked >= 0).sum() >= len(flows) / 2 > 0
    assert read(json.dumps(trace).encode()).linked.tolist() == events.linked.tolist()


def test_links_survive_joining_and_cutting(read):
    def chain(pid):
        events = Events.of(
            start=[0, 10, 20, 30],
            end=[5, 15, 25, 35],
            kind=[Kind.OPERATOR] * 4,
            name=range(4),
            names=tuple(f"{letter}{pid}" for letter in "abcd"),
            lanes=(Lane(0, None, 1),),
            processes=(Process(pid),),
        )
        return events.with_links(np.array([1, 2]), np.array([0, 1])).with_links(np.array([3]), np.array([1]))

    both = merge([chain(1), chain(2)])
    each = [{f"b{pid}": f"a{pid}", f"c{pid}": f"b{pid}", f"d{pid}": f"b{pid}"} for pid in (1, 2)]
    assert links(both.take(np.arange(8)[::-1])) == each[0] | each[1]
    assert [links(part) for part in by_process(both)] == each
    cut = between(both, 8, 28)
    assert links(cut) == links(read(formats.export_bytes(cut))) == {"c1": "b1", "c2": "b2"}


def test_chrome_counters_keep_their_values(read):
    samples = [(9, {"depth": 2.5, "free": 1}), (3, {"depth": "7"}), (12, {"depth": "many"})]
    events = read(document(*({"ph": "C", "name": "queue", "ts": ts, "args": args} for ts, args in samples)))
    assert [(c.name, c.unit, c.time.tolist(), c.value.tolist()) for c in events.counters] == [
        ("queue depth", PLAIN, [0, 6000], [7, 2.5]),
        ("queue free", PLAIN, [6000], [1]),
    ]
    assert "Left out 1 event" in events.warnings[0]
    assert resolved(read(formats.export_bytes(events))) == resolved(events)
    assert pickle.loads(pickle.dumps(events)).counters[0].unit is PLAIN
