"""Names and source text for the files in a recording's stacks. Only the traced process has them."""

from ...model.source.masking import source_line
from ...model.source.names import cell_label, short_path
from ..decode.facts import Facts
from ..decode.raw import NONE, FrameRole, Raw, Stream

_LONGEST_LINE = 300


def describe(raw: Raw, with_text: bool, traced_cell: str | None) -> Facts:
    """A label for each file, and the text of each of the user's lines."""
    strings, frames = raw.texts(Stream.STRINGS), raw.records(Stream.FRAMES)
    frames = frames[frames["file"] != NONE]
    labels: dict[str, str] = {}
    files = [strings[index] for index in dict.fromkeys(frames["file"].tolist())]
    for file in dict.fromkeys([traced_cell, *files] if traced_cell else files):
        label = name = cell_label(file) or short_path(file)
        # Cells that are run without history share one number.
        while label in labels.values():
            label = f"{name} ({sum(other.startswith(name) for other in labels.values()) + 1})"
        labels[file] = label
    text: dict[str, dict[str, str]] = {}
    if with_text:
        for file, line in set(frames[frames["role"] == FrameRole.USER][["file", "line"]].tolist()):
            source = source_line(strings[file], line).rstrip()[:_LONGEST_LINE]
            text.setdefault(strings[file], {})[str(line)] = source
    return Facts(labels=labels, source=text)
