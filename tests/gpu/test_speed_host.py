"""Runs the benchmarks that load only the host, so that their figures land in the log."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("benchmark_name", ["after_the_cell", "in_the_shell"])
def test_benchmark_runs(benchmark_name):
    assert subprocess.run([sys.executable, "-m", f"benchmarks.{benchmark_name}"]).returncode == 0
