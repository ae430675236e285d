"""Test workers start together, so on a new checkout several of them build the stand-in at once."""

import shutil
import sys
from pathlib import Path

import pytest

from tests import standin


@pytest.mark.skipif(sys.platform != "linux", reason="the stand-in needs Linux")
def test_the_worker_that_finishes_second_takes_the_build_of_the_first(monkeypatch, tmp_path):
    rename = Path.rename

    def overtaken(draft, built):
        shutil.copytree(draft, built, symlinks=True)
        return rename(draft, built)

    monkeypatch.delenv("STANDIN_FOLDER", raising=False)
    monkeypatch.setattr(standin, "ROOT", tmp_path)
    monkeypatch.setattr(Path, "rename", overtaken)
    built = standin.folder.__wrapped__()
    assert (built / "libcuda.so.1").read_bytes().startswith(b"\x7fELF")
    assert list(built.parent.iterdir()) == [built]
