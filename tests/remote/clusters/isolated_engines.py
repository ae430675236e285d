"""Real ipyparallel engines."""

import pytest

import gpuprof_ext as gp
from tests.support.jobs import kernels_by_process, require_isolation

require_isolation()
import ipyparallel  # noqa: E402

WORK = "for _ in range(10 + me):\n    gpu.launch()\n"


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with ipyparallel.Cluster(n=2, profile_dir=str(tmp_path_factory.mktemp("profile"))) as client:
        client[:].scatter("me", client.ids, flatten=True, block=True)
        client[:].execute("from cupy import gpu", block=True)
        yield client


@pytest.fixture(autouse=True)
def px(shell, client):
    client.activate().block = True


@pytest.mark.parametrize("header", ["%%px\n%%gputrace -o trace", "%%gputrace -o trace\n%%px"])
def test_the_engines_are_gathered_into_one_trace(shell, header):
    shell.run_cell(f"{header}\n{WORK}").raise_error()
    trace = shell.user_ns["trace"]
    assert kernels_by_process(trace) == {0: 10, 1: 11}
    assert trace.summary().warnings == []
    launching = [(row.source.strip(), row.kernels) for row in trace.lines() if row.kernels]
    assert launching == [("gpu.launch()", 21)]


def test_only_the_targets_have_work(shell):
    shell.run_cell(f"%%px --targets 1\n%%gputrace\n{WORK}").raise_error()
    assert kernels_by_process(gp.last()) == {1: 11}


def test_the_trace_is_gathered_after_an_error_and_from_a_cell_that_does_not_block(shell):
    assert shell.run_cell(f"%%px\n%%gputrace\n{WORK}1 / me").error_in_exec
    assert kernels_by_process(gp.last()) == {0: 10, 1: 11}
    shell.run_cell(f"%%px --noblock\n%%gputrace\nimport time; time.sleep(0.3)\n{WORK}gpu.launch()\n1 / me")
    assert kernels_by_process(gp.last()) == {0: 11, 1: 12}
