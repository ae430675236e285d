"""Masking what may be a secret. Traces, pages and notebooks get published, and a masked line costs little.

`mask` is for source text. The other functions are its parts, for text that is not code. Each takes time in
proportion to the text, keeps its lines where they are, and copes with text that is cut off.
"""

import re
from dataclasses import dataclass
from enum import IntEnum

MASK = "***"


class _Risk(IntEnum):
    """What a name says of its value."""

    NONE = 0
    KEY = 1  # "key" alone: mostly of a dictionary, of a sort or of attention
    LIKELY = 2  # as in "token" or "wandb_key", which may also be a tensor
    SURE = 3


_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+")
_SURE = re.compile(
    r"pass(?:word|wd|phrase|code)|secrets?(?![a-z])|credential|\b(?:pwd|pw|creds?|o?auth|authorization|bearer"
    r"|cookies?|login|dsn)\b|(?<!ward) (?:pass|pat)$"
    r"|(?:api|access|auth|private|license|refresh|\bhf) ?(?:key|token)s?\b"
)
_LIKELY = re.compile(r"token\b|key\b")
_HARMLESS = re.compile(
    r"\b(?:pad|eos|bos|unk|sep|cls|mask) token\b|\b(?:sort|group|label|text|metric|input|output) key\b"
    r"| (?:type|mask|name|path|file|dir|column|field|prefix|pattern)$"
)
_LONGEST_NAME = 100


def _risk(name: str) -> _Risk:
    words = " ".join(_WORDS.findall(name[-_LONGEST_NAME:])).lower()
    if _SURE.search(words):
        return _Risk.SURE
    if not _LIKELY.search(words) or _HARMLESS.search(words):
        return _Risk.NONE
    return _Risk.KEY if name == "key" else _Risk.LIKELY


_URL = re.compile(r"""://(?:(?!://)[^\s"'])*""")
_HOST_AND_PORT = re.compile(r"[^:@]*(?::[0-9]+)?|\[[0-9a-f:]*\](?::[0-9]+)?")
# Keys that services mark as theirs.
_ISSUED = re.compile(
    r"(?<![\w-])(?:(?:hf_|gh[pousr]_|github_pat_|[sr]k_(?:live|test)_)[A-Za-z0-9]{16}|(?:AKIA|ASIA)[A-Z0-9]{12}"
    r"|(?:sk-|xox[a-z]-|glpat-|nvapi-|AIza|eyJ)[\w-]{16})[\w-]*(?:\.[\w-]{16,})*"
)


def mask_credentials(text: str) -> str:
    """Only what cannot be anything else: a URL's user, password and query, and keys that services issue."""
    return _ISSUED.sub(MASK, _URL.sub(_mask_url, text) if "://" in text else text)


def public_path(path: str) -> str:
    """A URL without its credentials and its query, which may hold a token. Any other path as it is."""
    return mask_credentials(path).partition("?")[0] if "://" in path else path


def _mask_url(match: re.Match[str]) -> str:
    url = match[0][3:].rstrip(".,:;)")
    after = match[0][3 + len(url) :]
    # A password may hold any sign, so the host is what follows the last @.
    if "@" in url and not _HOST_AND_PORT.fullmatch(re.split("[/?]", url, maxsplit=1)[0]):
        before, _, url = url.rpartition("@")
        # Or that @ lies in the query, whose rest must go too.
        url = MASK if "=" in before.partition("?")[2] else f"{MASK}@{url}"
    if (query := re.search("[?#]", url)) and "=" in url[query.end() :]:
        url = url[: query.end()] + MASK
    return f"://{url}{after}"


_UNBROKEN = re.compile(r"[A-Za-z0-9+/_.-]{20,}")
_PIECE = re.compile(r"[A-Za-z0-9+]+")
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_CONSTANT = re.compile(r"[A-Z]{1,16}(?:_[A-Z]{1,16}[0-9]{0,2})+")
_TURN = re.compile(r"[a-z](?=[A-Z])|[A-Z](?=[A-Z][a-z])|[A-Z](?=[0-9]+[a-z])|[a-z](?=[0-9]+[A-Z])")
_UNSPEAKABLE = re.compile(r"^[^aeiouy]*$|[^aeiouy]{5}|(.)\1\1")


def _share_in_words(text: str) -> float:
    words = (word for word in _WORDS.findall(text) if 3 <= len(word) <= 20 and word[-1].islower())
    return sum(len(word) for word in words if not _UNSPEAKABLE.search(word.lower())) / len(text)


def _is_jumbled(text: str) -> bool:
    """Capitals, small letters and digits take turns, as in no name."""
    return 8 * len(_TURN.findall(text)) >= len(text) and _share_in_words(text) < 0.7


def _mask_unbroken(match: re.Match[str]) -> str:
    """Paths and the names of models are made of words and short pieces. Keys are not."""
    run = _UUID.sub(MASK, match[0])
    pieces = _PIECE.findall(run)
    if not pieces or _CONSTANT.fullmatch(run):
        return run
    # Base64 has separators of its own, here and there.
    is_encoded = sum(map(len, pieces)) >= 8 * len(pieces) and _share_in_words(run) < 0.5
    if _is_jumbled(run):
        return MASK

    def masked(piece: re.Match[str]) -> str:
        size, share = len(piece[0]), _share_in_words(piece[0])
        is_random = share < (0.8 if size >= 24 else 0.6) or len(re.findall("[0-9]+", piece[0])) > 2
        return MASK if is_random and (size >= 16 or (is_encoded and size > 2)) else piece[0]

    return _PIECE.sub(masked, run)


# name=value, "name": "value", --name value, Bearer value, and "the password is value".
_NAMED = re.compile(r"""(?<![\w-])([\w-]+)(\\?["']?\]?[ \t]*[:=]=?[ \t]*|[ \t]+is[ \t]+|[ \t]+)""")
_VALUE = re.compile(r"""(\\?["'])[^"'\n]*|(?:(?:Bearer|Basic|Token)[ \t]+)?[^\s"'{;&]+""", re.IGNORECASE)
_PRIVATE_KEY = re.compile(r"(?<=PRIVATE KEY-----)(?:(?!-----).)+", re.DOTALL)


def _mask_prose(text: str) -> str:
    """The inside of a string or of a comment."""
    text = _PRIVATE_KEY.sub(lambda key: _blank(key[0]), mask_credentials(text))
    parts: list[str] = []
    done = 0
    for named in _NAMED.finditer(text):
        name, sign = named[1], named[2].strip()
        if named.start() < done or not (sign or name.startswith("-") or name.lower() == "bearer"):
            continue
        if _risk(name) > (_Risk.KEY if sign == "is" else _Risk.NONE) and (
            value := _VALUE.match(text, named.end())
        ):
            parts += text[done : value.start()], value[1] or "", MASK
            done = value.end()
    return _UNBROKEN.sub(_mask_unbroken, "".join(parts) + text[done:])


def _is_generated(literal: str) -> bool:
    """A password from a generator, whose signs break it into pieces that are short."""
    kinds = ("[a-z]", "[A-Z]", "[0-9]", "[!#$%&*@^]")
    is_mixed = re.fullmatch(r"\S{16,}", literal) and all(re.search(kind, literal) for kind in kinds)
    return bool(is_mixed) and _share_in_words(literal) < 0.3


def _blank(text: str) -> str:
    return "\n".join(MASK if line.strip() else line for line in text.split("\n"))


_COMMAND = re.compile(r"[ \t]*(?:[\w./~-]+(?=\s|$))?[ \t]*")


def _mask_arguments(command: str) -> str:
    kept = match.end() if (match := _COMMAND.match(command)) else 0
    return _mask_prose(command[:kept]) + _blank(command[kept:])


_TOKEN = re.compile(
    r"""(?P<comment>\#[^\n]*)
    |(?P<open>[rRbBuUfFtT]{0,2}(?:(?P<long>"{3}|'{3})|(?P<short>["'])))
        (?P<inside>(?:\\.?|(?(long)(?!(?P=long)).|(?!(?P=short))[^\n]))*)(?P<close>(?P=long)|(?P=short)|)
    |(?P<word>(?P<subprocess>subprocess\.)?\w+)
    |(?P<sign>[=!:+|]=|\\\n|[^ \t])""",
    re.VERBOSE | re.DOTALL,
)
_MAGIC = re.compile(r"(%%?)([A-Za-z_]\w*)")
_REST_OF_LINE = re.compile(r"(?:\\\n|[^\n])*")
_REST_OF_CELL = re.compile(r".*", re.DOTALL)
_NAME = re.compile(r"[\w.-]+")
# Any other magic may take a command line.
_PYTHON_MAGICS = re.compile(
    "gputrace|gpumem|time|timeit|l?prun|capture|px|debug|config|matplotlib|(?:re|un)?load_ext|autoreload"
)
_OPERATORS = frozenset(("or", "and", "if", "else", "in", "not", "return", "await"))
_SHELL_CALLS = frozenset(
    ("system", "getoutput", "popen", "Popen", "check_call", "check_output", "subprocess")
)
# Their `key` says what to look at.
_KEYED_CALLS = re.compile(r"sort\w*|\w*group\w*|Grouper|min|max|n(?:larg|small)est|\w+_hdf|merge|join|select")
_MAGIC_CALLS = frozenset(("run_line_magic", "run_cell_magic", "gpuprof_await"))
# Their result is one of their arguments, more or less.
_PASSING_CALLS = re.compile(r"get|getenv|pop|setdefault|str|bytes|dict|format|join|fromhex|\w*decode|Fernet")


@dataclass
class _Level:
    """A statement, or what is between two brackets."""

    bracket: str = ""
    callee: str = ""
    inherited: _Risk = _Risk.NONE  # of all that is in it
    value: _Risk = _Risk.NONE  # of the value that is being read
    name: _Risk = _Risk.NONE  # of the latest name, which may turn out to be given a value
    targets: _Risk = _Risk.NONE  # of the names before it, as in `password, user = ...`
    commas: int = 0
    runs_python: bool = False  # a call of a magic such as %time

    @property
    def risk(self) -> _Risk:
        return max(self.inherited, self.value)


def mask(source: str) -> str:
    """Python or IPython source, without what may be a secret. Give whole statements where they are known."""
    return mask_credentials(_Masker(source).masked())


class _Masker:
    """Not Python's tokenizer, which refuses IPython's syntax and lines that are taken out of their file."""

    def __init__(self, source: str, is_comment: bool = False) -> None:
        self._source, self._is_comment = source, is_comment
        self._parts: list[str] = []
        self._copied = 0
        self._levels = [_Level()]
        self._previous = "\n"
        self._on_magic_line = False

    def masked(self) -> str:
        position = 0
        while token := _TOKEN.search(self._source, position):
            if token["comment"]:
                self._comment(token)
            elif token["open"]:
                self._string(token)
            elif token["word"]:
                self._word(token)
            elif not self._escape(token):
                self._sign(token[0])
            position = max(token.end(), self._copied)
            if not token["comment"]:
                self._previous = "subprocess" if token["subprocess"] else token[0]
        return "".join(self._parts) + self._source[self._copied :]

    def _replace(self, span: tuple[int, int], text: str) -> None:
        self._parts += self._source[self._copied : span[0]], text
        self._copied = span[1]

    def _comment(self, token: re.Match[str]) -> None:
        if not self._is_comment:  # it may be code that was commented out
            text = token[0].lstrip("#")
            self._replace((token.end() - len(text), token.end()), _mask_prose(_Masker(text, True).masked()))

    def _string(self, token: re.Match[str]) -> None:
        level, text = self._levels[-1], token["inside"]
        level.name = _risk(text) if _NAME.fullmatch(text) else _Risk.NONE
        # As in os.getenv("HF_TOKEN"), which says where the secret is.
        names_it = level.name and level.callee in ("get", "getenv") and not level.commas
        is_secret = level.risk > (_Risk.KEY if _KEYED_CALLS.fullmatch(level.callee) else _Risk.NONE)
        # All but the first, which names the magic or, in a list, the program.
        is_argument = level.commas and level.callee and (level.callee in _MAGIC_CALLS or level.bracket == "[")
        if level.callee in _MAGIC_CALLS and not level.commas:
            level.runs_python = bool(_PYTHON_MAGICS.fullmatch(text))
        elif level.runs_python and "\\" not in text:
            text = mask(text)
        elif (is_secret and not names_it) or is_argument or _is_generated(text):
            text = _blank(text)
        elif level.callee in _SHELL_CALLS:
            text = _mask_arguments(text)
        else:
            text = _mask_prose(text)
        self._replace(token.span("inside"), text)

    def _word(self, token: re.Match[str]) -> None:
        level, word = self._levels[-1], token[0]
        if word == "lambda":
            level.value = _Risk.NONE
        elif word.isdecimal() and len(word) >= (4 if level.value == _Risk.SURE else 10) and level.value:
            self._replace(token.span(), MASK)
        # As in table[key] = "text", where the name is not the value's.
        level.name = _Risk.NONE if word == "key" and self._previous == "[" else _risk(word)

    def _escape(self, token: re.Match[str]) -> bool:
        """A shell line or a magic."""
        start, source = token.start(), self._source
        may_be_magic = self._previous in ("\n", "=") or (self._on_magic_line and source[start - 1] == " ")
        magic = _MAGIC.match(source, start) if may_be_magic and len(self._levels) == 1 else None
        if magic and _PYTHON_MAGICS.fullmatch(magic[2]):
            self._on_magic_line = True
            self._replace(magic.span(), magic[0])
            return True
        if magic and (rest := (_REST_OF_CELL if magic[1] == "%%" else _REST_OF_LINE).match(source, start)):
            self._replace(rest.span(), magic[1] + _mask_arguments(rest[0][len(magic[1]) :]))
        elif token[0] == "!" and (may_be_magic or not self._is_comment):
            start += 2 if source.startswith("!!", start) else 1
            if source.endswith("%%", 0, token.start()):
                self._replace((start, len(source)), _blank(source[start:]))
            elif rest := _REST_OF_LINE.match(source, start):
                self._replace(rest.span(), _mask_arguments(rest[0]))
        else:
            return False
        return True

    def _sign(self, sign: str) -> None:
        level = self._levels[-1]
        if sign in ("(", "[", "{"):
            self._levels.append(self._inside(sign, level))
        elif sign in (")", "]", "}") and level.bracket:
            self._levels.pop()
            outer = self._levels[-1]
            outer.name = max(outer.name, level.name) if sign == "]" or not level.callee else _Risk.NONE
        elif sign in ("\n", ";") and not level.bracket:
            self._levels, self._on_magic_line = [_Level()], False
        elif sign == ",":
            level.commas += 1
            if level.bracket:
                # As in setdefault("HF_TOKEN", value) and ["--key", value].
                is_pair = self._previous[-1] in "'\"" and level.name > _Risk.KEY
                level.value = level.name if is_pair else _Risk.NONE
            else:
                level.targets = max(level.targets, level.name)
        elif sign in ("=", ":", ":=", "+=", "|="):
            # A comma outside brackets, and then a name: these are the arguments of a call on another line.
            earlier = _Risk.NONE if level.commas and not level.bracket else level.value
            level.value, level.targets = max(earlier, level.name, level.targets), _Risk.NONE
        elif sign in ("==", "!=") and level.name > _Risk.KEY:
            level.value = max(level.value, level.name)

    def _inside(self, bracket: str, outer: _Level) -> _Level:
        previous = self._previous
        follows_value = (previous[-1].isalnum() or previous[-1] in "_)]") and previous not in _OPERATORS
        if not follows_value:
            command = outer.callee if outer.callee in _SHELL_CALLS else ""
            return _Level(bracket, command, outer.risk)
        if bracket != "(":  # an index
            return _Level(bracket)
        passes = outer.risk == _Risk.SURE or _PASSING_CALLS.fullmatch(previous)
        takes = outer.name == _Risk.SURE or (outer.name and previous.startswith(("set", "with")))
        return _Level(bracket, previous, _Risk.SURE if takes else outer.risk if passes else _Risk.NONE)
