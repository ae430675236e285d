import os
import sys

import pytest

from tests import standin
from tests.support import jobs


@pytest.fixture
def pretend_gpu(monkeypatch, tmp_path):
    """Processes started from now on work in tmp_path, and get the stand-in by `from cupy import gpu`."""
    if sys.platform != "linux" or os.path.exists("/dev/nvidiactl"):
        pytest.skip("the stand-in needs Linux without a real driver")
    framework = tmp_path / "site-packages"
    framework.mkdir()
    jobs.write(
        framework / "cupy.py",
        """
        import ctypes, glob, os
        from tests.standin import Gpu

        if os.environ.get("CUDA_STARTS_LATE"):
            ctypes.CDLL("libcuda.so.1").standin_set(b"starts_late", ctypes.c_long(1))
            glob.glob = lambda pattern: [pattern]  # until then, only its device file shows the GPU

        def __getattr__(name):  # As in a real framework, CUDA starts only after the import.
            if name != "gpu":
                raise AttributeError(name)
            return Gpu()
        """,
    )
    for name, value in (standin.environment() | {"PYTHONPATH": f"{framework}:{jobs.ROOT}"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
