"""Lines, modules and ranges of torch.profiler's files, against a plain walk over their JSON."""

import gzip
import json
import re
from collections import Counter, defaultdict

import pytest

import gpuprof_ext as gp
from tests.support.chrome import kernel, launch

_WORK = ("kernel", "gpu_memcpy", "gpu_memset")


def walked(path):
    """For each GPU event: its time, whether it is backward's, and the slices around its forward operation."""
    with gzip.open(path) as file:
        slices = [event for event in json.load(file)["traceEvents"] if event.get("ph") == "X"]
    around, open_on = {}, defaultdict(list)
    for event in sorted(slices, key=lambda event: (event["ts"], -event["dur"])):
        opened = open_on[event["pid"], event["tid"]]
        opened[:] = [each for each in opened if each["ts"] + each["dur"] > event["ts"]]
        around[id(event)] = [*opened]
        opened.append(event)
    calls, forward = {}, {}
    for event in sorted(slices, key=lambda event: (event["ts"], -event["dur"])):
        args = event.get("args", {})
        if event["cat"] in ("cuda_runtime", "cuda_driver"):
            calls[args["correlation"]] = event
        elif "Sequence number" in args and not args.get("Fwd thread id"):
            names = [str(event["tid"]), *(each["name"] for each in around[id(event)])]
            if not any("autograd" in name for name in names):
                forward[args["Sequence number"]] = event
    for event in slices:
        if event["cat"] in _WORK and (call := calls.get(event["args"]["correlation"])):
            node = next((each for each in around[id(call)] if "autograd::engine" in each["name"]), None)
            source = forward.get(node["args"].get("Sequence number")) if node else call
            yield round(event["dur"] * 1000), bool(node), around[id(source)] if source else []


@pytest.mark.parametrize("name", ["mi300_stacks_memory", "b200_eager_stacks"])
def test_modules_agree_with_the_walk(shared, tmp_path, name):
    expected = defaultdict(lambda: [0, 0])
    for ns, is_backward, around in walked(path := shared / f"traces/{name}.json.gz"):
        labels = [each["name"][11:] for each in around if each["name"].startswith("nn.Module: ")]
        for at in range(len(labels)):
            expected[".".join(labels[1 : at + 1]) or re.sub(r"_\d+$", "", labels[0])][is_backward] += ns
    trace = gp.load(path)
    assert {row.name: [row.forward_ns, row.backward_ns] for row in trace.modules()} == expected != {}
    again = gp.load(trace.save(tmp_path / "trace.json"))
    assert (again.modules(), again.lines(), again.steps()) == (trace.modules(), trace.lines(), trace.steps())


@pytest.mark.parametrize(
    ("name", "forward"),
    [
        ("mi300_stacks_memory", "LayerNorm affine=True"),
        ("a100_nccl_metadata", "## forward ##"),
        ("dlrm_8_ranks/worker0_step_12.1694128201545.pt.trace", "## forward ##"),
    ],
)
def test_ranges_agree_with_the_walk(shared, name, forward):
    expected, backward = [0, 0], 0
    for ns, is_backward, around in walked(path := shared / f"traces/{name}.json.gz"):
        expected[is_backward] += ns * any(each["name"] == forward for each in around)
        backward += ns * is_backward
    trace = gp.load(path)
    assert [[row.forward_ns, row.backward_ns] for row in trace.ranges() if row.name == forward] == [expected]
    assert sum(row.backward_ns for row in trace.lines()) >= backward > 0


def profiled(tmp_path, reentrant, numbers=True):
    """A real profile on the CPU, with an invented kernel of 1 µs for each product."""
    torch = pytest.importorskip("torch")
    from tests.support.models import Net, batch

    model, x, path = Net(reentrant=reentrant), batch(), tmp_path / "profile.json"
    model(x).sum().backward()
    with torch.profiler.profile(with_stack=True) as profile:
        model(x).sum().backward()
    profile.export_chrome_trace(str(path))
    events = json.loads(path.read_text())["traceEvents"]
    for number, product in enumerate([event for event in events if event.get("name") == "aten::mm"], 1):
        at = product["ts"] + product["dur"] / 2
        events += [
            launch(at, number, 0.01, pid=product["pid"], tid=product["tid"]),
            kernel(at + 1, 1, correlation=number),
        ]
    if not numbers:
        events = [event for event in events if event.get("cat") != "fwdbwd"]
        for event in events:
            event.get("args", {}).pop("Sequence number", None)
    path.write_text(json.dumps({"traceEvents": events}))
    return gp.load(path)


@pytest.mark.parametrize(("reentrant", "backward"), [(None, 2), (False, 3), (True, 3)])
def test_a_recomputation_goes_to_its_own_module(tmp_path, reentrant, backward):
    rows = {row.name: row for row in profiled(tmp_path, reentrant).modules()}
    assert len(rows) == 10
    found = [rows[f"Block_1.Linear_{number}"] for number in (2, 3)]
    assert [(row.calls, row.forward_ns, row.backward_ns) for row in found] == [(1, 1000, 1000 * backward)] * 2


def test_a_file_without_sequence_numbers_says_so(tmp_path, capsys):
    trace = profiled(tmp_path, None, numbers=False)
    assert Counter(row.function for row in trace.lines() if row.backward_ns == 12_000) == {"profiled": 1}
    trace.show()
    assert "stays on backward(): the file has no sequence numbers" in capsys.readouterr().out
