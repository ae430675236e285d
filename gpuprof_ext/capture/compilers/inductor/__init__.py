"""Charges torch.compile's kernels to the lines and modules that they came from.

Everything is read afterwards from what torch keeps anyway, so nothing here can change what is compiled.
"""

import sys

from ....model.events import Events
from .charging import Charger
from .incidents import with_incidents
from .places import Places

_NOT_UNDERSTOOD = (
    "Kernels of torch.compile stay on the line that called the compiled code, and its graph breaks and "
    "recompiles are not shown: torch {} is not understood ({})."
)
_FORGOTTEN = (
    "Some kernels of torch.compile stay on the line that called the compiled code, because dynamo holds no "
    "graph for them. Keep the compiled function, and call torch.compiler.reset() only after the trace."
)


def with_origins(events: Events, labels: dict[str, str], with_text: bool) -> Events:
    """`labels` has the names that the stacks use for files."""
    if "torch._dynamo.utils" not in sys.modules or len(events.stacks) < 2:
        return events
    try:
        places = Places(labels, with_text, events.stacks)
        charger = Charger(places)
        charged, launches = charger.charge(events)
        charged = with_incidents(charged, events, launches, places)
    except Exception as error:  # all that is read is private to torch
        return events.warn(_NOT_UNDERSTOOD.format(sys.modules["torch"].__version__, type(error).__name__))
    return charged.warn(_FORGOTTEN) if charger.missed else charged
