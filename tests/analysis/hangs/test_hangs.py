"""`gpuprof hang`, and `gpuprof attach --flight-recorder`."""

import json
import os
import pickle
import shutil
import signal
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuprof_ext.cli import main
from gpuprof_ext.formats.flight_recorder import parse_dump
from gpuprof_ext.model.errors import TraceFileError
from tests.support.jobs import GPUPROF, isolated, run, running, torchrun, wait_for, write


@pytest.fixture
def hang(capsys):
    def diagnose(folder):
        assert main(["hang", str(folder), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return diagnose


def entry(seq, op="all_reduce", done=True, size=4, group="0"):
    return {
        "process_group": (group, "default_pg" if group == "0" else "undefined"),
        "collective_seq_id": seq,
        "profiling_name": f"nccl:{op}",
        "input_sizes": [[size]],
        "input_dtypes": ["Float"],
        "state": "completed" if done else "scheduled",
        "retired": done,
    }


def dumps(folder, *ranks, groups=("0",), **more):
    config = {name: {"ranks": str(list(range(len(ranks))))} for name in groups}
    for rank, entries in enumerate(ranks):
        if entries is not None:
            content = {"version": "2.9", "pg_config": config, "entries": entries, **more}
            data = json.dumps(content).encode() if rank % 2 else pickle.dumps(content)
            (folder / f"nccl_trace_rank_{rank}").write_bytes(data)
    return folder


def test_the_public_dumps_blame_ranks_9_and_14(shared, hang, capsys):
    folder = shared / "traces/flight_recorder_16_ranks"
    answer = json.loads((shared / "traces/answers.json").read_text())[folder.name]
    found = hang(folder)
    assert found["culprits"] == [9, 14]
    keys = ("group", "seq", "op", "waiting", "missing")
    for row, expected in zip(found["blocked"], answer["first_blocked"], strict=False):
        assert [row[key] for key in keys] == [expected[key] for key in keys]
    assert (found["mismatches"], found["warnings"]) == ([], [])
    main(["hang", str(folder)])
    assert capsys.readouterr().out.startswith("Ranks 9 and 14 hold up the job.")


@pytest.mark.parametrize("lost", [[9], [9, 14], [3], [3, 9, 14]])
def test_lost_dumps_do_not_change_the_blame(shared, hang, tmp_path, lost):
    folder = shutil.copytree(shared / "traces/flight_recorder_16_ranks", tmp_path / "dumps")
    for rank in lost:
        (folder / f"_dump_{rank}").write_bytes((folder / f"_dump_{rank}").read_bytes()[:700])
    found = hang(folder)
    assert (found["culprits"], found["without_dump"], len(found["warnings"])) == ([9, 14], lost, len(lost))


def test_a_sound_job_blames_nobody(hang, tmp_path):
    found = hang(dumps(tmp_path, *[[entry(1), entry(2, "all_to_all", size=rank)] for rank in range(3)]))
    assert (found["culprits"], found["blocked"], found["mismatches"]) == ([], [], [])


def test_a_gloo_collective_that_timed_out_is_retired_and_still_blames(hang, tmp_path):
    first, second = (
        entry(seq) | {"profiling_name": "gloo:all_reduce", "state": "scheduled"} for seq in (1, 2)
    )
    assert hang(dumps(tmp_path, [first, second], [first, second], [first]))["culprits"] == [2]


@pytest.mark.parametrize("state", ["scheduled", "started"])
def test_an_nccl_collective_that_timed_out_is_not_finished(hang, tmp_path, state):
    timed_out = [entry(1) | {"state": state}, entry(2, done=False)]
    found = hang(dumps(tmp_path, [], timed_out, timed_out))
    assert (found["culprits"], found["blocked"][0]["seq"]) == ([0], 1)


def batch(number, *ops, done=True, closer_is_p2p=True):
    numbers = {"p2p_seq_id": number, "is_p2p": True}
    closer = entry(0, "coalesced", done) | numbers | {"is_p2p": closer_is_p2p}
    return [*(entry(0, op, False) | numbers for op in ops), closer]


def ring(rank, number, **how):
    return batch(number, f"send {rank}->{(rank + 1) % 4}", f"recv {rank}<-{(rank - 1) % 4}", **how)


@pytest.mark.parametrize("closer_is_p2p", [True, False])
def test_finished_batches_hold_up_nobody(hang, tmp_path, closer_is_p2p):
    past = [ring(rank, 1, closer_is_p2p=closer_is_p2p) + ring(rank, 2) for rank in range(4)]
    assert hang(dumps(tmp_path, *past))["blocked"] == []
    found = hang(dumps(tmp_path, past[0], *([*own, entry(1, done=False)] for own in past[1:])))
    assert (found["culprits"], len(found["blocked"])) == ([0], 1)


def test_a_stuck_batch_blames_only_the_peer_that_never_came(hang, tmp_path):
    # Rank 3 has exchanged with both of its neighbours, which still wait for rank 1.
    ranks = [ring(0, 1) + ring(0, 2, done=False), ring(1, 1), ring(2, 1) + ring(2, 2, done=False)]
    assert hang(dumps(tmp_path, *ranks, ring(3, 1) + ring(3, 2)))["culprits"] == [1]


def test_batched_collectives_and_dumps_of_only_the_unfinished(hang, tmp_path):
    uneven = [entry(1, "_broadcast_oop", False)] * 2 + [entry(1, "ALLGATHER_coalesced")]
    assert hang(dumps(tmp_path, uneven, [*uneven, entry(2, done=False)]))["culprits"] == [0]
    found = hang(dumps(tmp_path, *([*ring(rank, 1)[:-1], entry(1, done=False)] for rank in range(4))))
    assert [row["op"] for row in found["blocked"]] == ["nccl:all_reduce"]


def test_dumps_in_an_archive(hang, tmp_path):
    (tmp_path / "dumps").mkdir()
    dumps(tmp_path / "dumps", [entry(1, done=False)], [])
    assert hang(shutil.make_archive(tmp_path / "job", "zip", tmp_path, "dumps"))["culprits"] == [1]


def test_when_all_have_joined_the_network_is_suspected(tmp_path, capsys):
    main(["hang", str(dumps(tmp_path, *[[entry(1, done=False)]] * 2))])
    assert "Suspect the network" in capsys.readouterr().out


def test_a_rank_that_finished_early_is_not_missing_from_a_dump_of_active_entries(hang, tmp_path):
    status = {"0": {"last_enqueued_collective": "5"}}
    assert hang(dumps(tmp_path, [], [entry(5, "broadcast", False)], pg_status=status))["culprits"] == []


@pytest.mark.parametrize(("odd", "kind"), [({"op": "broadcast"}, "operation"), ({"size": 8}, "size")])
def test_the_minority_of_a_mismatch_is_blamed(hang, tmp_path, odd, kind):
    usual = [entry(1), entry(2, done=False)]
    found = hang(dumps(tmp_path, usual, [entry(1), entry(2, done=False, **odd)], usual))
    assert found["culprits"] == [1]
    (mismatch,) = found["mismatches"]
    assert (mismatch["seq"], mismatch["kind"]) == (2, kind)
    assert [variant["ranks"] for variant in mismatch["variants"]] == [[0, 2], [1]]


def test_between_two_ranks_history_decides_and_without_it_both_are_named(hang, tmp_path):
    history = [entry(1), entry(2, "broadcast"), entry(3)]
    skipped, kept = [*history, entry(4, done=False)], [*history, entry(4, "broadcast", False)]
    assert hang(dumps(tmp_path, skipped, kept))["culprits"] == [0]
    assert hang(dumps(tmp_path, [entry(1, done=False)], [entry(1, "barrier", False)]))["culprits"] == [0, 1]


def test_a_deadlock_across_groups_is_blamed_on_the_rank_that_left_the_order(hang, tmp_path):
    usual, odd = [entry(1, done=False)], [entry(1, done=False, group="1")]
    found = hang(dumps(tmp_path, usual, usual, odd, usual, groups=("0", "1")))
    assert found["culprits"] == [2]
    assert "deadlock" in found["reasons"][0]["reason"]


def test_no_global_is_ever_loaded(tmp_path, capsys):
    class Makes:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "dump_0").write_bytes(pickle.dumps({"version": "2.9", "entries": [Makes()]}))
    assert main(["hang", str(tmp_path)]) == 2
    assert "it asks to load" in capsys.readouterr().err
    assert not (tmp_path / "made").exists()


@given(st.integers(0, 300), st.booleans())
def test_a_cut_dump_gives_a_message(length, as_json):
    content = {"version": "2.9", "entries": [entry(seq) for seq in range(9)]}
    whole = json.dumps(content).encode() if as_json else pickle.dumps(content, 2)
    assert len(parse_dump(whole, 0, "dump").calls) == 9
    with pytest.raises(TraceFileError, match="Cannot read dump as a flight-recorder dump"):
        parse_dump(whole[:length], 0, "dump")


def test_folders_that_cannot_be_used(tmp_path, capsys):
    def complaint(path):
        assert main(["hang", str(path)]) == 2
        return capsys.readouterr().err

    assert "no file is there" in complaint(tmp_path / "absent")
    (tmp_path / "notes.txt").touch()
    assert "holds no flight-recorder dump" in complaint(tmp_path)
    shutil.copy(dumps(tmp_path, [entry(1)]) / "nccl_trace_rank_0", tmp_path / "older_0")
    assert "Rank 0 has two dumps" in complaint(tmp_path)
    assert main(["hang", str(tmp_path / "older_*")]) == 0


def test_names_stay_text(tmp_path, capsys):
    main(["hang", str(dumps(tmp_path, [entry(1, "\x1b[2J", False)], []))])
    assert "\x1b" not in capsys.readouterr().out


GLOO = """
    import ctypes, os, pathlib, time, torch, torch.distributed as dist

    dist.init_process_group("gloo")
    rank, x = dist.get_rank(), torch.zeros(4)
    pathlib.Path(f"pid{rank}").write_text(str(os.getpid()))
    while not x[0]:
        x[0] = os.path.exists("skip")
        dist.all_reduce(x)
        time.sleep(0.01)
    if rank != 1:
        work = dist.all_reduce(x, async_op=True)
    pathlib.Path(f"own/trace_{rank}.json").write_bytes(torch._C._distributed_c10d._dump_fr_trace_json())
    if rank != 1:
        work.wait()
    while not os.path.exists("lock"): time.sleep(0.01)
    ctypes.PyDLL(None).system(b"touch locked; sleep 99")
"""


@pytest.mark.usefixtures("sockets")
def test_a_real_gloo_job_in_which_one_rank_skips_a_collective(tmp_path, monkeypatch, hang, shell, capsys):
    pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    os.mkdir("own")

    def attach(*words):
        words = "attach", "--job-id", "mine", "--flight-recorder", "--json", *words
        return json.loads(run(*GPUPROF, *words).stdout)

    job = torchrun(3, write(Path("train.py"), GLOO), "--rdzv-id=mine", "--master-port=29500")
    with running(*isolated(*GPUPROF, "run", "--listen", "--", *job)):
        wait_for(lambda: len(list(Path().glob("pid*"))) == 3)
        moving = attach()
        assert (moving["culprits"], moving["ranks"]) == ([], [0, 1, 2])
        assert "not stuck" in moving["warnings"][0]

        Path("skip").touch()
        wait_for(lambda: sum(path.stat().st_size > 0 for path in Path("own").iterdir()) == 3)
        stuck = attach("--export", "dumps")
        assert stuck["culprits"] == hang("dumps")["culprits"] == hang("own")["culprits"] == [1]
        (blocked,) = stuck["blocked"]
        assert (blocked["op"], blocked["waiting"], blocked["missing"]) == ("gloo:all_reduce", [0, 2], [1])
        assert blocked["place"].endswith("train.py:11")
        assert stuck["reasons"][0]["place"].endswith("train.py:15")
        shell.run_line_magic("gputrace", "--attach --all --flight-recorder -o hang")
        assert "Rank 1 holds up the job." in capsys.readouterr().out

        Path("lock").touch()
        wait_for(Path("locked").exists)
        os.kill(int(Path("pid2").read_text()), signal.SIGSTOP)
        began = time.monotonic()
        silent = attach("--timeout", "3s")
        # The command has exited, while rank 1 still holds its GIL.
        assert time.monotonic() - began < 60
        assert (silent["ranks"], silent["without_dump"]) == ([0], [1, 2])
        assert ["GIL" in row["reason"] for row in silent["reasons"]] == [True, False]
