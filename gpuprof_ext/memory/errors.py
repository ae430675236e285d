"""The one way in which a source of memory figures fails."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..model.errors import GpuprofError


class Unavailable(GpuprofError):
    """A figure cannot be had. The message is a sentence for the report, with the fix where there is one."""


@contextmanager
def noted_in(warnings: list[str]) -> Iterator[None]:
    """Skips the rest of the block if a figure cannot be had."""
    try:
        yield
    except Unavailable as error:
        warnings.append(str(error))
