"""Writing bash in which any text stays text."""

import base64
import io
import re
import shlex
import tarfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from vrepro.text import printable


def quote(text: str) -> str:
    """Control characters are spelled out, so that showing the script cannot steer a terminal."""
    if not re.search(r"[\x00-\x1f\x7f]", text):
        return shlex.quote(text)
    return "$'" + re.sub(r"[\x00-\x1f\x7f'\\]", lambda match: f"\\x{ord(match[0]):02x}", text) + "'"


def command(words: Iterable[str]) -> str:
    """One flag to a line."""
    return "".join(
        ("" if not index else " \\\n  " if word.startswith("--") else " ") + quote(word)
        for index, word in enumerate(words)
    )


def comment(text: str) -> str:
    return "\n".join(f"# {printable(line)}".rstrip() for line in text.splitlines())


def write_file(path: str, text: str) -> str:
    end = "END_OF_FILE"
    while end in text:
        end += "_"
    folder = f"mkdir -p {quote(str(Path(path).parent))}\n" if "/" in path else ""
    return f"{folder}cat >{quote(path)} <<'{end}'\n{text.removesuffix(chr(10))}\n{end}"


def unpack_files(files: Mapping[str, Path]) -> str:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for name, path in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = path.stat().st_size
            with path.open("rb") as content:
                tar.addfile(entry, content)
    encoded = base64.encodebytes(archive.getvalue()).decode()
    return f"base64 -d <<'END_OF_ARCHIVE' | tar -xzmf -\n{encoded}END_OF_ARCHIVE"
