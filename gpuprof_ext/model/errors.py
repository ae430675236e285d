"""Errors whose message is written for the user: front doors show them without a traceback."""


class GpuprofError(Exception):
    """The base of this package's errors. The message names the cause and the fix."""


class OptionError(GpuprofError, ValueError):
    """An option or argument that cannot be used."""


class TraceFileError(GpuprofError, ValueError):
    """A file that cannot be read or written. The message names it."""
