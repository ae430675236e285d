import re
import sys

import pytest

from tests.support.jobs import ROOT, run

pytestmark = pytest.mark.gpu


def test_speed_between_attaches():
    done = run(sys.executable, ROOT / "benchmarks/jobs_attach.py")
    print(done.stdout, done.stderr)
    counts = re.findall(r"(\d+) kernels", done.stdout)
    assert len(counts) == 3
    assert len(set(counts)) == 1
