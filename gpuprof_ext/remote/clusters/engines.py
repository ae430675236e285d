"""ipyparallel: each engine records itself, and the client gathers the events into one trace."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...api.options import without_export
from ...api.recording import Recorder, settings_for
from ...model.errors import GpuprofError
from ...model.events import Events
from ..handover import notice, signed

# On top of the time that an engine may wait for its GPU.
_CARRYING_SECONDS = 30

# On an engine:
_recorder: Recorder | None = None


def _start_here(options: Mapping[str, Any]) -> None:
    global _recorder
    # A client that was interrupted may have left one running.
    _stop_here()
    _recorder = Recorder(options)
    _recorder.start()


def _stop_here() -> Events | None:
    global _recorder
    recorder, _recorder = _recorder, None
    if not recorder:
        return None
    recorder.stop()
    return recorder.events


def px_view(shell: Any, magic: str) -> Any:
    """The view on which %%px runs."""
    function = shell.find_cell_magic(magic)
    if "ipyparallel" not in sys.modules or not hasattr(getattr(function, "__self__", None), "view"):
        raise GpuprofError(f"There is no %%{magic} yet: connect an ipyparallel client first.")
    return function.__self__.view


class Engines:
    """Records the engines of a view from `start` to `stop`, which queue behind whatever the engines run."""

    def __init__(self, view: Any, options: Mapping[str, Any]) -> None:
        self._client = view.client
        self._targets: Sequence[int] = view.client._build_targets(view.targets)[1]
        self._options = without_export(options)
        self._patience = settings_for(options).timeout_ns / 1e9 + _CARRYING_SECONDS
        self._starts: dict[int, Any] = {}

    def start(self) -> None:
        self._starts = self._ask(_start_here, self._options)

    def stop(self) -> list[Events]:
        # After an error in the cell, an engine drops the requests that are queued at that moment.
        stops = self._ask(_stop_here)
        self._client.wait(list(stops.values()), self._patience)
        return [self._outcome(engine, stop) for engine, stop in stops.items()]

    def _ask(self, function: Any, *arguments: Any) -> dict[int, Any]:
        alive = [engine for engine in self._targets if engine in self._client.ids]
        return {engine: self._client[engine].apply_async(function, *arguments) for engine in alive}

    def _outcome(self, engine: int, stop: Any) -> Events:
        if not stop.ready():
            return notice(f"Engine {engine} did not answer in time: it is still running something.")
        try:
            self._starts[engine].get(0)
            events: Events = stop.get(0)
        except Exception as error:  # whatever the engine raised
            return notice(f"Engine {engine} was not traced: {getattr(error, 'evalue', error)}")
        process = events.processes[0]
        rank = engine if process.rank is None else process.rank
        return signed(replace(events, processes=(replace(process, name=f"engine {engine}", rank=rank),)))
