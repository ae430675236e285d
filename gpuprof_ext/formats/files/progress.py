"""A one-line progress bar on standard error, which terminals and notebooks both redraw in place."""

import multiprocessing
import sys

# Smaller files open in a second or two.
_SHOWN_FROM_BYTES = 256 * 2**20
_WIDTH = 25


class Progress:
    def __init__(self, label: str) -> None:
        self._label = "".join(letter for letter in label[-40:] if letter.isprintable())
        self._line = ""

    def update(self, unpacked_bytes: int, share: float) -> None:
        # The bars of a pool's workers would overwrite each other.
        if unpacked_bytes < _SHOWN_FROM_BYTES or multiprocessing.parent_process():
            return
        filled = int(share * _WIDTH)
        line = f"Reading {self._label} [{'#' * filled:-<{_WIDTH}}] {int(share * 100):3d}%"
        if line != self._line:
            self._line = line
            print(f"\r{line}", end="", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._line:
            print(f"\r{' ' * len(self._line)}\r", end="", file=sys.stderr, flush=True)
            self._line = ""
