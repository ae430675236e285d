import pytest

from gpuprof_ext import formats
from gpuprof_ext.formats.files import unpack


@pytest.fixture(scope="session")
def read(tmp_path_factory):
    """Reads a file with the given content, in blocks of the given size."""
    path = tmp_path_factory.mktemp("read") / "trace.json"

    def read(content, block=unpack.BLOCK_BYTES):
        path.write_bytes(content)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(unpack, "BLOCK_BYTES", block)
            return formats.read(path)

    return read
