"""Names and source text for the files in a recording's stacks. Only the traced process has them."""

from ...model.source.masking import source_line
from ...model.source.names import short_path
from ...model.source.notebooks import cell_label
from ..decode.facts import Facts
from ..decode.raw import NONE, FrameRole, Raw, Stream

_LONGEST_LINE = 300


def label_of(file: str, labels: dict[str, str]) -> str:
    """`labels` gains it, if it is new."""
    if file not in labels:
        label = name = cell_label(file) or short_path(file)
        # Cells that are run without history share one number.
        while label in labels.values():
            label = f"{name} ({sum(other.startswith(name) for other in labels.values()) + 1})"
        labels[file] = label
    return labels[file]


def text_of(file: str, line: int) -> str:
    return source_line(file, line).rstrip()[:_LONGEST_LINE]


def describe(raw: Raw, with_text: bool, traced_cell: str | None) -> Facts:
    """A label for each file, and the text of each of the user's lines."""
    strings, frames = raw.texts(Stream.STRINGS), raw.records(Stream.FRAMES)
    frames = frames[frames["file"] != NONE]
    labels: dict[str, str] = {}
    files = [strings[index] for index in dict.fromkeys(frames["file"].tolist())]
    for file in dict.fromkeys([traced_cell, *files] if traced_cell else files):
        label_of(file, labels)
    text: dict[str, dict[str, str]] = {}
    if with_text:
        for file, line in set(frames[frames["role"] == FrameRole.USER][["file", "line"]].tolist()):
            text.setdefault(strings[file], {})[str(line)] = text_of(strings[file], line)
    return Facts(labels=labels, source=text)
