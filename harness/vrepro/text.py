"""Text files as people save them, and help with words as people type them."""

import difflib
import json
import re
import statistics
from collections.abc import Iterable
from pathlib import Path

from vrepro.errors import InputError

# Control characters, and the marks that reorder text on a screen.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def encoding_of(data: bytes) -> str:
    """Which of UTF-8, UTF-16 and UTF-32 the start of `data` is in."""
    # The library looks at four bytes, which may hold a stray NUL or a character beyond Latin-1.
    fours = (data[at : at + 4] for at in range(0, min(len(data), 512), 4))
    guesses = [json.detect_encoding(four) if any(four) else "utf-8" for four in fours] or ["utf-8"]
    has_byte_order_mark = guesses[0] in ("utf-8-sig", "utf-16", "utf-32")
    return guesses[0] if has_byte_order_mark else statistics.mode(guesses)


def decode_text(data: bytes) -> str:
    """Decode UTF-8, UTF-16 or Windows-1252, with line ends as `\\n` and no byte-order mark."""
    encoding = encoding_of(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.decode("cp1252" if "utf-8" in encoding else encoding, errors="replace")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, limit_mb: int) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(limit_mb * 1_000_000 + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot read it: {error.strerror}") from error
    if len(data) > limit_mb * 1_000_000:
        raise InputError(f"{path}: the file is over the limit of {limit_mb} MB; is it the right one?")
    return decode_text(data)


def printable(text: str) -> str:
    """Text that cannot steer a terminal."""
    return _UNPRINTABLE.sub("", text)


def suggestion(word: str, choices: Iterable[str]) -> str:
    """The end of an error message: the nearest choice, or else all of them."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower()[:200], by_lowercase, n=1)
    if nearest:
        return f"did you mean '{by_lowercase[nearest[0]]}'?"
    return "choose from: " + (", ".join(by_lowercase.values()) or "(there are none)")
