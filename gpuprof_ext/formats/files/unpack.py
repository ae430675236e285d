"""From a stored file to its content, within the limits. The content decides how, never the file's name."""

import codecs
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import chain
from typing import NamedTuple

from isal import isal_zlib

from . import limits, storage
from .limits import Unusable
from .progress import Progress

# Small enough for a block's events to stay in the processor's cache.
BLOCK_BYTES = 2**17
GZIP_WINDOW = 16 + isal_zlib.MAX_WBITS
_GZIP_MAGIC = b"\x1f\x8b"
CUT_OFF = "The file is cut off: its whole events were read, and any after them are missing."


class Source(NamedTuple):
    """A file, wherever it is stored and however it is packed. A reader takes its content once."""

    path: str
    head: bytes  # the first block
    blocks: Iterator[bytes]
    warnings: list[str]  # for the reader to add to

    def text(self) -> Iterator[bytes]:
        """Blocks of JSON in UTF-8."""
        if (encoding := json.detect_encoding(self.head)).startswith("utf-8"):
            return chain([next(self.blocks).removeprefix(codecs.BOM_UTF8)], self.blocks)
        return (text.encode() for text in codecs.iterdecode(self.blocks, encoding, "replace"))

    @contextmanager
    def local_path(self, suffix: str = "") -> Iterator[str]:
        """For libraries that seek. A packed or remote file is copied, as is one without the suffix."""
        if self.path.endswith(suffix) and os.path.isfile(self.path):
            with open(self.path, "rb") as file:
                if file.read(len(self.head)) == self.head:
                    yield self.path
                    return
        with tempfile.TemporaryDirectory(prefix="gpuprof-") as folder:
            with open(path := os.path.join(folder, f"unpacked{suffix}"), "wb") as copy:
                copy.writelines(self.blocks)
            yield path


@contextmanager
def opened(path: str) -> Iterator[Source]:
    warnings: list[str] = []
    with storage.reading(path) as (read, size), closing(Progress(os.path.basename(path))) as progress:
        blocks = _unpacked(read, size, warnings, progress)
        if not (head := next(blocks, b"")):
            raise Unusable("its gzip data is damaged." if warnings else "the file is empty.")
        yield Source(path, head, chain([head], blocks), warnings)


def _unpacked(
    read: Callable[[int], bytes], size: int, warnings: list[str], progress: Progress
) -> Iterator[bytes]:
    stored = unpacked = 0

    def stored_blocks() -> Iterator[bytes]:
        nonlocal stored
        while block := read(BLOCK_BYTES):
            stored += len(block)
            yield block

    if size > limits.UNPACKED_BYTES:
        raise limits.too_large()
    # Twice, since web servers pack what is already packed.
    for block in _gunzipped(_gunzipped(stored_blocks(), warnings), warnings):
        unpacked += len(block)
        if unpacked > limits.UNPACKED_BYTES:
            raise limits.too_large()
        if unpacked > max(limits.PACKING_EXEMPT_BYTES, limits.PACKING_RATIO * stored):
            raise Unusable(
                f"it unpacks to more than {limits.PACKING_RATIO} times its size, which no real trace does. "
                "If you trust it, unpack it with gunzip first."
            )
        progress.update(unpacked, stored / max(size, stored, 1))
        yield block


def _gunzipped(blocks: Iterator[bytes], warnings: list[str]) -> Iterator[bytes]:
    """Unlike GzipFile, this gives all that can be unpacked from a stream that is cut off."""
    first = next(blocks, b"")
    if not first.startswith(_GZIP_MAGIC):
        yield from chain([first], blocks)
        return
    member = isal_zlib.decompressobj(GZIP_WINDOW)
    try:
        for packed in chain([first], blocks):
            while True:
                if member.eof:
                    # Another member may follow, or padding.
                    if not (packed := packed.lstrip(b"\0")):
                        break
                    member = isal_zlib.decompressobj(GZIP_WINDOW)
                block = member.decompress(packed, BLOCK_BYTES)
                packed = member.unused_data if member.eof else member.unconsumed_tail
                if block:
                    yield block
                elif not packed:
                    break
    except isal_zlib.error:  # type: ignore[misc]
        warnings.append("The gzip data is damaged, so events may be missing or wrong. Copy the file again.")
        return
    if not member.eof:
        warnings.append(CUT_OFF)
