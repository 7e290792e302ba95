"""Chunks of bytes become whole lines of bounded length, without colours or progress-bar overwrites."""

import json
import re

HEAD, TAIL = 6000, 2000  # what is kept of a long line; a crash message is often glued to its end
_LONGEST_PENDING = 256 * 1024  # a JSON record may hold a whole traceback in one line

_USUAL_COLOURS = 8
_COLOUR = re.compile(rb"\x1b\[[\d;]{0,20}m")
_ESCAPE = re.compile(
    rb"\x1b(?:\[[0-?]{0,40}[ -/]?[@-~]|[\]_][^\x07\x1b\n]{0,512}(?:\x07|\x1b\\)|[()][A-Z0-9])"
)
# Colours whose escape byte was dropped or spelled out by a browser, syslog or `cat -v`.
_ORPHANED_COLOUR = re.compile(rb"\[\d{1,2}(?:;\d{1,3}){0,4}m")
_COLOUR_RESET = re.compile(rb"\[0(?:;0)?m")
_SPELLED_ESCAPES = (b"#033[", b"^[[", "␛[".encode(), "\ufffd[".encode(), b"\\x1b[", b"\\033[")
_CRI = re.compile(rb"(\S{20,40} (std(?:out|err)) )([PF]) ")
_CRI_PARTIAL = re.compile(rb"P (?<=[tr] P )")
_MESSAGE_KEYS = ("log", "MESSAGE", "message", "msg", "textPayload", "line")


class LineSplitter:
    def __init__(self) -> None:
        self._pending = b""
        self._partial: dict[bytes, bytes] = {}  # Kubernetes splits long lines; their starts, by stream

    def block(self, chunk: bytes) -> bytes:
        """The lines that this chunk completes, each ending in a newline."""
        data = self._pending + chunk
        # A last CR may be half of a CRLF, so it waits for the next chunk.
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
        block, self._pending = data[:end], data[end:]
        if len(self._pending) > _LONGEST_PENDING:
            self._pending = clip(self._pending)
        if self._partial or _CRI_PARTIAL.search(block):
            block = self._join_partial(block)
        return clean(block)

    def rest(self) -> bytes:
        """What has no newline yet. It stays pending."""
        return clean(b"".join(line + b"\n" for line in (*self._partial.values(), self._pending) if line))

    def _join_partial(self, block: bytes) -> bytes:
        whole = []
        for line in block.removesuffix(b"\n").split(b"\n") if block else ():
            if record := _CRI.match(line):
                start = self._partial.pop(record[2], record[1] + b"F ")
                line = start + line[record.end() :]
                if record[3] == b"P":
                    self._partial[record[2]] = clip(line.removesuffix(b"\r"))
                    continue
            whole.append(line + b"\n")
        return b"".join(whole)


def clip(line: bytes) -> bytes:
    return line if len(line) <= HEAD + TAIL + 5 else line[:HEAD] + b" ... " + line[-TAIL:]


def clean(block: bytes) -> bytes:
    if b"\x1b" in block:
        # A log uses a handful of colours, and replacing one by value is much faster than by pattern.
        for _ in range(_USUAL_COLOURS):
            if not (colour := _COLOUR.search(block)):
                break
            block = block.replace(colour[0], b"")
        block = _ESCAPE.sub(b"", block) if b"\x1b" in block else block
    if _COLOUR_RESET.search(block) and not block.startswith(b"{"):
        for spelled in _SPELLED_ESCAPES:
            block = block.replace(spelled, b"[")
        block = _ORPHANED_COLOUR.sub(b"", block)
    if b"\r" in block:
        block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if b"\xc2" in block:
        block = block.replace("\u00a0".encode(), b" ")
    return block.replace(b"\0", b"")


def unpack_record(line: bytes) -> bytes | None:
    """The text inside a JSON log record (Docker, journald, a JSON formatter); None for any other line."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if not isinstance(record, dict):
        return None
    message = next((record[key] for key in _MESSAGE_KEYS if key in record), None)
    if isinstance(message, list) and all(isinstance(byte, int) and 0 <= byte < 256 for byte in message):
        message = bytes(message).decode(errors="replace")  # journald's form for text with escape codes
    if not isinstance(message, str):
        return None
    lines = message.removesuffix("\n").split("\n")
    if isinstance(trace := record.get("exc_info"), str):
        lines += trace.split("\n")
    # A formatter's record has lost vLLM's header, and with it the level.
    level = record.get("levelname")
    header = f"{level} 01-01 00:00:00 [json.py:0] " if isinstance(level, str) else ""
    return clean("".join(f"{header[:48]}{text}\n" for text in lines).encode(errors="replace"))
