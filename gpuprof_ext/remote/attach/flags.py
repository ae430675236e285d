"""The flags of `gpuprof attach` and `%gputrace --attach`, with dyno gputrace's spellings."""

import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...api.options import ROUNDUP, Option, resolve
from ...model.errors import OptionError
from .sockets import Message, matches

DEFAULT_DURATION = "500ms"


def _whole(value: Any) -> int:
    if not re.fullmatch(r"[0-9]{1,15}", str(value)):
        raise OptionError(f"{value!r} is not a whole number.")
    return int(value)


def _pids(value: Any) -> tuple[int, ...]:
    return tuple(_whole(word) for word in re.split(r"[,\s]+", str(value).strip()))


TARGETS = (
    Option("pids", "Attach to these processes, separated by commas.", parse=_pids, metavar="LIST"),
    Option("job_id", "Attach to the processes of this Slurm job or torchrun run.", parse=str, metavar="ID"),
    Option("all", "Attach to every listening process of yours on this host.", False),
    Option("ray", "Attach to the workers of the Ray cluster, on all its nodes.", False),
    Option("process_limit", "Attach to at most this many, lowest ranks first.", parse=_whole, metavar="N"),
    Option(
        "profile_start_time",
        "Open the windows at this time, in milliseconds since the Unix epoch.",
        parse=_whole,
        metavar="MS",
    ),
    Option("flight_recorder", "Take torch's flight-recorder dumps instead, and say who hangs.", False),
)
DYNO = (
    Option(
        "duration_ms",
        "As --duration, in milliseconds. --iterations overrules it.",
        parse=_whole,
        metavar="MS",
    ),
    Option("log_file", "As --export, with _{pid} added to the name.", parse=str, metavar="FILE"),
    Option("record_shapes", "As --shapes.", False),
    Option("profile_memory", "As --memory.", False),
    Option("with_stacks", "As --stacks.", False),
    Option("with_flops", "As --shapes, from which TFLOP/s follow.", False),
    Option("with_modules", "As --ops.", False),
    ROUNDUP,
    Option("fail_on_no_process", "Exit with 1, and not 2, if no process matches.", False),
)
_SAME = {"record_shapes": "shapes", "profile_memory": "memory", "with_stacks": "stacks"}
_SAME |= {"with_flops": "shapes", "with_modules": "ops"}


class Selection(NamedTuple):
    """Which listening processes are meant. With nothing set, all are."""

    pids: tuple[int, ...] = ()
    job_id: str | None = None
    limit: int | None = None
    ray_node: str | None = None

    def matches(self, card: Message) -> bool:
        return (not self.pids or card["pid"] in self.pids) and matches(card, self.job_id, self.ray_node)


def selection(given: Mapping[str, Any]) -> Selection:
    value = resolve(TARGETS, {option.name: given.get(option.name) for option in TARGETS})
    if not (value["pids"] or value["job_id"] or value["all"] or value["ray"]):
        raise OptionError("Say which processes to attach to: --pids, --job-id, --all or --ray.")
    if value["process_limit"] == 0:
        raise OptionError("--process-limit: give a number from 1 up.")
    # For dyno, pid 0 and job 0 stand for any.
    job_id = None if value["job_id"] == "0" else value["job_id"]
    return Selection(tuple(filter(None, value["pids"] or ())), job_id, value["process_limit"])


def in_our_spelling(given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that dyno's flags stand for."""
    options: dict[str, Any] = {ours: True for theirs, ours in _SAME.items() if given.get(theirs)}
    for theirs, ours in (("duration_ms", "duration"), ("log_file", "export")):
        if theirs in given and ours in given:
            raise OptionError(f"Give either --{ours} or --{theirs.replace('_', '-')}.")
    # For dyno, a count below 1 stands for none.
    if counts_none := re.fullmatch("-[0-9]+|0", str(given.get("iterations"))):
        options["iterations"] = None
    counts_steps = given.get("iterations") and not counts_none
    if ROUNDUP.value(given.get(ROUNDUP.name, 1)) > 1 and counts_steps:
        # With a warm-up, the window waits for a step.
        options |= {ROUNDUP.name: given[ROUNDUP.name], "warmup": given.get("warmup", "1ns")}
    if "duration_ms" in given and not counts_steps:
        options["duration"] = f"{DYNO[0].value(given['duration_ms'])}ms"
    if "log_file" in given:
        name = os.fspath(given["log_file"])
        stem = name.removesuffix(".gz").removesuffix(".json")
        options["export"] = name if "{" in name else f"{stem}_{{pid}}{name[len(stem) :] or '.json'}"
    return options
