"""Other CUPTI versions, under a program that uses only the driver.

GPUPROF_CUPTIS names a folder with their unpacked wheels; scripts/fetch_cuptis makes one.
"""

import os
from pathlib import Path

import pytest

from tests.support.traces import run_script

pytestmark = pytest.mark.gpu
ROOT = Path(__file__).parents[2]
LIBRARIES = sorted(
    Path(os.environ.get("GPUPROF_CUPTIS", ROOT / ".cache" / "cupti")).glob("*/**/libcupti.so.*")
)


@pytest.mark.parametrize("library", LIBRARIES, ids=lambda path: path.parents[3].name)
def test_three_traces_are_exact(tmp_path, library):
    run_script(
        tmp_path,
        f"""
        import ctypes, sys
        ctypes.CDLL({str(library)!r})
        sys.modules["torch"] = None
        sys.path.append({str(ROOT / "notebooks")!r})
        import gpuprof_ext as gp, tour_setup
        batches, step = tour_setup.prepare()
        for _ in range(3):
            with gp.record() as recording:
                for batch in batches[:5]:
                    step(batch)
            summary, events = recording.trace.summary(), recording.trace._events
            print(events.provenance.cupti_version, summary.kernel_ns, summary.warnings)
            assert (summary.kernels, summary.memcpys, summary.runtime_calls) == (80, 10, 90)
            assert (summary.memcpy_bytes, summary.warnings) == (5 * (batches[0].nbytes + 4), [])
            assert {{row.name for row in recording.trace.kernels()}} == {{"halve_once", "halve_repeatedly"}}
            assert (events.detail_of("grid", events.kind == 0) == [8192, 1, 1]).all()
        """,
    )
