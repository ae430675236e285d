"""Makes users' text safe to show, and short enough."""

import re

from ...model.source.secrets import mask_credentials, public_path

# Control characters, overrides of the writing direction, and what cannot be encoded.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """One line that cannot steer a terminal: control characters are spelled as Python spells them.

    All that is shown passes here, so this is also where URLs lose their credentials.
    """
    if "://" in text:
        text = mask_credentials(text)
    return text if text.isprintable() else _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def plot_text(text: str) -> str:
    """Plotly reads tags, entities and TeX in its labels."""
    return printable(text).translate({ord(sign): f"&#{ord(sign)};" for sign in "&<>$"})


def clip(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def file_name(path: str) -> str:
    """The last part of a path from any system, or of a URL."""
    return public_path(path).replace("\\", "/").rstrip("/").rpartition("/")[2]
