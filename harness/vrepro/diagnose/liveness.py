"""Signs of life, of waiting and of an orderly stop. Positions are line numbers; 0 is never."""

import re
from functools import lru_cache

_EVENTS = [
    (name, re.compile(pattern))
    for name, pattern in (
        ("boot", r"vLLM (?:API )?server version |[▄█▀ ]{8,60}version "),
        ("boot", r"Launching (?:vLLM \(v\S+\)|\d+ data parallel engine\(s\) in) headless "),
        ("ready", r"Application startup complete"),
        ("step", r"(?:init engine \(.{0,80}\)|Model loading|Loading weights|Graph capturing .{0,40}) took "),
        ("step", r"(?:torch\.compile|Compiling a graph .{0,80}) (?:takes|took) "),
        ("batch", r".{0,40}Processed prompts: +(\d+)%"),
        ("stop", r"\[shutdown\] (?:API server: shutdown triggered|EngineCore: trigger received)"),
        ("stop", r"Shutting down(?:$| FastAPI)|Shutdown initiated|KeyboardInterrupt\b"),
        ("stop", r"(?:Received|Got|Caught) (?:signal )?(?:SIGTERM|SIGINT|15\b)"),
        ("stop", r".{0,40}\*\*\* (?:SIGTERM received|(?:JOB|STEP) \S+ ON \S+ CANCELLED)"),
        ("wait", r"No available shared memory broadcast block found in "),
        ("lock", r".{0,120}waiting for baton release at (?:\S{0,200}/)?([\w.-]{1,200})"),
        ("build", r".{0,120}start build \[(\w{1,200})\]"),
        ("built", r".{0,120}finish build \[(\w{1,200})\]"),
    )
]
_IDLE = re.compile(rb"0\.0 tokens/s, Avg generation throughput: 0\.0 tokens/s, Running: (\d)")

# vLLM reports a wait once a minute, and its throughput every ten seconds.
_WAITS_WHILE_SERVING, _WAITS_AT_BOOT, _WAITS_WHILE_BUILDING = 2, 3, 30
_IDLE_REPORTS = 6
_MOST_BUILDS = 256


@lru_cache(maxsize=1024)
def _event(text: str) -> tuple[str, str]:
    for name, pattern in _EVENTS:
        if found := pattern.match(text):
            return name, found[1] if found.lastindex else ""
    return "", ""


class Liveness:
    def __init__(self) -> None:
        self.is_server = False
        self.serving = False
        self.batch_done = False  # an offline script has all its answers
        self.alive = 0  # the last proof that the server worked
        self.stopped = 0  # the first request to stop since the last boot
        self.lock = ""  # the AITER build lock that a rank waits for
        self._builds: set[str] = set()
        self._waits = self._idle_reports = self._last_wait = 0

    def read(self, text: str, line: int) -> bool:
        """Returns whether the text told of an event."""
        event, detail = _event(text[:400])
        if event in ("ready", "step", "batch"):
            self._progress(line)
            self.batch_done = detail == "100"
            if event == "ready":
                self.is_server = self.serving = True
        elif event == "boot":
            self.is_server, self.serving, self.stopped = True, False, 0
        elif event == "stop":
            self.stopped = self.stopped or line
        elif event == "wait":
            self._waits, self._last_wait = self._waits + 1, line
        elif event == "lock":
            self.lock = detail
        elif event == "build" and len(self._builds) < _MOST_BUILDS:
            self._builds.add(detail)
        elif event == "built":
            self._builds.discard(detail)
            self._waits, self.lock = 0, "" if detail in self.lock else self.lock
        return bool(event)

    def throughput(self, report: bytes, offset: int, line: int) -> None:
        self.serving = True
        idle = _IDLE.match(report, offset)
        if idle and idle[1] != b"0":
            self._idle_reports, self._last_wait = self._idle_reports + 1, line
        elif not idle:
            self._progress(line)

    def stall(self) -> str | None:
        """What the log ends waiting for, if it has waited too long."""
        # A stream's 200 is logged before its first token, so a reply clears no count of waits.
        if self._last_wait < self.alive:
            return None
        if self._builds:
            slow = self._waits >= _WAITS_WHILE_BUILDING
            return f"AITER's build of {min(self._builds)}" if slow else None
        if self._waits >= (_WAITS_WHILE_SERVING if self.serving or self.lock else _WAITS_AT_BOOT):
            if self.lock:
                return f"baton release at {self.lock}, an AITER build lock"
            return "a shared memory broadcast block: the workers do not answer"
        if self._idle_reports >= _IDLE_REPORTS:
            return "tokens: requests are running at zero throughput"
        return None

    def _progress(self, line: int) -> None:
        self.alive, self.lock = line, ""
        self._waits = self._idle_reports = 0
