"""The part of %gputrace that reaches other processes."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

from ..api.options import Option
from ..remote.attach import flags
from ..view.document.cells import printable
from ..view.document.output import publish, say
from .arguments import present

if TYPE_CHECKING:
    from .traced import Others

REMOTE = (
    Option("listen", "Let `gpuprof attach` and other notebooks trace this kernel.", False),
    Option("attach", "Trace listening processes: for a window, or while the given code runs.", False),
    *flags.TARGETS,
    *flags.DYNO,
)
_PX = re.compile(r"\s*%%(px\w*)")
_PX_FIRST = re.compile(r"(%%px\w*(?:[ \t].*)?\n)\s*(%%gputrace(?:[ \t].*)?\n)")


def _attaches(given: Mapping[str, Any]) -> bool:
    return any(option.name in given for option in (*REMOTE[1:2], *flags.TARGETS))


def reaches_far(given: Mapping[str, Any], code: str) -> bool:
    """Whether the code is traced in processes that may have a GPU even if this one has none."""
    return _attaches(given) or bool(_PX.match(code))


def others(
    shell: InteractiveShell, given: Mapping[str, Any], options: Mapping[str, Any], code: str
) -> "Others":
    """Who else is traced while the code runs."""
    if wrong := [name for name in ("listen", "flight_recorder", "profile_start_time") if name in given]:
        raise UsageError(
            f"--{wrong[0].replace('_', '-')} takes no code: give it to %gputrace on its own line."
        )
    if _attaches(given):
        from ..api.jobs.reducing import connected_ray
        from ..remote.attach.on_demand import OnDemand

        if "ray" in given:
            connected_ray()
        return OnDemand(given, options)
    if px := _PX.match(code):
        from ..remote.clusters.engines import Engines, px_view

        return Engines(px_view(shell, px[1]), options)
    from ..remote.spawn.children import Children

    return Children(options)


def run_line(shell: InteractiveShell, given: Mapping[str, Any], options: Mapping[str, Any]) -> bool:
    """Do what a line without code asks of other processes. False if it asks nothing of them."""
    if "listen" in given:
        from ..remote.attach.listener import listen

        listen()
        print(f"Listening. `gpuprof attach --pids {os.getpid()}` takes a window from this kernel.")
    elif _attaches(given) and not given.keys() & {"start", "auto"}:
        (_diagnose if "flight_recorder" in given else _take_window)(shell, given, options)
    else:
        return False
    return True


def _take_window(shell: InteractiveShell, given: Mapping[str, Any], options: Mapping[str, Any]) -> None:
    from ..remote.attach.on_demand import OnDemand
    from ..remote.handover import notice
    from ..remote.saving import joined
    from .traced import Traced

    traced = Traced(shell, options, given, None)
    request = OnDemand(given, options)
    events = joined([*request.window(), notice(*request.report(only_trouble=True))])
    if not len(events):
        raise UsageError(printable(" ".join(["Nothing was traced.", *request.report()])))
    if not given.get("quiet"):
        say(request.report()[0])
    traced.report(events)


def _diagnose(shell: InteractiveShell, given: Mapping[str, Any], options: Mapping[str, Any]) -> None:
    from ..remote.attach.on_demand import OnDemand
    from ..view.reports.hangs import hang_page

    request = OnDemand(given, options)
    hang = request.flight_recorders(options.get("export"))
    hang = replace(hang, warnings=hang.warnings + request.report(only_trouble=True))
    present(shell, given, hang, lambda: publish(hang_page(hang)))


def gputrace_first(lines: list[str]) -> list[str]:
    """Under %%px each engine would keep its trace to itself. Around %%px, the client gathers them."""
    if lines and lines[0].startswith("%%px") and (both := _PX_FIRST.match(cell := "".join(lines))):
        return [both[2], both[1], *cell[both.end() :].splitlines(keepends=True)]
    return lines
