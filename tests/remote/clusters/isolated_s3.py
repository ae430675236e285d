"""An S3 server as the ranks' common place."""

import os
import re
import sys
from contextlib import ExitStack

import pytest

import gpuprof_ext as gp
from gpuprof_ext.cli import main
from tests.support.jobs import GPUPROF, kernels_by_process, require_isolation, run, running, torchrun, write

require_isolation()
import s3fs  # noqa: E402
from moto.server import ThreadedMotoServer  # noqa: E402

TRAIN = """
    import os
    from cupy import gpu
    for _ in range(10 + int(os.environ.get("RANK", 0))):
        gpu.launch()
"""


@pytest.fixture(scope="module", autouse=True)
def bucket():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    os.environ["AWS_ENDPOINT_URL"] = "http://{}:{}".format(*server.get_host_and_port())
    s3fs.S3FileSystem().mkdir("traces")
    yield
    server.stop()


def test_each_rank_of_two_torchrun_nodes_writes_to_the_bucket(tmp_path):
    script = write(tmp_path / "train.py", TRAIN)
    traced = *GPUPROF, "run", "--export", "s3://traces/run/{host}-{rank}-{pid}.json.gz", "--"
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(
                running(
                    *traced, *torchrun(2, script, "--nnodes=2", "--master-port=29500", f"--node-rank={node}")
                )
            )
            for node in range(2)
        ]
        assert [node.wait() for node in nodes] == [0, 0]
    expected = {0: 10, 1: 11, 2: 12, 3: 13}
    job = gp.load("s3://traces/run")
    assert {row.rank: row.kernels for row in job.ranks()} == expected
    assert kernels_by_process(gp.load("s3://traces/run/{host}-{rank}-{pid}.json.gz")) == expected
    job.timeline(1, 3).save("s3://traces/pair.json.gz")
    assert kernels_by_process(gp.load("s3://traces/pair.json.gz")) == {1: 11, 3: 13}


def test_after_a_failed_upload_the_local_file_stays_and_is_named(tmp_path):
    command = "--", sys.executable, write(tmp_path / "train.py", TRAIN)
    said = run(*GPUPROF, "run", "--export", "s3://no-such-bucket/{rank}.json.gz", *command, status=2).stderr
    kept = re.search(r"The file is kept at (\S+)", said)[1]
    assert gp.load(kept).summary().kernels == 10
    os.remove(kept)


def test_an_empty_prefix_is_named(capsys):
    assert main(["hang", "s3://traces/nothing"]) == 2
    assert "s3://traces/nothing: no file is there" in capsys.readouterr().err
