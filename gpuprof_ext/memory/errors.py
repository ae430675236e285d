"""The one way in which a source of memory figures fails."""

from ..model.errors import GpuprofError


class Unavailable(GpuprofError):
    """A figure cannot be had. The message is a sentence for the report, with the fix where there is one."""
