"""From XLA's metadata to frames: scopes, the pass and the user's lines."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache, reduce

from ....model.events import Frame, own_line
from ....model.source.names import function_name
from ....model.source.secrets import mask_credentials
from ....model.source.stacks import BACKWARD, NAMED_SCOPES, ORIGIN, Stack, common_start, named_scopes
from ....model.source.user_code import is_users, without_generated
from ...python.frames import are_wanted
from ...python.sources import label_of, text_of
from ...settings import Settings
from .executables import Program
from .hlo import Location, kernel_name

# A kernel that can be any of more instructions than this gets only what they have in common.
_MOST_SHARERS = 16
_INNER = r"((?:[^()]|\([^()]*\))*)"
_JITTED = re.compile(rf"\b(?:p?jit|pmap)\({_INNER}\)")
_TRANSFORMED = re.compile(rf"\b(?:jvp|transpose|vmap)\({_INNER}\)")
# What JAX adds for control flow, custom derivatives and einsum.
_JAXS_OWN = re.compile(
    r"(?<![^/])(while(/body(_pred)?|/cond)?|cond(/branch_\d+_fun)?|(closed|core)_call|eval_jaxpr|rematted_computation"
    r"|shard_map|custom_(jvp|vjp)_call\w*|[^/]*->[^/]*)(?![^/])"
)


@lru_cache(maxsize=4096)
def scopes_in(op_name: str) -> tuple[str, ...]:
    """The user's names in one such as `jit(step)/transpose(jvp(block))/while/body/mlp/dot_general`."""
    path = re.sub(r"\[\w+=.*", "", op_name.partition(";")[0])
    count = 1
    while count:
        path, count = _TRANSFORMED.subn(r"\1", _JITTED.sub("", path))
    names: list[str] = []
    for name in filter(None, _JAXS_OWN.sub("", path.rpartition("/")[0]).split("/")):
        if name != "checkpoint":
            names.append(mask_credentials(name))
        elif _is_backward(op_name):
            # Here the scopes around a checkpoint are given twice.
            sizes = range(len(names) // 2, 0, -1)
            twice = next((size for size in sizes if names[-size:] == names[-2 * size : -size]), 0)
            del names[len(names) - twice :]
    return tuple(names)


def _is_backward(op_name: str) -> bool:
    return "transpose(" in op_name


def call_name(program: str) -> str:
    """`jit(step)` for `jit_step`."""
    return re.sub(r"^(p?jit|pmap)_(.+)", r"\1(\2)", program)


class Places:
    def __init__(self, labels: Mapping[str, str], settings: Settings) -> None:
        self._labels, self._with_text, self._with_lines = dict(labels), settings.source, are_wanted(settings)
        self._frames: dict[Location, Frame] = {}
        self._scoped: dict[Program, bool] = {}
        self._instances: dict[str, dict[str, int]] = {}

    def stack_of(self, lines: tuple[Location, ...]) -> Stack:
        return without_generated(tuple(map(self._frame, lines)))

    def origins(self, program: Program, candidates: Iterable[str]) -> tuple[bool, list[Stack]]:
        """Whether a kernel for one of those instructions is backward work, and where it came from."""
        module = program.module
        instructions = [module.scheduled[name] for name in sorted(candidates)]
        sources = [module.sources(each) for each in instructions]
        if not sources or not all(sources):
            return False, []
        places = [
            (self._scopes(program, each["op_name"]), self._lines(program, module.locations(each)))
            for parts in sources
            for each in parts
        ]
        passes = {_is_backward(parts[-1]["op_name"]) for parts in sources}
        # Equal instructions take equal time, so sharing their kernels keeps each one's sum right.
        if len(sources) > _MOST_SHARERS or len(set(map(module.signature, instructions))) > 1:
            scopes, lines = (reduce(common_start, each) for each in zip(*places, strict=True))
            return all(passes), [scopes + lines] if named_scopes(scopes) or lines else []
        stacks = [scopes + lines for scopes, lines in places]
        # A part without a line says nothing new if another in its scope has one.
        placed = {stack[: stack.index(user)] for stack in stacks for user in stack if user.role == "user"}
        stacks = [stack for stack in stacks if own_line(stack) or stack not in placed]
        return all(passes), stacks

    def tells_more(self, program: Program) -> bool:
        """Than the line of its call, which is all there is to say of a lone operation."""
        return self._has_scopes(program) or any(
            self._lines(program, each) for each in program.module.stacks.values()
        )

    def _scopes(self, program: Program, op_name: str) -> Stack:
        """As modules within the jitted function."""
        if not (names := scopes_in(op_name)) and not self._has_scopes(program):
            return ()
        root = call_name(program.name)
        frames, path = [Frame(root, 0, root, "module"), NAMED_SCOPES], ""
        for name in names:
            path = f"{path}.{name.removeprefix('eqx.nn.')}"
            instances = self._instances.setdefault(name, {})
            frames.append(Frame(path[1:], instances.setdefault(root + path, len(instances)), name, "module"))
        return tuple(frames)

    def _has_scopes(self, program: Program) -> bool:
        if program not in self._scoped:
            self._scoped[program] = any(map(scopes_in, program.module.op_names))
        return self._scoped[program]

    def _lines(self, program: Program, locations: tuple[Location, ...]) -> Stack:
        """Those within the jitted function. The others tell only who called it first."""
        functions = [kernel_name(function) for _, _, function in locations]
        outside = [
            at
            for at, (file, line, function) in enumerate(locations)
            if function_name(function) == "<module>" or (file, function or line) in program.callers
        ]
        first = max(outside, default=-1) + 1
        jitted = program.name.partition("_")[2].rstrip("_")
        named = [at for at in range(first, len(locations)) if functions[at].rstrip("_") == jitted]
        # A lone operation, such as jnp.sin(x), is compiled once for all the lines that use it.
        if not self._with_lines or not (named or program.callers):
            return ()
        inside = locations[named[0] if named else first :]
        return tuple(dict.fromkeys(self._frame(each) for each in inside if is_users(each[0], each[2])))

    def _frame(self, location: Location) -> Frame:
        if location not in self._frames:
            file, line, function = location
            text = text_of(file, line) if self._with_text else ""
            self._frames[location] = Frame(
                label_of(file, self._labels), line, function_name(function), "user", text
            )
        return self._frames[location]


def charged(call: Stack, backward: bool, origins: list[Stack]) -> Stack:
    """The stack of a kernel that `call` launched."""
    distinct = list(dict.fromkeys(reversed(origins)))[::-1] if any(origins) else []
    return (*[BACKWARD] * backward, *call, *(frame for each in distinct for frame in (ORIGIN, *each)))
