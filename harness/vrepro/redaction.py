"""Recognise credentials, by name and by shape, and take them out of text."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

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

# Each starts with a literal, which the regex engine finds many times faster than an alternation.
_SHAPES = [
    re.compile(shape)
    for shape in (
        r"hf_(?<!\whf_)(?=[a-z]*[A-Z0-9]|[a-z]{30})[A-Za-z0-9]{16,}",
        r"sk-(?<![\w-]sk-)[\w-]{16,}",
        r"gh(?<!\wgh)[pousr]_[A-Za-z0-9]{20,}",
        r"github_pat_\w{20,}",
        r"glpat-[\w-]{16,}",
        r"xox[abprs]-[\w-]{10,}",
        r"A[KS]IA[A-Z0-9]{16}\b",
        r"eyJ(?<![\w-]eyJ)[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,}",
        r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[\w\s+/=\\]*(?:-----END [A-Z ]{0,20}PRIVATE KEY-----)?",
    )
]
_AFTER_A_LEAD = [
    re.compile(r"(://)(?!\[redacted)[^\s/@'\"]{1,512}(?=@)"),
    re.compile(r"(Bearer +)(?!tokens?\b)[\w.~+/=-]{4,}"),
    re.compile(r"(Basic +)(?=[A-Za-z]*[0-9+/=])[A-Za-z0-9+/=]{12,}"),
    re.compile(r"(Signature=)[\w%+/=~-]{16,}"),
]
_NAME_ENDINGS = [
    re.compile(word + rb"(?=\\?[\"']?[=: ])")
    for word in (b"token", b"key", b"secret", b"passw(?:or)?d", b"passphrase", b"credentials?", b"_pat")
]
_NAME = re.compile(r"[\w-]+")
_VALUE = re.compile(
    r"""(?P<link>\\?["']?[ ]?[=:][ ]?|[ ]+)
        (?:\[(?P<list>\\?["'][^\]\n]{1,1024})\]
          |\\?"(?P<double>[^"\\\n]{1,1024})|'(?P<single>[^'\n]{1,1024})|(?P<bare>[^\s"',;&)}\\]{1,4096}))""",
    re.VERBOSE,
)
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


def redact(text: str, known: Iterable[str] = ()) -> str:
    """Replace the known values, and whatever looks like a credential, with a marker."""
    for value in sorted(known, key=len, reverse=True):
        if len(value) >= SHORTEST_KNOWN:
            text = text.replace(value, REDACTED)
    for shape in _SHAPES:
        text = shape.sub(REDACTED, text)
    for lead in _AFTER_A_LEAD:
        text = lead.sub(rf"\1{REDACTED}", text)
    pieces, done = [], 0
    for start, end in sorted(_named_values(text)):
        if start >= done:
            pieces += [text[done:start], REDACTED]
        done = max(done, end)
    return "".join([*pieces, text[done:]])


def _named_values(text: str) -> Iterator[tuple[int, int]]:
    """The spans of the values in `HF_TOKEN=x`, `--api-key x` and `'api_key': ['x']`."""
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
            if is_prose or (link.isspace() and not name.startswith("--")):
                continue
            if not _NOT_A_VALUE.match(value[value.lastgroup]):
                covered = value.end()
                yield value.span(value.lastgroup)
