"""Runs the overhead benchmark, so that its figures land in the log."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.gpu


def test_overhead_benchmark_runs():
    assert subprocess.run([sys.executable, "-m", "benchmarks.overhead"]).returncode == 0
