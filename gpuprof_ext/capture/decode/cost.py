"""What tracing added to the code that it recorded."""

import numpy as np

from ...model.provenance import TracerCost
from .facts import Facts
from .host import Calls
from .raw import Raw, Stream

# A callback that took longer lost its processor, as the untraced code would have.
_LONGEST_CALLBACK_NS = 20_000
# CUPTI works inside the launch, where nothing can time it. It is taken to grow with the launch.
_CUPTI_SHARE = 0.3
# A thread's first launch took 0.2 to 1.1 ms in 30 traces on an H100. What takes longer loads a kernel.
_FIRST_LAUNCH_NS = 1_100_000


def tracer_cost(raw: Raw, facts: Facts, calls: Calls) -> TracerCost | None:
    if facts.collector != "native":
        return None
    timings = np.minimum(raw.records(Stream.TIMINGS)["spent"], _LONGEST_CALLBACK_NS)
    launches = (calls.end - calls.start)[calls.named("Launch.*Kernel")]
    return TracerCost(
        call_ns=round(2 * timings.mean()) if len(timings) else 0,
        launch_ns=round(_CUPTI_SHARE * np.median(launches)) if len(launches) else 0,
        operator_ns=facts.operator_ns,
        first_launch_ns=_FIRST_LAUNCH_NS,
    )
