import subprocess
import sys

import pytest
from IPython.core.error import UsageError

import gpuprof_ext as gp
from tests.support.memory.shell import fail, run


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("%%gpumem --backend cuda\nran = 1", "not one of auto, torch, nvml, dcgm"),
        ("%%gpumem --interval 0ms\nran = 1", "no time at all"),
        ("%%gpumem --release\nran = 1", "--release takes no code"),
        ("%gpumem --release ran = 1", "--release takes no code"),
        ("%gpumem --backend nvml", "--backend needs code to measure"),
    ],
)
def test_bad_flags_are_refused_before_the_code_runs(shell, cell, message, capsys):
    assert fail(shell, cell) is UsageError
    assert message in capsys.readouterr().err
    assert "ran" not in shell.user_ns


def test_the_value_comes_back_and_config_gives_defaults(shell, allocator):
    run(shell, "%config GpuProf.backend = 'nvml'")
    assert shell.run_cell("%gpumem -o memory 6 * 7").result == 42
    assert shell.user_ns["memory"].backend == "nvml"


def test_quiet_shows_only_warnings(shell, nvml, capsys):
    nvml.failing["nvmlInit"] = 9
    run(shell, "%%gpumem -q\npass")
    shown = capsys.readouterr()
    assert (shown.out, shown.err.startswith("Warning: NVML's nvmlInit failed")) == ("", True)


def test_figures_come_after_the_block_and_only_once(nvml):
    with gp.measure_memory() as memory, pytest.raises(gp.GpuprofError, match="after its `with` block"):
        print(memory, memory.peak_bytes)
    with pytest.raises(gp.GpuprofError, match="runs once"):
        memory.__enter__()


def test_asking_imports_neither_torch_nor_plotly():
    code = (
        "import sys, IPython\nshell = IPython.InteractiveShell.instance()\n"
        "for line in '%load_ext gpuprof_ext', '%gpumem', '%gpumem 1', '%gpumem --release':\n"
        "    shell.run_cell(line).raise_error()\n"
        "assert not {'torch', 'plotly'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_a_bare_name_is_pointed_to_the_holders(shell, nvml, capsys):
    run(shell, "model = 1\n%gpumem model")
    assert "%gpumem alone shows what it holds" in capsys.readouterr().err
