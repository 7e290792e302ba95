"""Signs of life, of waiting and of an orderly stop. Positions are line numbers; 0 is never."""

import re

_BOOT = re.compile(r"vLLM (?:API )?server version |[▄█▀ ]{8,60}version ")
_READY = re.compile(r"Application startup complete")
_STEP = re.compile(r"(?:init engine \(.{0,80}\)|Model loading|Loading weights|Graph capturing .{0,40}) took ")
_STOP = re.compile(
    r"\[shutdown\] (?:API server: shutdown triggered|EngineCore: trigger received)|Shutting down(?:$| FastAPI)"
    r"|Shutdown initiated|KeyboardInterrupt\b|(?:Received|Got|Caught) (?:signal )?(?:SIGTERM|SIGINT|15\b)"
    r"|.{0,40}\*\*\* (?:SIGTERM received|(?:JOB|STEP) \S+ ON \S+ CANCELLED)"
)
_WAIT = re.compile(r"No available shared memory broadcast block found in ")
_BUILD = re.compile(r"(start|finish) build \[(\w{1,200})\]")
_LOCK = re.compile(r"waiting for baton release at (?:\S{0,300}/)?([\w.-]{1,200})")
_IDLE = re.compile(rb"0\.0 tokens/s, Avg generation throughput: 0\.0 tokens/s, Running: (\d)")

# vLLM reports a wait once a minute, and its throughput every ten seconds.
_WAITS_WHILE_SERVING, _WAITS_AT_BOOT, _WAITS_WHILE_BUILDING = 2, 3, 30
_IDLE_REPORTS = 6
_MOST_BUILDS = 256


class Pulse:
    def __init__(self) -> None:
        self.is_server = False
        self.serving = False
        self.alive = 0  # the last proof that the server worked
        self.stopped = 0  # the first request to stop since the last boot
        self.lock = ""  # the AITER build lock that a rank waits for
        self._builds: set[str] = set()
        self._waits = self._idle_reports = self._last_wait = 0

    def read(self, text: str, line: int) -> None:
        if _READY.match(text):
            self.is_server = self.serving = True
            self._progress(line)
        elif _STEP.match(text):
            self._progress(line)
        elif _BOOT.match(text):
            self.is_server, self.serving, self.stopped = True, False, 0
        elif _STOP.match(text):
            self.stopped = self.stopped or line
        elif _WAIT.match(text):
            self._waits, self._last_wait = self._waits + 1, line
        elif "baton" in text and (lock := _LOCK.search(text)):
            self.lock = lock[1]
        elif " build [" in text and (build := _BUILD.search(text)):
            if build[1] == "finish":
                self._builds.discard(build[2])
                self._waits = 0
                self.lock = "" if build[2] in self.lock else self.lock
            elif len(self._builds) < _MOST_BUILDS:
                self._builds.add(build[2])

    def throughput(self, report: bytes, offset: int, line: int) -> None:
        self.serving = True
        idle = _IDLE.match(report, offset)
        if idle and idle[1] != b"0":
            self._idle_reports, self._last_wait = self._idle_reports + 1, line
        elif not idle:
            self._progress(line)

    def stall(self) -> str | None:
        """What the log ends waiting for, if it has waited too long."""
        # A stream's 200 is logged before its first token, so a reply clears no count; it only has to be older.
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
