"""What `gpuprof attach` and `%gputrace --attach` do, for the processes of this host or of a Ray cluster."""

import os
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace

from ...analysis.hangs.diagnosis import Hang, diagnose
from ...formats.files import storage
from ...formats.flight_recorder import parse_dump
from ...model.errors import GpuprofError, OptionError, TraceFileError
from ...model.events import Events
from ...model.units import counted
from ..clusters.ray_cluster import HOW_WORKERS_LISTEN, RayAttachment
from ..handover import label, notice
from .flags import DEFAULT_DURATION, selection
from .listeners import Answer, Listeners, listening_jobs
from .requests import LEAD_NS

_WORDS = {
    "traced": "Traced",
    "dumped": "Dumped",
    "busy": "Busy",
    "silent": "Did not answer",
    "ended": "Ended early",
    "unused": "Left out",
    "skipped": "Left out",
    "absent": "Not reached",
}
_HARMLESS = ("traced", "dumped", "unused", "skipped")
_MOST_NAMED = 8
_FARTHEST_START_NS = 24 * 3600 * 10**9


class NoProcess(GpuprofError):
    """None that listens was matched."""


class OnDemand:
    """Use one of `window`, `flight_recorders`, or `start` and `stop`. Then `answers` says who took part."""

    def __init__(self, given: Mapping[str, object], options: Mapping[str, object]) -> None:
        self._kind = RayAttachment if given.get("ray") else Listeners
        self._chosen, self._options = selection(given), options
        self._start_ns = int(str(given.get("profile_start_time") or 0)) * 10**6
        if self._start_ns and not 0 < self._start_ns - time.time_ns() < _FARTHEST_START_NS:
            raise OptionError(
                "--profile-start-time: give a time within the next day, in milliseconds since the epoch. "
                f"It is now {time.time_ns() // 10**6}."
            )
        self.answers: list[Answer] = []

    def window(self) -> Iterator[Events]:
        """One window from each process, all opening at one time."""
        options = dict(self._options)
        if not options.get("duration") and not options.get("iterations"):
            options["duration"] = DEFAULT_DURATION
        with closing(self._kind(self._chosen, options)) as target:
            target.prepare(follows=False)
            target.begin(self._start_ns or time.time_ns() + LEAD_NS)
            yield from target.finish()
            self.answers = target.answers()
        if not self.answers:
            raise NoProcess(self._nobody())

    def start(self) -> None:
        self._target = self._kind(self._chosen, self._options)
        try:
            self._target.prepare(follows=True)
            self._target.begin(None)
        except BaseException:
            self._target.close()
            raise

    def stop(self) -> list[Events]:
        with closing(self._target):
            parts = list(self._target.finish())
            self.answers = self._target.answers()
        return [*parts, notice(*(self.report(only_trouble=True) if self.answers else [self._nobody()]))]

    def flight_recorders(self, folder: str | None) -> Hang:
        """The dumps are also saved, if a folder is given."""
        with closing(self._kind(self._chosen, self._options)) as target:
            dumps = target.dump()
            self.answers = target.answers()
        if not dumps:
            raise GpuprofError(
                " ".join(["No process gave a dump.", *self.report()]) if self.answers else self._nobody()
            )
        if len(dict(dumps)) < len(dumps):
            raise GpuprofError("The processes belong to several jobs: choose one with --job-id or --pids.")
        absent = {
            answer.process.rank: answer.detail
            for answer in self.answers
            if answer.state not in _HARMLESS and answer.process.rank is not None
        }
        hang = diagnose([parse_dump(data, rank, f"rank {rank}") for rank, data in sorted(dumps)], absent)
        return replace(hang, warnings=hang.warnings + (_save_dumps(dumps, folder) if folder else []))

    def _nobody(self) -> str:
        if self._kind is RayAttachment:
            return f"No Ray worker listens. Start an actor, or for tasks {HOW_WORKERS_LISTEN}."
        if self._chosen.job_id and (jobs := listening_jobs()):
            return f"No listening process has that job id. The ids on this host are {_some(jobs)}."
        return (
            "No listening process matches. Start the job with `gpuprof run --listen -- COMMAND`, "
            "or call gp.listen() in it."
        )

    def report(self, only_trouble: bool = False) -> list[str]:
        """A sentence for each thing that happened, naming the processes that it happened to."""
        several_hosts = len({answer.process.host for answer in self.answers}) > 1
        alike: dict[tuple[str, str], list[str]] = defaultdict(list)
        for answer in sorted(self.answers, key=lambda answer: answer.state not in ("traced", "dumped")):
            if not (only_trouble and answer.state in _HARMLESS):
                where = f" on {answer.process.host}" if several_hosts else ""
                alike[answer.state, answer.detail].append(label(answer.process) + where)
        return [
            f"{_WORDS.get(state, state.capitalize())}: {_some(names)}: {detail}".rstrip(":. ") + "."
            for (state, detail), names in alike.items()
        ]


def _some(names: list[str]) -> str:
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {counted(rest, 'other')}" if rest > 0 else "")


def _save_dumps(dumps: list[tuple[int, bytes]], folder: str) -> list[str]:
    """Returns what went wrong: the diagnosis is worth having even so."""
    failures = []
    for rank, data in dumps:
        try:
            if not storage.is_url(folder):
                os.makedirs(storage.locate(folder), exist_ok=True)
            with storage.writing(f"{folder.rstrip('/')}/rank_{rank}") as file:
                file.write(data)
        except OSError as error:
            return [f"Cannot make the folder {folder}: {error.strerror}."]
        except TraceFileError as error:
            failures.append(str(error))
    return failures
