"""The report as one interactive HTML file, which needs neither a kernel nor a network."""

import os
from collections.abc import Iterator

from ...formats import export_bytes
from ...formats.files import storage
from ...formats.files.originals import check_keeps
from ...model.events import Events
from ..document import html
from ..reports.trace.prepared import Prepared
from . import wire

_MOST_EXPORTED = 2_000_000  # events; beyond, the export would be most of a very large page


def save_page(events: Events, path: str | os.PathLike[str], ending: bytes = b"") -> str:
    """Returns the path, with {rank}, {pid} and {host} filled in."""
    path = storage.expand(path, events.processes)
    check_keeps(events, [path])
    with storage.writing(path) as file:
        for part in _page(Prepared(events)):
            file.write(part.encode())
        file.write(ending)
    return path


def _page(report: Prepared) -> Iterator[str]:
    yield html.opening(report.with_timeline(), "gpuprof-static") + "<main></main>"
    if len(report.events) or report.events.counters:
        yield from map(_embedded, _messages(report))
        yield f'<script type="module">{wire.script("page.js")}</script>'
    yield "</body></html>\n"


def _messages(report: Prepared) -> Iterator[wire.Message]:
    yield wire.bundle_message()
    yield from wire.trace_messages(report)
    if len(report.events) <= _MOST_EXPORTED:
        yield wire.Message("export", export_bytes(report.events))


def _embedded(message: wire.Message) -> str:
    return f'<script type="application/gzip" data-message="{message.type}">{wire.as_text(message)}</script>\n'
