"""What inductor wrote for CUDA with torch 2.11, read against the graph that dynamo traces here."""

import gzip
import json
import linecache
from pathlib import Path

import pytest

from gpuprof_ext.capture.compilers.inductor.replays import align
from gpuprof_ext.capture.compilers.inductor.traced import Line, Origin, Traced
from gpuprof_ext.capture.compilers.inductor.wrappers import Call, Wrapper

torch = pytest.importorskip("torch")


class Block(torch.nn.Module):
    def __init__(self, n):
        super().__init__()
        self.up, self.down, self.norm = (
            torch.nn.Linear(256, n),
            torch.nn.Linear(n, 256),
            torch.nn.LayerNorm(256),
        )

    def forward(self, x):
        y = self.norm(x)
        y = self.up(y).relu()
        y = y * 2
        return x + self.down(y)


@pytest.fixture(scope="module")
def calls():
    written = json.loads(
        gzip.decompress((Path(__file__).parents[1] / "recordings/inductor-2.11.json.gz").read_bytes())
    )
    graphs = []
    model = torch.nn.Sequential(Block(256), Block(4096))
    torch.compile(model, backend=lambda graph, _: graphs.append(Traced(graph)) or graph)(torch.ones(2, 256))
    return (
        Wrapper(written["forward"], graphs[0], None, ()).sequences["call"],
        Wrapper(written["backward"], graphs[0], written["backward_graph"], [(1, None)]).sequences["call"],
    )


def modules(origins):
    return " ".join(".".join(each.modules[-1].path[1:]) for each in origins)


def test_a_fused_kernel_has_all_its_lines_and_modules(calls):
    assert [modules(call.origins) for call in calls[0]] == [
        *("0.norm", "0.up", "0.up 0 0", "0.down", "0 1.norm"),
        *("1.up", "1.up 1 1", "1.down", "0 1.down 1"),
    ]
    lines = [linecache.getline(*each.lines[-1][:2]).strip() for each in calls[0][2].origins]
    assert lines == ["y = self.up(y).relu()", "y = self.up(y).relu()", "y = y * 2"]


def test_backward_kernels_are_told_apart_among_layers_that_share_their_lines(calls):
    products = [modules(call.origins) for call in calls[1] if call.name == "extern_kernels.mm"]
    assert products == ["1.down", "1.down", "1.up", "1.up", "0.down", "0.up", "0.down", "0.up"]
    fused = [modules(call.origins) for call in calls[1] if call.name.startswith("triton")]
    assert fused[:5] == ["1.down", "1.down", "1 1", "1.up", "1.up"]
    assert fused[6] == "0 0"
    assert all(fused)


def test_a_replay_fits_only_its_own_calls(calls):
    work, expected = [], []
    for call in calls[1]:
        names = (
            [call.name]
            if call.name.startswith("triton")
            else ["Memset (Device)", "nvjet_tst", "splitKreduce"]
        )
        work += names
        expected += [call.origins] * len(names)
    assert align(work, calls[1], is_known=False) == expected
    assert align(work, calls[0], is_known=False) is None
    assert align([*work, "sgemm"], calls[1], is_known=False) is None


def test_kernels_that_could_be_either_calls_get_what_both_share():
    outer = Line("model.py", 1, "forward")
    one, other, product = (
        Call(name, (Origin((outer, Line("model.py", line, "forward"))),))
        for line, name in enumerate(["aten.convolution_backward"] * 2 + ["extern_kernels.addmm"], 2)
    )
    work = ["xmma_dgrad", "xmma_wgrad", "xmma_wgrad", "elementwise_kernel", "sgemm"]
    assert (
        align(work, [one, other, product], is_known=True) == [(Origin((outer,)),)] * 3 + [product.origins] * 2
    )
