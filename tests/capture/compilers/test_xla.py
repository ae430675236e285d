"""JAX's scopes and lines, with JAX itself played by a few objects.

The recording and the HLO are those of JAX 0.11.2 on an H200, for three steps of this:

     8  x = jnp.sin(x) * 2                  in the scope "embed"
    11  x = x @ each                        in "layer0" to "layer2"
    12  x = jax.nn.softmax(x)               likewise
    14  return (x * x).mean()               in "loss"
    19  return [a - 0.01 * b ...], loss     in "sgd"
    23  x = jnp.asarray(host)
    24  w, loss = update(w, x)
"""

import gzip
import itertools
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace as Fake

import numpy as np
import pytest

import gpuprof_ext as gp
from gpuprof_ext.capture.compilers.xla import with_jax
from gpuprof_ext.capture.compilers.xla.places import scopes_in
from gpuprof_ext.model.events import Kind
from gpuprof_ext.view.reports.trace.unplaced import unplaced_notes
from tests.standin import DEVICE, DEVICE_TO_HOST, HOST_TO_DEVICE, PINNED
from tests.support.traces import line_holding, traced

RECORDINGS = Path(__file__).parents[1] / "recordings"
HLO = gzip.decompress((RECORDINGS / "jax-0.11.hlo.gz").read_bytes()).decode()
FINGERPRINTS = itertools.count()


@pytest.fixture
def jax(monkeypatch):
    live, reads = [], []

    def compile(text, name="jit_update"):
        module = Fake(name=name, to_string=lambda: reads.append(name) or text)
        live.append(Fake(fingerprint=next(FINGERPRINTS), traceback=None, hlo_modules=lambda: [module]))

    bridge = Fake(_backends={"cuda": Fake(live_executables=lambda: live)})
    monkeypatch.setitem(sys.modules, "jax", Fake(jit=None, __spec__=None))
    monkeypatch.setitem(sys.modules, "jax._src.xla_bridge", bridge)
    return Fake(compile=compile, bridge=bridge, reads=reads)


@pytest.fixture(scope="module")
def recorded():
    return gp.load(RECORDINGS / "jax-0.11.json.gz")._events


@pytest.fixture(params=["with XLA's ranges", "without"])
def events(request, recorded):
    """The ranges are missing if JAX ran before the extension was loaded."""
    ranges = recorded.is_kind(Kind.RANGE, Kind.GPU_RANGE)
    return recorded.take(~ranges) if request.param == "without" else recorded


def placed(events):
    return gp.Trace(with_jax(events, [], Fake(source=True, lines=True), {"train.py": "train.py"}))


def kernels_by_line(trace):
    return {row.line: row.kernels for row in trace.lines() if row.kernels}


def notes(trace):
    return " ".join(unplaced_notes(trace._events)).strip()


def program(*instructions):
    """Each is a name, its operands, and an op_name. All but cuBLAS's are fusions, and equal ones."""
    text = "HloModule jit_f\n\n%body (p: f32[8]) -> f32[8] {\n  ROOT %p = f32[8]{0} parameter(0)\n}\n\n"
    text += "ENTRY %main (x: f32[8]) -> f32[8] {\n  %x = f32[8]{0} parameter(0)\n"
    for name, size, operands, op_name in instructions:
        what = f'custom-call({operands}), custom_call_target="__cublas$gemm"'
        what = f"fusion({operands}), kind=kLoop, calls=%body" if "fusion" in name else what
        text += f'  %{name} = f32[{size}]{{0}} {what}, metadata={{op_name="jit(f)/{op_name}"}}\n'
    return text + "}\n"


def scopes_of(gpu, *kernels):
    """The GPU time of each scope, for kernels of 1, 10, 100 ... µs in a graph."""
    graph = gpu.capture(lambda: [gpu.launch(name, 1000 * 10**at) for at, name in enumerate(kernels)])
    trace = traced(graph)
    return {row.name: row.gpu_ns // 1000 for row in trace.ranges()}, trace


def test_a_replayed_graph_is_charged_to_scopes_lines_and_passes(jax, events):
    jax.compile(HLO)
    trace = placed(events)
    assert kernels_by_line(trace) == {8: 6, 11: 27, 12: 27, 14: 9, 19: 6}
    assert sum(row.gpu_ns for row in trace.lines()) == sum(row.gpu_ns for row in gp.Trace(events).lines())
    ranges, modules = ({row.name: row for row in rows} for rows in (trace.ranges(), trace.modules()))
    scopes = ["embed", "layer0", "layer1", "layer2", "loss", "sgd"]
    assert sum(ranges[name].gpu_ns for name in scopes) == ranges["jit(update)"].gpu_ns == 712_609
    assert (ranges["layer1"].count, ranges["layer1"].forward_ns) == (3, 84_016)
    assert (ranges["layer1"].backward_ns, ranges["embed"].backward_ns) == (153_760, 0)
    assert [modules[name].gpu_ns for name in scopes] == [ranges[name].gpu_ns for name in scopes]
    assert not [name for name in ranges if ":#" in name]
    assert (len(trace.steps()), trace.summary().warnings, notes(trace)) == (3, [], "")


def test_an_upload_from_cpp_gets_the_line_that_waited_for_it(jax, events):
    (row,) = [row for row in placed(events).lines() if row.line == 23]
    assert row.memcpy_bytes == 2 * 3 * 2048 * 1024 * 4  # JAX copies it once more on the GPU


def test_all_survives_the_export(jax, events, tmp_path):
    jax.compile(HLO)
    trace = placed(events)
    opened = gp.load(trace.save(tmp_path / "trace.json.gz"))
    assert (opened.ranges(), opened.modules()) == (trace.ranges(), trace.modules())
    assert kernels_by_line(opened) == kernels_by_line(trace)


def test_the_program_that_ran_is_chosen_and_read_once(jax, events):
    jax.compile(program(("fusion.59", 8, "%x", "other/sin")), "jit_f")
    jax.compile(HLO.replace("embed", "stale").replace("fusion.27", "fusion.127"))
    jax.compile(HLO)
    assert not {"other", "stale"} & {row.name for row in placed(events).ranges()}
    jax.reads.clear()
    assert (kernels_by_line(placed(events))[11], jax.reads) == (27, [])


def test_a_dropped_function_is_not_mistaken_for_another(jax, events):
    jax.compile(program(("fusion.59", 8, "%x", "other/sin")))
    trace = placed(events)
    assert kernels_by_line(trace) == {24: 75}
    assert "keep what jax.jit returned in a variable" in notes(trace)


@pytest.mark.parametrize("fault", ["backends", "text"])
def test_an_unknown_jax_loses_only_its_scopes(jax, recorded, fault):
    jax.compile(HLO.replace("ENTRY", "MAIN"))
    if fault == "backends":
        del jax.bridge._backends
    trace = placed(recorded)
    assert kernels_by_line(trace) == {24: 75}
    assert "This version of JAX is not understood" in trace.summary().warnings[0]


def test_a_library_kernel_is_placed_by_the_schedule(jax, gpu):
    steps = [("a", 1, "%x", "A/dot"), ("fusion.1", 2, "%a", "B/sin"), ("c", 3, "%fusion.1", "C/dot")]
    jax.compile(program(*steps), "jit_f")
    scopes, _ = scopes_of(gpu, "gemm", "splitKreduce", "fusion_1", "gemm")
    assert scopes == {"jit(f)": 1111, "A": 11, "B": 100, "C": 1000}


@pytest.mark.parametrize("around", ["", "block/"])
def test_a_doubtful_library_kernel_gets_only_what_is_certain(jax, gpu, around):
    steps = [("fusion.1", 1, "%x", "A/sin"), ("b", 2, "%fusion.1", f"{around}B/dot")]
    jax.compile(program(*steps, ("c", 3, "%b", f"{around}C/dot")), "jit_f")
    scopes, trace = scopes_of(gpu, "fusion_1", "gemm", "either", "gemm")
    assert scopes == {"jit(f)": 1111, "A": 1, "B": 10, "C": 1000} | ({"block": 1110} if around else {})
    assert notes(trace).startswith("100 µs (9.0% of the GPU time) stays on the line of a jitted") != bool(
        around
    )


def test_a_lone_kernel_is_not_taken_for_part_of_a_larger_program(jax, gpu):
    jax.compile(program(*((f"fusion.{size}", size, "%x", "A/sin") for size in (1, 2, 3))), "jit_f")
    assert scopes_of(gpu, "fusion_1")[0] == {}


@pytest.mark.parametrize(
    ("op_name", "scopes"),
    [
        ("jit(f)/jit(main)/dot_general", ()),
        ("jit(f)/transpose(jvp(M))/block_0/Dense_0/dot_general", ("M", "block_0", "Dense_0")),
        ("jit(f)/jvp(o)/cond/branch_1_fun/cell/add", ("o", "cell")),
        ("jit(f)/transpose(jvp(o))/while/body/eval_jaxpr/checkpoint/cell/mul", ("o", "cell")),
        ("jit(f)/transpose(jvp(o))/jvp(o)/checkpoint/rematted_computation/cell/tanh", ("o", "cell")),
        ("jit(f)/transpose(jvp(o))/vmap(BTNH,BSNH->BNTS)/transpose;jit(f)/p/add", ("o",)),
    ],
)
def test_only_the_users_names_are_scopes(op_name, scopes):
    assert scopes_in(op_name) == scopes


@pytest.fixture
def arrays(jax, gpu, monkeypatch):
    """Like XLA, these copy on threads that run none of the user's code."""

    def copy(*arguments):
        thread = threading.Thread(target=gpu.copy, args=arguments)
        thread.start()
        thread.join()

    class Array:
        shape, dtype, is_fully_replicated, _npy_value = (8,), np.dtype("f4"), True, None
        sharding = Fake(shard_shape=lambda shape: shape)

        def block_until_ready(self):
            time.sleep(0.02)
            return self

        @property
        def _value(self):
            copy(32, DEVICE_TO_HOST, DEVICE, PINNED)
            return 7

    client = Fake(batched_device_put=lambda aval, *_: copy(aval.nbytes, HOST_TO_DEVICE, PINNED, DEVICE))
    monkeypatch.setitem(sys.modules, "jax._src.array", Fake(ArrayImpl=Array))
    monkeypatch.setitem(sys.modules, "jax._src.lib", Fake(xla_client=client))
    return Array, client


def test_uploads_reads_and_waits_get_their_lines(arrays, gpu, tmp_path):
    (Array, client), host = arrays, np.ones(100)
    before = dict(vars(Array)), dict(vars(client))

    def run():
        for _ in range(2):
            client.batched_device_put(host, Array.sharding, [host], [])
            gpu.launch()
            assert Array()._value == 7
            Array().block_until_ready()
        gpu.launch()

    trace = traced(run)
    for each in (trace, gp.load(trace.save(tmp_path / "trace.json.gz"))):
        assert line_holding(each, "client.batched_device_put").memcpy_bytes == 1600
        read, wait = line_holding(each, "._value"), line_holding(each, ".block_until_ready")
        assert (read.memcpy_bytes, read.blocked_ns > 0, wait.blocked_ns >= 40e6) == (64, True, True)
    events = trace._events
    own = events.lane == events.lane[events.launch[events.is_kind(Kind.KERNEL)][0]]
    samples = events.take(events.is_kind(Kind.SAMPLE) & own)
    assert (np.sort(samples.start)[1:] >= np.sort(samples.end)[:-1]).all()
    assert (dict(vars(Array)), dict(vars(client))) == before


def test_arguments_that_are_not_understood_reach_jax(arrays, gpu):
    trace = traced(lambda: arrays[1].batched_device_put(Fake(nbytes=48)))
    assert (sum(row.memcpy_bytes for row in trace.lines()), trace.summary().warnings) == (48, [])
