"""The modules read from a printed backward graph, beside those that torch knows only while it compiles."""

import pytest

from gpuprof_ext.capture.compilers.inductor.gradients import gradients
from gpuprof_ext.capture.compilers.inductor.traced import Traced, _module, certain

torch = pytest.importorskip("torch")
nn = torch.nn


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        return x + self.down(self.gate(x).sigmoid() * self.up(x))


MODELS = {
    "lines that layers share": lambda: nn.Sequential(Gated(), Gated()),
    "no lines": lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, dropout=0),
    "activations": lambda: nn.Sequential(
        nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)
    ),
}


def found_and_true(model, autocast):
    """For each node of the backward graph that does work: its name, and two paths of modules."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_func
    from torch._functorch.partitioners import min_cut_rematerialization_partition
    from torch._inductor.decomposition import select_decomp_table

    traced, graphs = [], []

    def keep(graph, _):
        graphs.append(graph)
        return make_boxed_func(graph)

    def backend(graph, inputs):
        traced.append(Traced(graph))
        options = {
            "partition_fn": min_cut_rematerialization_partition,
            "decompositions": select_decomp_table(),
        }
        return aot_autograd(fw_compiler=keep, bw_compiler=keep, **options)(graph, inputs)

    torch.compiler.reset()
    with torch.autocast("cpu", enabled=autocast):
        result = torch.compile(model, backend=backend)(torch.ones(2, 4, 8))
    result.sum().backward()
    torch.compiler.reset()
    forward, backward = (each.print_readable(print_output=False) for each in graphs)
    found = gradients(backward, forward, traced[0])
    for node in graphs[1].graph.nodes:
        # A sum of two gradients has no forward operation.
        if node.name in found and not found[node.name].is_view and "fwd_nn_module_stack" in node.meta:
            modules = certain(traced[0].origins[each] for each in found[node.name].forward).modules
            *_, true = node.meta["fwd_nn_module_stack"].values()
            yield node.name, modules[-1].path if modules else (), _module(*true).path


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_products_have_their_own_layer_and_no_node_has_anothers(name, autocast):
    nodes = list(found_and_true(MODELS[name](), autocast))
    exact = ("mm", "_scaled", *("mul", "where") * (name == "activations"))
    assert sum(node.startswith("mm") for node, *_ in nodes) >= 5
    assert [node for node, found, true in nodes if node.startswith(exact) and found != true] == []
    assert [node for node, found, true in nodes if found != true[: len(found)]] == []
