"""Mending the faults that profilers are known to leave in an event's JSON."""

import json
import re
from collections.abc import Iterator

import msgspec

# Kineto pastes a name in as it is, and always writes the pid next.
_PASTED_NAME = re.compile(rb'("name"\s*:\s*)(".*?")(?=\s*,\s*"(?:pid|ph|ts|cat|args)"\s*:)', re.DOTALL)
# Elsewhere a quote ends a string only where JSON could go on from it.
_TOKEN = re.compile(
    rb"""
      (?P<string> "[^"\\]*(?:\\.[^"\\]*)*"(?=\s*[:,}\]])
                | ".*?(?:"(?=\s*(?:[}\]]|,\s*"))|\Z) )
    | (?P<non_finite> [-+]?\b(?:nan(?:\(\w*\))?|inf(?:inity)?)(?!\w) )
    | (?P<no_value> :(?=\s*[,}]) )
    | (?P<extra_comma> ,(?=\s*[,}\]]) | (?<=[{\[])\s*, )
    """,
    re.DOTALL | re.IGNORECASE | re.VERBOSE,
)
_ARGS = re.compile(rb',\s*"args"\s*:')
_LAST_FIELDS = re.compile(rb'"(?:ts|dur|pid|tid)"\s*:')

_UNESCAPED = "had unescaped quotes, backslashes or control characters, which were read as they stand"
_NOT_JSON = "had values that JSON does not allow, such as inf or nan, which were read as unknown"
_BAD_ARGS = "had unreadable arguments, which were left out"


def mended(event: bytes) -> Iterator[tuple[bytes, set[str]]]:
    """Ever bolder repairs of one event, each with what it would tell the user."""
    faults: set[str] = set()

    def string(token: bytes) -> bytes:
        text = token.decode(errors="replace")
        try:
            msgspec.json.decode(text, type=str)
        except msgspec.DecodeError:
            # A writer that left one character unescaped has escaped none.
            faults.add(_UNESCAPED)
            return json.dumps(text[1:-1]).encode()
        return token

    def token(match: re.Match[bytes]) -> bytes:
        if match.lastgroup == "string":
            return string(match[0])
        faults.add(_NOT_JSON)
        return {"non_finite": b"null", "no_value": b":null"}.get(match.lastgroup or "", b"")

    if (start := event.find(b'"name"')) >= 0 and (name := _PASTED_NAME.match(event, start)):
        event = event[: name.start(2)] + string(name[2]) + event[name.end() :]
        yield event, faults
    name_faults = set(faults)
    yield _TOKEN.sub(token, event), faults
    args = _ARGS.search(event)
    if not args or _LAST_FIELDS.search(event, args.end()):
        return
    if event.count(b"}", args.end()) > event.count(b"{", args.end()):
        yield event[: args.start()] + b"}", name_faults | {_BAD_ARGS}


_MISREAD_PATH = re.compile(r"[^\b\f\n\r\t]*[\b\f\n\r\t].*\.py\(\d+\): ", re.DOTALL)
_LETTERS = str.maketrans({"\b": r"\b", "\f": r"\f", "\n": r"\n", "\r": r"\r", "\t": r"\t"})


def restore_path(name: str) -> str:
    r"""A pasted Windows path such as ``torch\nn\functional.py`` is valid JSON, but means something else."""
    return name.translate(_LETTERS) if _MISREAD_PATH.match(name) else name
