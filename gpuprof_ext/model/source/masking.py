"""Applying `secrets` to files of source and to Events."""

import functools
import linecache
from dataclasses import replace
from typing import Any

from ..combine import intern
from ..events import Events, Frame
from .secrets import mask, mask_credentials


def source_line(file: str, line: int) -> str:
    """Masked within its file, since a value may stand lines below its name. Empty if there is none."""
    lines = _masked_lines(tuple(linecache.getlines(file)))
    return lines[line - 1] if 0 < line <= len(lines) else ""


@functools.lru_cache(maxsize=64)
def _masked_lines(lines: tuple[str, ...]) -> list[str]:
    return mask("".join(lines)).split("\n")


def without_secrets(events: Events) -> Events:
    """The very same object if there is nothing to mask."""
    changed: dict[str, Any] = {}
    sources = {frame.source for stack in events.stacks for frame in stack}
    if masked := {source: safe for source in sources if (safe := mask(source)) != source}:

        def public(frame: Frame) -> Frame:
            return frame._replace(source=masked[frame.source]) if frame.source in masked else frame

        changed["stacks"] = tuple(tuple(map(public, stack)) for stack in events.stacks)
    if (names := tuple(map(mask_credentials, events.names))) != events.names:
        distinct: dict[str, int] = {}
        changed["name"] = intern(distinct, names)[events.name]
        changed["names"] = tuple(distinct)
    if (warnings := tuple(map(mask_credentials, events.warnings))) != events.warnings:
        changed["warnings"] = warnings
    if listing := events.listing:
        lines = tuple(mask("\n".join(listing.lines)).split("\n"))
        if lines != listing.lines:
            changed["listing"] = listing._replace(lines=lines)
    return replace(events, **changed) if changed else events
