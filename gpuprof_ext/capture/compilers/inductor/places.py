"""Dynamo's lines and modules, as frames that agree with those of the recording."""

import re
from collections import Counter
from collections.abc import Iterable

from ....model.events import Frame
from ....model.source.stacks import Stack, modules_of
from ....model.source.user_code import is_users
from ...python.sources import label_of, text_of
from .traced import Line, Module

# The function that goes on after a graph break, with the name of the original and the line of the break.
RESUMED = re.compile(r"(?:torch_dynamo_resume_in_)+(.+?)(?:_at_(\d+))+")


def original(function: str) -> str:
    resumed = RESUMED.fullmatch(function)
    return resumed[1] if resumed else function


class Places:
    def __init__(self, labels: dict[str, str], with_text: bool, stacks: Iterable[Stack]) -> None:
        self.with_text = with_text
        self._labels, self._stacks = labels, stacks
        self._frames: dict[Line, Stack] = {}
        self._modules: dict[tuple[Stack, str, str], Frame] = {}
        self._instances: Counter[str] = Counter()

    def label(self, file: str) -> str:
        return label_of(file, self._labels)

    def frames(self, lines: Iterable[Line]) -> Stack:
        """Those that are the user's."""
        return tuple(frame for line in lines for frame in self._frame(line))

    def _frame(self, line: Line) -> Stack:
        if line not in self._frames:
            self._frames[line] = ()
            if is_users(line.file, line.function, alone=line.file == "<string>"):
                text = text_of(line.file, line.line) if self.with_text else ""
                self._frames[line] = (
                    Frame(self.label(line.file), line.line, original(line.function), "user", text),
                )
        return self._frames[line]

    def modules(self, running: Stack, called: tuple[Module, ...], own_name: str) -> Stack:
        """The frames of the modules that compiled code called within the running ones."""
        self._note_recorded()
        chain = list(running)
        # What each known path is called, as the start of its children's names.
        prefixes: dict[tuple[str, ...], str] = {}
        if running:
            prefix = f"{running[-1].file}." if len(running) > 1 else ""
            prefixes = {(name,): prefix for name in ("self", own_name)}
        for path, kind in called:
            if kind == "OptimizedModule" or path in prefixes:
                continue
            known = next((size for size in range(len(path), 0, -1) if path[:size] in prefixes), 0)
            if known:
                name = prefixes[path[:known]] + ".".join(path[known:])
            else:  # only its class is known of its place
                name = f"{chain[-1].file}.{kind}" if len(chain) > 1 else kind
            prefixes[path] = f"{name}." if chain else ""
            key = (tuple(chain[:1]), name, kind)
            if key not in self._modules:
                self._modules[key] = Frame(name, self._instances[kind], kind, "module")
                self._instances[kind] += 1
            chain.append(self._modules[key])
        return tuple(chain[len(running) :])

    def _note_recorded(self) -> None:
        """A module that also ran outside compiled code keeps its number."""
        for chain in dict.fromkeys(map(modules_of, self._stacks)):
            for depth, frame in enumerate(chain):
                self._modules.setdefault((chain[: min(depth, 1)], frame.file, frame.function), frame)
                self._instances[frame.function] = max(self._instances[frame.function], frame.line + 1)
        self._stacks = ()
