"""A compiled XLA program, from the text of its HLO, which lists instructions in the order that they run."""

import re
from collections import defaultdict
from collections.abc import Hashable
from functools import cached_property
from typing import Literal, NamedTuple

Launches = Literal["generated", "library", "collective", ""]
# A file, a line and a function.
Location = tuple[str, int, str]

_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%?([\w.-]+) = (.*?) ([a-z][\w-]*)\(([^\n]*)", re.MULTILINE)
_CALLED = re.compile(r"\b(?:calls|to_apply|condition|body|\w+_computations?)=(\{[^}]*\}|%[\w.-]+)")
_NAME = re.compile(r"%([\w.-]+)")
_METADATA = re.compile(r'\bmetadata=\{((?:"(?:\\.|[^"\\])*"|[^}"])*)\}')
_FIELD = re.compile(r'(\w+)=(?:"((?:\\.|[^"\\])*)"|(\d+))')
_COLLECTIVE = re.compile(r"(ragged-)?(all-|reduce-scatter|collective-|send|recv)(?!.*done)")
_LIBRARY = ("custom-call", "fft", "cholesky", "triangular-solve", "convolution", "dot")
_LIBRARY_FUSION = re.compile(r"__cudnn\$fusion|__custom_fusion")
_NO_KERNEL = re.compile(r'custom_call_target="(AllocateBuffer|Nop\w*|\w*python\w*callback)"')
_PRODUCTS = ("dot", "convolution", "scaled-dot", "ragged-dot", "custom-call")
_NO_WORK = ("parameter", "constant", "broadcast", "bitcast", "reshape", "tuple", "get-tuple-element")


def kernel_name(instruction: str) -> str:
    return re.sub(r"\W", "_", instruction)


class Instruction(NamedTuple):
    name: str
    shape: str
    opcode: str
    rest: str

    @property
    def operands(self) -> list[str]:
        return _NAME.findall(self.rest.partition("), ")[0])

    @property
    def called(self) -> list[str]:
        """Computations. A loop's condition comes before its body."""
        return _NAME.findall(" ".join(_CALLED.findall(self.rest.partition(", metadata={")[0])))

    @property
    def metadata(self) -> dict[str, str]:
        found = _METADATA.search(self.rest)
        fields = _FIELD.findall(found[1]) if found else ()
        return {key: _unescaped(text) or number for key, text, number in fields}

    @property
    def is_control(self) -> bool:
        return self.opcode in ("while", "conditional", "call", "async-start")

    @property
    def launches(self) -> Launches:
        """XLA names the kernels that it generates after their instructions. Libraries do not."""
        opcode = self.opcode.removesuffix("-start")
        if _COLLECTIVE.match(opcode):
            return "collective"
        if opcode == "fusion":
            return "library" if _LIBRARY_FUSION.search(self.rest) else "generated"
        if opcode in _LIBRARY:
            return "" if _NO_KERNEL.search(self.rest) else "library"
        return "generated" if opcode in ("sort", "rng-get-and-update-state", "select-and-scatter") else ""


def _unescaped(text: str) -> str:
    if "\\" not in text:
        return text
    return text.encode().decode("unicode_escape").encode("latin-1").decode(errors="replace")


class Module:
    def __init__(self, text: str) -> None:
        self.computations: dict[str, list[Instruction]] = {}
        for is_entry, name, body in _COMPUTATION.findall(text):
            self.computations[name] = [Instruction(*each) for each in _INSTRUCTION.findall(body)]
            if is_entry:
                self.entry: str = name
        self.stacks = _stacks(text)
        self.op_names: set[str] = set(re.findall(r'op_name="([^"]*/[^"]*)"', text))
        # All that can run, without the parts of fusions.
        self.scheduled = {each.name: each for each in self.within(self.entry)}

    def within(self, computation: str) -> list[Instruction]:
        found = []
        for each in self.computations[computation]:
            found.append(each)
            for called in each.called if each.is_control else ():
                found += self.within(called)
        return found

    @cached_property
    def twins(self) -> list[list[str]]:
        """Groups of equal fusions. XLA makes one kernel for a group, named after any of them."""
        groups: dict[Hashable, list[str]] = defaultdict(list)
        for each in self.scheduled.values():
            if each.launches == "generated":
                groups[self.signature(each)].append(each.name)
        return list(groups.values())

    def signature(self, instruction: Instruction) -> Hashable:
        """The same for instructions that do the same to operands of the same shapes."""
        if instruction.launches == "generated":
            alike = tuple((part.shape, part.opcode) for part in self._parts(instruction))
            return instruction.metadata.get("deduplicated_name") or (instruction.shape, alike)
        shapes = tuple(self.scheduled[name].shape for name in instruction.operands if name in self.scheduled)
        return instruction.shape, shapes, _NAME.sub("", _METADATA.sub("", instruction.rest))

    def _parts(self, instruction: Instruction) -> list[Instruction]:
        if instruction.opcode != "fusion":
            return [instruction]
        inside = self.computations[instruction.called[0]]
        return [part for each in inside for part in self._parts(each)]

    def sources(self, instruction: Instruction) -> list[dict[str, str]]:
        """The metadata of what it was made of, its own last. Beside a matrix product, the rest is free."""
        parts = [part for part in self._parts(instruction) if part.opcode not in _NO_WORK]
        products = [part.metadata for part in parts if part.opcode in _PRODUCTS]
        everything = [part.metadata for part in (*parts, instruction)]
        return next(filter(None, (list(filter(_is_traced, each)) for each in (products, everything))), [])

    def locations(self, metadata: dict[str, str]) -> tuple[Location, ...]:
        """Outermost first. Older versions give only the innermost, without its function."""
        if stack := self.stacks.get(metadata.get("stack_frame_id", "")):
            return stack
        file = metadata.get("source_file")
        return ((file, int(metadata.get("source_line", 0)), ""),) if file else ()


def _is_traced(metadata: dict[str, str]) -> bool:
    """What XLA itself added has no name, and a parameter has its argument's."""
    return "/" in metadata.get("op_name", "")


def _stacks(text: str) -> dict[str, tuple[Location, ...]]:
    def table(title: str) -> dict[str, str]:
        found = re.search(rf"^{title}\n((?:\d+ .*\n)*)", text, re.MULTILINE)
        return dict(line.split(" ", 1) for line in found[1].splitlines()) if found else {}

    def numbers(row: str) -> dict[str, str]:
        return dict(re.findall(r"(\w+)=(\d+)", row))

    files, functions, places = table("FileNames"), table("FunctionNames"), table("FileLocations")
    frames = {key: numbers(row) for key, row in table("StackFrames").items()}
    # The first frame has no parent. Some versions print each parent's number one too high.
    excess = int(frames["1"]["parent_frame_id"]) if frames else 0
    stacks: dict[str, tuple[Location, ...]] = {}
    for key, frame in frames.items():
        place = numbers(places[frame["file_location_id"]])
        file, function = files[place["file_name_id"]][1:-1], functions[place["function_name_id"]][1:-1]
        own = (_unescaped(file), int(place["line"]), _unescaped(function).rpartition(".")[2])
        stacks[key] = (*stacks.get(str(int(frame["parent_frame_id"]) - excess), ()), own)
    return stacks
