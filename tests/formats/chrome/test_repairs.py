"""Each kind of fault that files have, on generated inputs."""

import codecs
import gzip
import json
import random
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpuprof_ext as gp
from gpuprof_ext import formats
from gpuprof_ext.model.errors import TraceFileError
from gpuprof_ext.model.events import Kind
from tests.support.chrome import document, event, kernel, launch, names
from tests.support.resolved import resolved

KERNELS = [kernel(1000 + 10 * number, name=f"k{number}") for number in range(12)]
SOUND = document(*KERNELS)
BLOCKS = pytest.mark.parametrize("block", [64, 2**17])


def pasted(name, args=b"{}"):
    """A range whose name and arguments are written without any escaping."""
    return (
        b'{\n "ph": "X", "cat": "user_annotation", "name": "%s", "pid": 1, "tid": 1,\n'
        b' "ts": 990, "dur": 50,\n "args": %s\n}' % (name, args)
    )


def everywhere(odd):
    return document(odd, *KERNELS[:6], odd, odd, *KERNELS[6:], odd)


@BLOCKS
@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + SOUND.replace(b"\n", b"\r\n"),
        SOUND.decode().encode("utf-16"),
        codecs.BOM_UTF16_BE + SOUND.decode().encode("utf-16-be"),
        gzip.compress(SOUND),
        gzip.compress(gzip.compress(SOUND)),
        gzip.compress(SOUND[:500]) + gzip.compress(SOUND[500:]) + b"\0" * 100,
        json.dumps(json.loads(SOUND), indent=4, sort_keys=True).encode(),
        json.dumps(json.loads(SOUND), separators=(",", ":")).encode(),
        json.dumps(KERNELS).encode(),
        b"\n" * 200 + SOUND + b"\0" * 200,
        document(*KERNELS, b"{}"),
        SOUND.replace(b"\n]", b",\n]"),
        document(
            *({key: str(value) if key != "args" else value for key, value in k.items()} for k in KERNELS)
        ),
    ],
    ids=range(13),
)
def test_however_it_was_saved_it_reads_the_same(read, saved, block):
    assert resolved(read(saved, block)) == resolved(read(SOUND))


@BLOCKS
@pytest.mark.parametrize(
    "name",
    [
        'load "train" split',
        'one " quote',
        'ends with a quote"',
        'config {"a": "b", "c": [{"d": 1}, {"e": 2}]}',
        r"C:\Users\me\train.py(3): forward",
        r"torch\nn\functional.py(12): relu",
        "C:\\folder\\",
        "two\nlines\tand\x01more",
        r"half a pair \ud800",
    ],
)
def test_unescaped_names_load_intact(read, name, block):
    events = read(everywhere(pasted(name.encode())), block)
    assert names(events, Kind.RANGE) == [name] * 4
    assert len(names(events, Kind.KERNEL)) == 12
    [warning] = events.warnings
    assert "unescaped" in warning


@BLOCKS
@pytest.mark.parametrize(
    "args",
    [
        *(b'{"rate": %s, "Input Dims": [[2]]}' % word for word in (b"inf", b"-nan", b"NaN", b"-Infinity")),
        b'{"rate": -nan(ind), "Input Dims": [[2]]}',
        b'{"Process Group Description": , "Input Dims": [[2]]}',
        b'{, "Input Dims": [[2]],}',
        b'{"Concrete Inputs": ["say "hi" twice", "C:\\data"], "Input Dims": [[2]]}',
    ],
)
def test_faults_in_arguments_spare_the_other_arguments(read, args, block):
    events = read(everywhere(pasted(b"inf, nan,]", args)), block)
    assert names(events, Kind.RANGE) == ["inf, nan,]"] * 4
    assert [events.arg_sets[index] for index in events.args[events.kind == Kind.RANGE]] == [
        {"Input Dims": [[2]]}
    ] * 4
    assert events.warnings[0].startswith("4 events had")


@BLOCKS
@pytest.mark.parametrize("args", [b"[1, 2]", b'{"a": <Tensor at 0x7f>}', b"{'a': None}"])
def test_unreadable_arguments_spare_the_event(read, args, block):
    events = read(everywhere(pasted(b"range", args)), block)
    assert len(events) == 16
    assert events.warnings == ("4 events had unreadable arguments, which were left out.",)


def test_bytes_that_are_not_utf8_are_replaced(read):
    events = read(everywhere(pasted(b"caf\xe9")))
    assert names(events, Kind.RANGE) == ["caf\ufffd"] * 4
    assert "UTF-8" in events.warnings[0]


JSON = st.recursive(
    st.none() | st.integers(-9, 9) | st.text('{}[]",:\\ ph\n'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["ph", "a", "}"]), inner),
    max_leaves=8,
)


@given(st.lists(st.tuples(st.text('{}[]",: \\é'), JSON), min_size=1, max_size=6), st.integers(32, 400), JSON)
def test_valid_json_is_never_mistaken_for_damage(read, contents, block, other):
    listed = [event("cpu_op", name, 5, 1, args={"Input Dims": value}) for name, value in contents]
    events = read(json.dumps({"before": other, "traceEvents": listed, "after": [other] * 2}).encode(), block)
    assert names(events) == [name for name, _ in contents]
    assert [events.arg_sets[index].get("Input Dims") for index in events.args] == [v for _, v in contents]
    assert events.warnings == ()


@BLOCKS
def test_a_file_cut_anywhere_gives_its_whole_events(read, block):
    text = document(*KERNELS[:3])
    for size in range(text.index(b"[") + 1, len(text) - 1):
        events = read(text[:size], block)
        assert names(events) == ["k0", "k1", "k2"][: text[:size].count(b"}}")], size
        assert "cut off" in events.warnings[0], size
        assert not any("damaged" in warning for warning in events.warnings), size


def test_a_cut_gzip_stream_gives_all_that_it_holds(read):
    packed = gzip.compress(document(*(kernel(10 * number + 1) for number in range(3000))))
    for size in (len(packed) // 2, len(packed) - 4):
        events = read(packed[:size])
        assert len(events) == zlib.decompressobj(31).decompress(packed[:size]).count(b"}}") > 1000
        [warning] = events.warnings
        assert "cut off" in warning


def test_a_wrong_checksum_is_reported(read):
    packed = bytearray(gzip.compress(document(*(kernel(10 * number + 1) for number in range(3000)))))
    packed[-6] ^= 1
    assert any("gzip data is damaged" in warning for warning in read(bytes(packed)).warnings)


@BLOCKS
@pytest.mark.parametrize("junk", [b'{"ph": "X", "cat": \0\0\0\0 7}', b'{"ph": "X", "args": {"a": 1}'])
def test_damage_costs_only_the_events_that_it_touches(read, junk, block):
    events = read(everywhere(junk), block)
    assert names(events) == [f"k{number}" for number in range(12)]
    assert any("damaged" in warning for warning in events.warnings)
    assert events.losses.dropped is None


def test_a_broken_header_keeps_its_readable_fields(read):
    text = document(*KERNELS, note="x", distributedInfo={"rank": 3}, baseTimeNanoseconds=10**18)
    events = read(text.replace(b'"x"', b"not json").replace(b"trace.json", b"C:\\Users"))
    assert (len(events), events.processes[0].rank, events.origin_ns) == (12, 3, 10**18 + 10**6)
    [warning] = events.warnings
    assert "not valid JSON" in warning


def test_a_second_trace_in_the_file_is_reported(read):
    events = read(SOUND + SOUND)
    assert len(events) == 12
    assert "More events follow" in events.warnings[0]


@pytest.mark.parametrize(
    ("ts", "dur"),
    [
        (0, 0),
        (0, 1.7e15),
        (-1.7e15, 0),
        (1.7e15, -1),
        (1.7e15, 2**64),
        (None, 4),
        (1.7e15, None),
        ("soon", 4),
    ],
)
def test_events_without_a_time_are_counted_and_left_out(read, ts, dur):
    events = read(document(kernel(1.7e15), kernel(ts, dur), kernel(1.7e15 + 10)))
    assert (events.start.tolist(), events.losses.without_time) == ([0, 10_000], 1)
    assert events.warnings == ("Left out 1 event without a valid start or duration.",)


@pytest.mark.parametrize("first", [0, -500])
def test_a_trace_may_begin_at_zero_or_before(read, first):
    events = read(document(kernel(first), kernel(120e6)))
    assert (len(events), events.warnings) == (2, ())


@given(
    st.lists(st.integers(0, 10**12), min_size=1, max_size=5), st.sampled_from([1, 2**43 * 1000, 17 * 10**17])
)
def test_times_are_exact_at_any_magnitude(read, offsets, base):
    times = [base + offset for offset in [0, *offsets]]
    line = b'{"ph": "X", "cat": "kernel", "name": "k", "pid": 0, "tid": 7, "ts": %d.%03d, "dur": 0.201}'
    events = read(document(*(line % divmod(time, 1000) for time in times)))
    assert (events.start + events.origin_ns).tolist() == times
    assert set(events.duration.tolist()) == {201}


def test_begins_and_ends_pair_up_within_their_thread(read):
    def half(phase, name, ts, tid=1):
        return {"ph": phase, "cat": "user_annotation", "name": name, "pid": 1, "tid": tid, "ts": ts}

    listed = [
        half("B", "outer", 10),
        half("B", "other", 11, tid=2),
        half("B", "inner", 13),
        half("E", "", 15),
    ]
    events = read(document(half("E", "", 17), *listed, half("E", "", 18)), block=64)
    assert dict(zip(names(events), events.duration.tolist(), strict=True)) == {"outer": 7000, "inner": 2000}
    assert ["stray" in events.warnings[0], "never ended" in events.warnings[1]] == [True, True]


def test_a_kernel_before_its_launch_draws_a_warning_about_clocks(read):
    [warning] = read(document(launch(1010, 5), kernel(1000, correlation=5))).warnings
    assert "clocks" in warning
    assert "10 µs" in warning


def test_joined_processes_do_not_lend_each_other_launches(read):
    events = read(document(launch(10, 5, pid=1), launch(30, 5, pid=2), kernel(20, correlation=5)))
    assert (len(events.lanes), events.losses.without_launch) == (3, 1)
    assert "several processes" in events.warnings[0]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b" \n", "empty"),
        (gzip.compress(b"", mtime=0), "empty"),
        (b"\x1f\x8b" + b"\xff" * 30, "gzip data is damaged"),
        (b"\n<html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"PK\x03\x04", "archive"),
        (b"\x80\x02}q", "gpuprof hang"),
        (b"name,duration\n", "not JSON"),
        (b'{"cells": []}', "not a trace"),
        (b"[1, 2, 3]", "not a trace"),
        (b'[{"loss": 1}]', "not a trace"),
        (b'{"schemaVersion": 1, "devi', "cut off"),
    ],
)
def test_other_files_are_refused_by_name(read, content, cause):
    with pytest.raises(TraceFileError, match=rf"trace\.json: .*{cause}"):
        read(content)


PIECES = [
    b'"',
    b"\\",
    b"{",
    b"}",
    b"[",
    b"]",
    b",",
    b":",
    b"\0",
    b"\xff",
    b"-",
    b"9" * 19,
    b"e999",
    b"nan",
    b"null",
]


def mutated(text, chance):
    text = bytearray(text)
    for _ in range(chance.randint(1, 6)):
        at, other = chance.randrange(len(text)), chance.randrange(len(text))
        piece = chance.choice([b"", chance.choice(PIECES), chance.randbytes(1), text[other : other + 40]])
        text[at : at + chance.choice([0, 1, 1, 3, 30])] = piece
    return bytes(text)


def fuzz_seed():
    memory = {"Device Type": 1, "Device Id": 0, "Total Allocated": 5, "Total Reserved": 9}
    return document(
        {"ph": "M", "name": "thread_name", "pid": 100, "tid": 100, "args": {"name": "main"}},
        event("python_function", "train.py(3): step", 1, 90),
        event("cpu_op", "aten::mm", 2, 9, args={"Input Dims": [[2, 3], []]}),
        launch(3, 1),
        kernel(10, correlation=1, grid=[1, 2, 3], block=[32, 1, 1]),
        event("gpu_memcpy", "Memcpy HtoD (Pinned -> Device)", 20.125, 2, 0, 7, {"bytes": 8}),
        event("cuda_sync", "Stream Sync", 30, 2, 0, 7, {"correlation": 1}),
        {"ph": "i", "name": "[memory]", "ts": 5, "args": memory},
        *({"ph": phase, "name": "r", "pid": 1, "tid": 1, "ts": 7} for phase in "BE"),
        deviceProperties=[{"id": 0, "name": "H100", "numSms": 132, "computeMajor": 9, "computeMinor": 0}],
        distributedInfo={"rank": 1},
        baseTimeNanoseconds=10**18,
    )


def check_mutation(read, text, chance):
    """Whatever opens can be analysed, and converts to a sound file. Returns whether it opened."""
    try:
        events = read(mutated(text, chance), chance.choice([97, 2**17]))
    except TraceFileError:
        return False
    assert (events.end >= events.start).all()
    again = read(formats.export_bytes(events))
    assert gp.Trace(again).summary() == gp.Trace(events).summary()
    return True


@pytest.mark.parametrize("ours", [False, True])
def test_seeded_mutations_open_or_are_refused(read, ours):
    text = gzip.decompress(formats.export_bytes(read(fuzz_seed()))) if ours else fuzz_seed()
    assert sum(check_mutation(read, text, random.Random(seed)) for seed in range(300)) > 240
