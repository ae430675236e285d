"""Borrowing the allocator's own record of allocations, which torch keeps once per process."""

import inspect
import sys
import threading
from functools import partial
from typing import Any

Entry = dict[str, Any]

_SWITCHES = ("_cuda_record_memory_history", "_cuda_record_memory_history_legacy")
_lock = threading.RLock()


class History:
    """A loan, which ends the moment that the user switches the record on or off themselves.

    It takes no stacks. Those cost 20 µs an allocation, and reading them imports torch's compiler.
    """

    def __init__(self, most_entries: int) -> None:
        self._torch = sys.modules["torch"]
        self._most_entries = most_entries
        self._originals: dict[str, Any] = {}

    def borrow(self) -> None:
        """Does nothing if the record is in use."""
        core = self._torch._C
        with _lock:
            if not core._cuda_isHistoryEnabled():
                self._switch("all")
                for name in _SWITCHES:
                    self._originals[name] = getattr(core, name)
                    setattr(core, name, partial(self._give_way, self._originals[name]))

    def give_back(self, read: bool) -> list[list[Entry]] | None:
        """Each device's entries, if they are asked for and none was lost."""
        with _lock:
            if not self._originals:
                return None
            while self._originals:
                setattr(self._torch._C, *self._originals.popitem())
            try:
                traces = self._torch.cuda.memory._snapshot()["device_traces"] if read else None
            finally:
                self._switch(None)
        return traces if traces and max(map(len, traces)) < self._most_entries else None

    def _switch(self, enabled: str | None) -> None:
        switch = self._torch.cuda.memory._record_memory_history
        # Otherwise torch sets a hook on this thread, which no other thread can remove.
        any_thread = {"global_record_annotations"} & inspect.signature(switch).parameters.keys()
        options = dict.fromkeys(any_thread, True)
        switch(enabled, context=None, stacks="python", max_entries=self._most_entries, **options)

    def _give_way(self, original: Any, *arguments: Any) -> Any:
        self.give_back(read=False)
        return original(*arguments)
