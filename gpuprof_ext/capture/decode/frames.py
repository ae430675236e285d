"""The collector's tree of frames, as stacks."""

from collections import Counter

from ...model.events import Frame
from ...model.source.names import function_name, short_path
from ...model.source.stacks import OPTIMIZER, Stack
from ...model.source.user_code import is_users, without_generated
from .facts import Facts
from .raw import FrameRole, Raw, Stream

# Where a stack enters autograd's engine, and a custom autograd function. Neither is in a finished stack.
ENGINE, APPLY = Frame("", 0, "engine", "mark"), Frame("", 0, "apply", "mark")
_MARKS = {FrameRole.OPTIMIZER: OPTIMIZER, FrameRole.ENGINE: ENGINE, FrameRole.APPLY: APPLY}
_COMPILED_MODEL = "OptimizedModule"


class Frames:
    """`stacks` has the stack that ends in each frame, after an empty one. Their modules have only numbers."""

    def __init__(self, raw: Raw, strings: list[str], facts: Facts) -> None:
        self.stacks: list[Stack] = [()]
        self._tables = {number: table for table in facts.modules for number in table}
        self._instances: dict[tuple[str, int], int] = {}
        per_class: Counter[str] = Counter()
        described: dict[tuple[int, ...], Stack] = {}
        for parent, *place in raw.records(Stream.FRAMES).tolist():
            if (frames := described.get(key := tuple(place))) is None:
                frames = described[key] = _described(key, strings, facts)
                # Numbered within their class, in order of first use, as torch.profiler does.
                for frame in frames if place[-1] == FrameRole.MODULE else ():
                    self._instances[frame.function, frame.line] = per_class[frame.function]
                    per_class[frame.function] += 1
            self.stacks.append(self.stacks[parent] + frames)
        self._named: dict[tuple[Frame, ...], Frame] = {}

    def __getitem__(self, node: int) -> Stack:
        """In a recording that was cut off, a record can be there without its frames."""
        return self.stacks[node] if node < len(self.stacks) else ()

    def finished(self, stack: Stack) -> Stack:
        """With each module named within the outermost one."""
        frames: list[Frame] = []
        root = parent = None
        for frame in stack:
            if frame.role == "module":
                key = (frame, root or frame, parent or frame)
                named = self._named.get(key) or self._named.setdefault(key, self._name(frame, root, parent))
                root, parent, frame = root or frame, named, named
            if frame is not ENGINE and frame is not APPLY:
                frames.append(frame)
        return without_generated(tuple(frames))

    def _name(self, module: Frame, root: Frame | None, parent: Frame | None) -> Frame:
        name = module.function
        if root and parent:
            table = self._tables.get(str(root.line), {})
            # The outermost one here can be a child of the one whose table that is.
            if within := table.get(str(module.line)):
                name = within.removeprefix(f"{table[str(root.line)]}.")
            elif parent.file != root.function:
                name = f"{parent.file}.{name}"
        return Frame(name, self._instances[module.function, module.line], module.function, "module")


def _described(place: tuple[int, ...], strings: list[str], facts: Facts) -> Stack:
    file, function, line, role = place
    path, name = (strings[at] if at < len(strings) else "unknown" for at in (file, function))
    if role in _MARKS:
        return (_MARKS[FrameRole(role)],)
    if role == FrameRole.MODULE:
        return () if name == _COMPILED_MODEL else (Frame("", line, name, "module"),)
    label, name = facts.labels.get(path) or short_path(path), function_name(name)
    if role == FrameRole.USER and is_users(path, name, alone=True):
        return (Frame(label, line, name, "user", facts.source.get(path, {}).get(str(line), "")),)
    return (Frame(label, line, name, "library"),)
