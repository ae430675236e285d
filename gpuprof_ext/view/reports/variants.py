"""Labels for kernels that share a short name, such as one operation in two precisions."""

import re
from collections import defaultdict
from collections.abc import Mapping
from itertools import zip_longest

_NUMBER_TYPE = re.compile(r"\b(BFloat16|__nv_bfloat16|Half|__half|Float8\w*|double|float|long|bool)\b")
_NAMESPACE = re.compile(r"\b\w+::")
_WORD = re.compile(r"[A-Za-z]{1,24}|[0-9]{1,24}")
_MOST_WORDS = 3


def distinct_labels(short_names: Mapping[str, str]) -> dict[str, str]:
    """For each whole name, its short one and, if that is shared, the words in which it differs."""
    sharing = defaultdict(list)
    for name, short in short_names.items():
        sharing[short].append(name)
    labels = {}
    for short, names in sharing.items():
        words = {name: _words(name) if len(names) > 1 else [] for name in names}
        for name, differences in _differences(words, _MOST_WORDS).items():
            labels[name] = f"{short} ({', '.join(differences)})" if differences else short
    return labels


def _words(name: str) -> list[str]:
    """The type of number comes first, since that is the difference that users know."""
    number_type = _NUMBER_TYPE.search(name)
    return [number_type[0] if number_type else "", *_WORD.findall(_NAMESPACE.sub("", name))]


def _differences(words: dict[str, list[str]], most: int) -> dict[str, list[str]]:
    """Splits the names at the first word in which they differ, and each part again."""
    columns = zip_longest(*words.values(), fillvalue="")
    column = next((column for column in columns if len(set(column)) > 1), None)
    if column is None or not most:
        return {name: [] for name in words}
    parts: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for name, word in zip(words, column, strict=True):
        parts[word][name] = words[name]
    return {
        name: [word, *rest] if word else rest
        for word, part in parts.items()
        for name, rest in _differences(part, most - 1).items()
    }
