"""Each rule for a busy GPU fires on a loop with its fault, and its remedy makes that loop faster."""

import pytest

import gpuprof_ext as gp

pytestmark = pytest.mark.gpu
torch = pytest.importorskip("torch")
from benchmarks import predictions  # noqa: E402


@pytest.mark.parametrize(
    "name",
    [
        *(
            "attention_written_out",
            "attention_on_the_math_backend",
            "activation_written_out",
            "adamw_by_lists",
        ),
        *(
            "resnet18_in_bfloat16",
            "odd_vocabulary",
            "tf32_mlp",
            "spilling_product",
            "product_in_single_warps",
        ),
    ],
)
def test_the_remedy_helps_and_ends_the_finding(name, tmp_path):
    loop = predictions.loops_of("busy")[name]
    runs = predictions.record_loop(loop, tmp_path)["runs"]
    before, after = (gp.load(tmp_path / f"{name}.{each}.json.gz") for each in runs)
    (rule,) = loop.faults
    assert rule in [finding.rule for finding in before.findings()]
    assert rule not in [finding.rule for finding in after.findings()]
    assert after.summary().busy_ns < 0.9 * before.summary().busy_ns
