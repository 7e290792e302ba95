"""Recognise credentials, by name and by shape, and take them out of text."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any
from urllib.parse import quote

REDACTED = "[redacted]"
SHORTEST_KNOWN = 4  # replacing a shorter value would shred the text and give the value away

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_WORDS = {"password", "passwd", "passphrase", "secret", "credential", "credentials", "authorization"}
_SECRET_ENDINGS = ("apikey", "apikeys", "accesskey", "secretkey", "authtoken", "apitoken", "password")
_POINTERS = {"path", "file", "dir", "name", "url"}  # HF_TOKEN_PATH says where a secret is, not what
_SWITCHES = {"allow", "enable", "disable", "no", "use"}  # --allow-credentials holds none
_MODEL_TOKENS = {"per", "eos", "bos", "pad", "unk", "mask", "sep", "cls", "stop", "start", "end", "first"}
_MODEL_TOKENS |= {"last", "next", "max", "min", "num", "image", "video", "audio", "special", "implicit"}
_PLAIN_KEYS = {"cache", "dispatch", "sort", "hash", "public", "input", "output", "prompt", "config", "quant"}


def _word_start(start: str, inside: str) -> str:
    """`start`, unless it follows a character `inside` a word. The n of an escaped line end is none."""
    return rf"{start}(?:(?<!{inside}{start})|(?<=\\[nrt]{start})|(?<=\\x\w\w{start}))"


# Each starts with a literal, which the regex engine finds many times faster than an alternation.
_SHAPES = [
    re.compile(shape)
    for shape in (
        _word_start("hf_", r"\w") + r"(?=[a-z]*[A-Z0-9]|[a-z]{30})[A-Za-z0-9]{16,}",
        _word_start("sk-", r"[\w-]") + r"[\w-]{16,}",
        _word_start("gh", r"\w") + r"[pousr]_[A-Za-z0-9]{20,}",
        r"github_pat_\w{20,}",
        r"glpat-[\w-]{16,}",
        r"xox[abprs]-[\w-]{10,}",
        r"A[KS]IA[A-Z0-9]{16}\b",
        _word_start("eyJ", r"[\w-]") + r"[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,}",
        r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[\w\s+/=\\]*(?:-----END [A-Z ]{0,20}PRIVATE KEY-----)?",
    )
]
_AFTER_A_LEAD = [
    re.compile(r"(://)(?!\[redacted)[^\s/@'\"]{1,512}(?=@)"),
    re.compile(r"(Bearer +)(?!tokens?\b)[\w.~+/=-]{4,}"),
    re.compile(r"(Basic +)(?=[A-Za-z]*[0-9+/=])[A-Za-z0-9+/=]{12,}"),
    re.compile(
        r"""((?:uthorization|UTHORIZATION)\\*["']?\]?[ ]?[=:,][ ]?b?\\*["']?[A-Za-z][\w-]{1,20} +)"""
        r"(?=[a-z]*[A-Z\d]|[a-z]{16})[\w.~+/=:-]{6,}"
    ),
    re.compile(r"(Signature=)[\w%+/=~-]{16,}"),
]
_NAME_ENDINGS = [
    re.compile(word + rb"(?=\\*[\"']?[=: ,\]])")
    for word in (b"token", b"key", b"secret", b"passw(?:or)?d", b"passphrase", b"credentials?", b"_pat")
]
_NAME = re.compile(r"[\w-]+")
_VALUE = re.compile(
    r"""(?P<link>\\*["']?\]?(?::[ ]?str(?=[ ]?=))?[ ]?[=:][ ]?|[ ]+|\\*["'],[ ]?(?=\\*["']))
        (?:\[(?P<list>\\*["'][^\]\n]{1,1024})\]
          |b?\\*"(?P<double>[^"\\\n]{1,1024})|b?\\*'(?P<single>[^'\n]{0,1023}[^'\\\n])
          |(?P<bare>[^\s"',;&)}\\]{1,4096}))""",
    re.VERBOSE,
)
# pytest shortens a long value to its two ends.
_SHORTENED = re.compile(r"\.\.\.(?=\w)")
_SHORTEST_END = 6
_GENERATED = re.compile(r"(?![\w.]+[(\[]|\w+(\.\w+)+$)(?=.*\d)(?=.*[A-Za-z])\S{8,}")
_NOT_A_VALUE = re.compile(r"(?:none|null|true|false|\*+)$|[$<\[=]|--", re.IGNORECASE)


@lru_cache(maxsize=1024)
def is_secret_name(name: str) -> bool:
    """Whether a variable or flag of this name holds a credential."""
    words = [word.lower() for word in _WORDS.findall(name)]
    if not words or words[-1] in _POINTERS or words[0] in _SWITCHES:
        return False
    if _SECRET_WORDS.intersection(words) or "".join(words).endswith(_SECRET_ENDINGS):
        return True
    last, before = words[-1], set(words[:-1])
    if last == "token":
        return not before & _MODEL_TOKENS
    if last == "key":
        return bool(before) and not before & _PLAIN_KEYS
    if last in ("pat", "pass"):
        return name.isupper() and len(words) == 2
    return words[-3:] == ["access", "key", "id"]


@lru_cache(maxsize=256)
def _spellings(value: str) -> set[str]:
    """As Python, pytest, JSON and URLs escape it, once or twice."""
    spellings = {value}
    for _ in range(2):
        for one in list(spellings):
            spellings |= {repr(one)[1:-1], repr(f'"{one}')[2:-1], ascii(one)[1:-1], json.dumps(one)[1:-1]}
    quoted = {quote(value, safe=safe, errors="replace") for safe in ("", "/")}
    return spellings | quoted | {repr(value.encode(errors="replace"))[2:-1]}


def _without_known(text: str, known: Iterable[str]) -> str:
    spellings = {one for value in known if len(value) >= SHORTEST_KNOWN for one in _spellings(value)}
    for value in sorted(spellings, key=len, reverse=True):
        text = text.replace(value, REDACTED)
    for value in spellings if _SHORTENED.search(text) else ():
        for size in range(min(len(value), 120), _SHORTEST_END - 1, -1):
            text = text.replace(f"{value[:size]}...", f"{REDACTED}...")
            text = text.replace(f"...{value[-size:]}", f"...{REDACTED}")
    return text


def redact(text: str, known: Iterable[str] = ()) -> str:
    """Replace the known values, and whatever looks like a credential, with a marker."""
    text = _without_known(text, known)
    for shape in _SHAPES:
        text = shape.sub(REDACTED, text)
    for lead in _AFTER_A_LEAD:
        text = lead.sub(rf"\1{REDACTED}", text)
    pieces, done = [], 0
    for start, end in sorted(value.span(value.lastgroup or 0) for _, value in _named_values(text)):
        if start >= done:
            pieces += [text[done:start], REDACTED]
        done = max(done, end)
    return "".join([*pieces, text[done:]])


def redact_within(value: Any, known: Iterable[str] = ()) -> Any:
    """`redact` for each string of a JSON value."""
    if isinstance(value, dict):
        return {key: redact_within(item, known) for key, item in value.items()}
    if isinstance(value, list):
        return [redact_within(item, known) for item in value]
    return redact(value, known) if isinstance(value, str) else value


def _is_certain(name: str, value: re.Match[str]) -> bool:
    """Whether the name alone tells. `weight_key`, a `"token"` in JSON and unquoted code say too little."""
    if name.startswith("--"):
        return True
    link = value["link"]
    is_literal = value.lastgroup != "bare" or (name.isupper() and link == "=")
    is_any_key = name.lower().endswith("key") and not re.search("(?i)(api|access|secret).?key$", name)
    return is_literal and not is_any_key and "," not in link and (name != "token" or "=" in link)


def secrets_in(text: str) -> set[str]:
    """The credentials that a script, a data file or a report holds, to be masked wherever else they stand.

    It is stricter than `redact`, since code that gives a variable a secret's name must still run.
    """
    found = {match[0] for shape in _SHAPES for match in shape.finditer(text)}
    led = (match[0].removeprefix(match[1]) for lead in _AFTER_A_LEAD for match in lead.finditer(text))
    found |= {value for value in led if _GENERATED.fullmatch(value) or len(value) >= 16}
    for name, match in _named_values(text):
        whole = match[match.lastgroup or 0]
        values = re.findall(r"""[^\s\\'",]+""", whole) if match.lastgroup == "list" else [whole.rstrip("`")]
        found |= set(filter(_GENERATED.fullmatch, values))
        if _is_certain(name, match):
            found |= {value for value in values if len(value) >= 6 and "{" not in value}
    return found


def _named_values(text: str) -> Iterator[tuple[str, re.Match[str]]]:
    """The names and values in `HF_TOKEN=x`, `--api-key x`, `'--api-key', 'x'` and `'api_key': ['x']`."""
    lowered = text.encode("ascii", "replace").lower()  # one byte a character, so offsets agree
    for ending in _NAME_ENDINGS:
        covered = 0
        for found in ending.finditer(lowered):
            backwards = _NAME.match(text[max(0, found.end() - 64) : found.end()][::-1])
            name = backwards[0][::-1] if backwards else ""
            if found.end() < covered or not is_secret_name(name):
                continue
            value = _VALUE.match(text, found.end())
            if not value or not value.lastgroup:
                continue
            link = value["link"]
            is_prose = link[0] == ":" and name.lower() == "token"  # "unexpected token: x"
            is_listed = "," in link and not (name.isupper() and _GENERATED.fullmatch(value[value.lastgroup]))
            if (is_prose and "=" not in link) or (
                (link.isspace() or is_listed) and not name.startswith("--")
            ):
                continue
            if not _NOT_A_VALUE.match(value[value.lastgroup]):
                covered = value.end()
                yield name, value
