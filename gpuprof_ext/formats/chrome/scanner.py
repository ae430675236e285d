"""Streams the events of a Chrome trace in batches, so that the file is never held whole.

The text is cut where one event seems to end and the next to begin. A wrong cut cannot be valid JSON,
so a batch that decodes is right. Any other is gone through event by event, with repairs.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, TypeVar

import msgspec

from ...model.units import counted, format_memory
from ..files import limits
from ..files.limits import Unusable
from ..files.unpack import CUT_OFF, Source
from . import repair

_Event = TypeVar("_Event")

OWN_KEY = "gpuprof"
_LIST_START = re.compile(rb'"traceEvents"\s*:\s*\[')
_BETWEEN_EVENTS = re.compile(rb'\}[\s,]*(?=\{\s*["}])')
_EVENT_END = re.compile(rb'\}(?=[\s,]*(?:\{\s*["}]|\]|(?:\{\s*)?\Z))')
_LIST_END = re.compile(rb'\](?=\s*(?:\}\s*)?\Z|\s*,\s*")')
_NO_SEPARATOR = re.compile(rb"[^\s,\0]")
_NOT_A_TRACE = 'it is JSON, but not a trace: it has no list of "traceEvents".'
_AN_EVENT = re.compile(rb'"ph"\s*:\s*"[XBEM]"')
_LOOKAHEAD = 2**16
_UNFINISHED = 0
_HEADER_KEYS = ("baseTimeNanoseconds", "deviceProperties", "distributedInfo")
_decode_value = json.JSONDecoder(parse_int=str).raw_decode


class Scanner:
    """`header` has the fields before the list at once, and those after it when `batches` is exhausted."""

    def __init__(self, source: Source) -> None:
        self.header: dict[str, Any] = {}
        self.bare = False  # a list of events with no object around it
        self.damaged = 0
        self.warnings = source.warnings
        self.batch_text = b""  # the latest batch as a sound JSON list, for decoding it in another way
        self._blocks = source.text()
        self._repairs: Counter[str] = Counter()
        self._text = b""
        self._ended = False
        self._list_closed = False
        self._read_header()

    @property
    def incomplete(self) -> bool:
        """Whether events may be missing, once all batches have been read."""
        return not self._list_closed or self.damaged > 0

    def batches(self, event_type: type[_Event]) -> Iterator[list[_Event]]:
        many = msgspec.json.Decoder(list[event_type])  # type: ignore[valid-type]
        one = msgspec.json.Decoder(event_type)
        seen = 0
        while True:
            last = self._ended
            limits.guard_stack(self._text)
            end, resume = (len(self._text),) * 2 if last else _last_cut(self._text)
            try:
                self.batch_text = b"".join((b"[", memoryview(self._text)[:end], b"]"))
                batch = many.decode(self.batch_text)
            except (msgspec.DecodeError, UnicodeDecodeError):
                sound, resume = self._one_by_one(self._text[:resume], one, last)
                self.batch_text = b"[%s]" % b",".join(sound)
                batch = many.decode(self.batch_text)
            self._text = self._text[resume:]
            seen += len(batch)
            if self.damaged > max(seen, limits.DAMAGED_PLACES):
                raise Unusable("most of it is damaged, or is not a list of events.")
            yield batch
            if last or self._list_closed:
                break
            self._read_more(limits.VALUE_BYTES)
        self._read_trailer()
        self.warnings += (f"{counted(count, 'event')} {fault}." for fault, count in self._repairs.items())
        if self.damaged:
            self.warnings.append(
                f"The file is damaged in {counted(self.damaged, 'place')}: events there are lost."
            )

    def _read_more(self, limit: int) -> None:
        """At least double the pending text, so that scanning it again stays linear."""
        if len(self._text) > limit:
            raise Unusable(
                f"it has more than {format_memory(limit)} in a row without a whole event, the limit."
            )
        parts, size = [self._text], 0
        for block in self._blocks:
            parts.append(block)
            size += len(block)
            if size >= min(len(self._text), limit + 1 - len(self._text)):
                break
        else:
            self._ended = True
        self._text = b"".join(parts)

    def _read_header(self) -> None:
        while not self._text.strip() and not self._ended:
            self._read_more(limits.VALUE_BYTES)
        self._text = self._text.lstrip()
        if not self._text:
            raise Unusable("the file is empty.")
        if self._text.startswith(b"["):
            self.bare = True
            self._text = self._text[1:]
            return
        while not (start := _LIST_START.search(self._text)):
            ours = f'"{OWN_KEY}"'.encode() in self._text[: 2**20]
            if self._ended:
                begun = ours or b'"schemaVersion"' in self._text[:100]
                raise Unusable("it is cut off before its first event." if begun else _NOT_A_TRACE)
            self._read_more(limits.OWN_HEADER_BYTES if ours else limits.VALUE_BYTES)
        self._add_fields(self._text[: start.start()] + b'"traceEvents":[]}')
        self._text = self._text[start.end() :]

    def _read_trailer(self) -> None:
        if not self._list_closed:
            self.warnings.append(CUT_OFF)
            return
        while not self._ended and not _AN_EVENT.search(self._text):
            self._read_more(limits.VALUE_BYTES)
        trailer = self._text.rstrip(b" \t\r\n\0")
        if _AN_EVENT.search(trailer):
            self.warnings.append(
                "More events follow the end of the list, and were not read. Keep one trace to a file."
            )
        elif not self.bare and not trailer.endswith(b"}"):
            self.warnings.append(CUT_OFF)
        elif not self.bare:
            self._add_fields(b'{"traceEvents":[]' + trailer)

    def _add_fields(self, document: bytes) -> None:
        limits.check_nesting(document)
        text = document.decode(errors="replace")
        try:
            self.header |= msgspec.json.decode(text, type=dict)
        except msgspec.DecodeError:
            self.warnings.append(
                "The fields around the list of events are not valid JSON: some were skipped."
            )
            for key in _HEADER_KEYS:
                if found := re.search(rf'"{key}"\s*:\s*', text):
                    with suppress(ValueError, msgspec.DecodeError):
                        end = _decode_value(text, found.end())[1]
                        self.header[key] = msgspec.json.decode(text[found.end() : end])

    def _one_by_one(self, text: bytes, one: msgspec.json.Decoder[Any], last: bool) -> tuple[list[bytes], int]:
        """The events in the text, and where to go on from."""
        events: list[bytes] = []
        position = 0
        while following := _NO_SEPARATOR.search(text, position):
            position = following.start()
            if text.startswith(b"]", position):
                self._list_closed = True
                return events, position + 1
            if found := self._event_at(text, position, one):
                event, position = found
                events.append(event)
            elif not last and (
                len(text) - position < _LOOKAHEAD or _value_end(text, position) == _UNFINISHED
            ):
                return events, position  # the text may have been cut within this event
            else:
                position = self._skip_damage(text, position, last)
        return events, len(text)

    def _skip_damage(self, text: bytes, position: int, last: bool) -> int:
        if next_event := _BETWEEN_EVENTS.search(text, position):
            self.damaged += 1
            return next_event.end()
        list_ends = list(_LIST_END.finditer(text, position))
        if last and list_ends and _value_end(text, position) != _UNFINISHED:
            self.damaged += 1
            return list_ends[-1].start()
        # The end of the file within an event is no damage, and is reported as what it is.
        self.damaged += not last
        return len(text)

    def _event_at(self, text: bytes, start: int, one: msgspec.json.Decoder[Any]) -> tuple[bytes, int] | None:
        ends = (match.end() for match in _EVENT_END.finditer(text, start))
        first = next(ends, None)
        if first and _decodes(one, text[start:first]):
            return text[start:first], first
        # Valid JSON may hold what looks like the end of an event.
        whole = _value_end(text, start)
        for end in [whole] if whole else filter(None, (first, *islice(ends, 7))):
            piece = text[start:end]
            if _decodes(one, piece):
                return piece, end
            if not whole and piece.count(b'"ph"') > 1:
                break
            for attempt, faults in repair.mended(piece):
                if _decodes(one, attempt):
                    self._repairs.update(faults)
                    return attempt, end
        return None


def _decodes(one: msgspec.json.Decoder[Any], text: bytes) -> bool:
    try:
        return one.decode(text) is not None
    except (msgspec.DecodeError, UnicodeDecodeError):
        return False


def _last_cut(text: bytes) -> tuple[int, int]:
    """Where the last event that another follows ends, and where that other begins."""
    reach = 2048
    while True:
        if cuts := list(_BETWEEN_EVENTS.finditer(text, max(len(text) - reach, 0))):
            return cuts[-1].start() + 1, cuts[-1].end()
        if reach >= len(text):
            return 0, 0
        reach *= 8


def _value_end(text: bytes, start: int) -> int | None:
    """The end of the JSON value at `start`: _UNFINISHED if the text ends first, None if malformed."""
    reach = 2048
    while True:
        # In Latin-1, offsets in the text and in the bytes are the same.
        window = text[start : start + reach].decode("latin-1")
        try:
            return start + _decode_value(window)[1]
        except json.JSONDecodeError as error:
            if error.pos < len(window) - len("-Infinity") and not error.msg.startswith("Unterminated"):
                return None
        if start + reach >= len(text):
            return _UNFINISHED
        reach *= 8
