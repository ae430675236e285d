"""Puts JAX's work on its scopes and lines. Only the traced process has the programs that tell them."""

from collections.abc import Mapping

from ....model.events import Events
from ...settings import Settings
from .executables import gpu_backends, live_programs
from .kernels import with_origins
from .places import Places
from .ranges import without_raw_ranges
from .requests import Request
from .transfers import with_transfer_lines

_NOT_UNDERSTOOD = (
    "This version of JAX is not understood ({}), so its kernels stay on the line of the jitted call, "
    "without their scopes."
)


def with_jax(
    events: Events, requests: list[Request], settings: Settings, labels: Mapping[str, str]
) -> Events:
    """`labels` has the names that the stacks already use for files."""
    try:
        if not len(events) or not gpu_backends():
            return events
        places = Places(labels, settings)
        events = with_transfer_lines(events, requests, places)
        return without_raw_ranges(with_origins(events, live_programs(), places))
    # JAX promises nothing about what is read here, and a trace is worth more than its scopes.
    except Exception as error:
        return events.warn(_NOT_UNDERSTOOD.format(type(error).__name__))
