"""One process tree's output: diagnosed as it comes, and stored with its head and tail."""

import re
import threading
import time
from collections import deque

from vrepro.diagnose import Diagnosis, LogReader
from vrepro.node.job.channel import Channel

SERVER_LOG = "server.log"
KEPT_AT_EACH_END = 32_000_000
_LONGEST_LINE = 1 << 20
# What a server prints while it does nothing, our own polling included.
_IDLE_LINE = re.compile(
    rb"GET /(health|metrics|v1/models)|prompt throughput: 0\.0 tokens/s, Avg generation throughput: 0\.0 "
    rb"|No available shared memory broadcast block|[Ww]aiting for |^\s*$"
)
_SETTINGS_LINE = re.compile(rb"LLM engine \(.*with config:.*|(?:[Ss]etting|[Oo]verriding) cudagraph_mode.*")
_RECOMPUTED = re.compile(rb"Recovered from KV load failure: .*?\((\d+) tokens affected")
_ITERATION = re.compile(
    rb"Iteration\(\d+\): \d+ context requests, (\d+) context tokens, (\d+) generation req"
)


class Log:
    def __init__(self, file: str, channel: Channel, kept_at_each_end: int = KEPT_AT_EACH_END) -> None:
        self.last_output = self.last_news = time.monotonic()
        self.file = file
        self._channel = channel
        self._limit = kept_at_each_end
        self._lock = threading.Lock()
        self._reader = LogReader()
        self._unfinished = b""
        self._total = 0
        self._tail: deque[bytes] = deque()
        self._tail_size = 0
        self._dropped = 0
        self._batches: list[tuple[int, int]] = []
        self._recent = b""
        self.settings_said = ""
        """The lines in which vLLM stated its configuration."""
        self.recomputed_tokens = 0

    def feed(self, chunk: bytes) -> None:
        with self._lock:
            self.last_output = time.monotonic()
            self._reader.feed(chunk)
            self._recent = (self._recent + chunk)[-4000:]
            # Whole lines only, so that a secret is never cut in two.
            text = self._unfinished + chunk
            end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
            end = len(text) if len(text) - end > _LONGEST_LINE else end
            lines, self._unfinished = text[:end], text[end:]
            if not all(map(_IDLE_LINE.search, lines.splitlines())):
                self.last_news = self.last_output
            self._batches += [(int(prompt), int(decoding)) for prompt, decoding in _ITERATION.findall(lines)]
            self.recomputed_tokens += sum(map(int, _RECOMPUTED.findall(lines)))
            if b"with config:" in lines or b"cudagraph_mode" in lines:
                said = b"\n".join([*_SETTINGS_LINE.findall(lines), b""]).decode(errors="replace")
                self.settings_said = (self.settings_said + said)[:_LONGEST_LINE]
            self._store(lines)

    def _store(self, lines: bytes) -> None:
        if self._total < self._limit:
            self._send(lines)
        else:
            self._tail.append(lines)
            self._tail_size += len(lines)
            while self._tail_size - len(self._tail[0]) >= self._limit:
                self._dropped += len(self._tail[0])
                self._tail_size -= len(self._tail.popleft())
        self._total += len(lines)

    def _send(self, lines: bytes) -> None:
        self._channel.write(self.file, lines.decode(errors="surrogateescape"))

    def close(self) -> None:
        with self._lock:
            self._store(self._unfinished)
            if self._dropped:
                self._send(b"[vrepro: %d bytes left out here]\n" % self._dropped)
            for lines in self._tail:
                self._send(lines)

    def note_serving(self) -> None:
        with self._lock:
            self._reader.note_serving()

    @property
    def fatal(self) -> bool:
        with self._lock:
            return self._reader.fatal

    @property
    def last_lines(self) -> str:
        return "\n".join(self._recent.decode(errors="replace").splitlines()[-15:])

    def diagnosis(self, *, failed: bool = False) -> Diagnosis:
        with self._lock:
            return self._reader.diagnosis(failed)

    def take_batches(self) -> list[tuple[int, int]]:
        """Prompt tokens and decoding requests of each engine step that was logged since the last call."""
        with self._lock:
            batches, self._batches = self._batches, []
        return batches
