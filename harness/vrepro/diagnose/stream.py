"""Read a log as it was saved: compressed or not, in UTF-8, UTF-16 or UTF-32."""

import bz2
import codecs
import gzip
import io
import itertools
import lzma
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

from vrepro.diagnose.model import Diagnosis
from vrepro.diagnose.reader import BLOCK, LogReader
from vrepro.text import encoding_of

_SNIFFED = 512
_COMPRESSED: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"BZh91AY": bz2.open,
    b"\xfd7zXZ\x00": lzma.open,
}
_ARCHIVES = {b"PK\x03\x04": "a zip archive", b"\x28\xb5\x2f\xfd": "compressed with zstd"}


class UnreadableLog(ValueError):
    """The bytes are in a container that cannot be opened. The message says what to do."""


def diagnose_bytes(data: bytes, failed: bool = False) -> Diagnosis:
    return diagnose_stream(io.BytesIO(data), failed)


def diagnose_stream(binary_file: IO[bytes], failed: bool = False) -> Diagnosis:
    """Diagnose a whole log in bounded memory. The file need not be seekable."""
    reader = LogReader()
    for chunk in _as_utf8(_decompressed(binary_file)):
        reader.feed(chunk)
    return reader.diagnosis(failed)


class _Rewound:
    """A stream with the bytes that were sniffed put back in front."""

    def __init__(self, head: bytes, rest: IO[bytes]) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def read(self, size: int) -> bytes:
        return self._head.read(size) or self._rest.read(size)


def _decompressed(file: IO[bytes]) -> Iterator[bytes]:
    head = b""
    while len(head) < _SNIFFED and (more := file.read(_SNIFFED)):
        head += more
    for magic, what in _ARCHIVES.items():
        if head.startswith(magic):
            raise UnreadableLog(f"it is {what}; unpack it and give the log itself")
    opener = next((opener for magic, opener in _COMPRESSED.items() if head.startswith(magic)), None)
    if opener is None:
        yield head
        yield from iter(lambda: file.read(BLOCK), b"")
        return
    with opener(_Rewound(head, file)) as unpacked:
        try:
            yield from iter(lambda: unpacked.read1(BLOCK), b"")
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            # Half a log would pass for a healthy one.
            raise UnreadableLog(
                f"its compressed data is damaged or cut short ({error}); "
                "fetch it again, or pipe in what `zcat` can recover"
            ) from error


def _as_utf8(chunks: Iterator[bytes]) -> Iterator[bytes]:
    head = next(chunks, b"")
    encoding = encoding_of(head)
    if "utf-8" in encoding:
        yield head.removeprefix(codecs.BOM_UTF8)
        yield from chunks
        return
    decoder = codecs.getincrementaldecoder(encoding)("replace")
    for chunk in itertools.chain([head], chunks):
        yield decoder.decode(chunk).encode()
