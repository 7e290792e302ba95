"""Collect what might matter from a log's lines. Weighing it is left until a diagnosis is asked for."""

import re
from collections import Counter
from dataclasses import dataclass, field

from vrepro.diagnose.facts import FactSheet
from vrepro.diagnose.launches import KernelLaunches
from vrepro.diagnose.line_patterns import LineMatch, match_line, match_note
from vrepro.diagnose.liveness import Liveness
from vrepro.diagnose.model import Facts
from vrepro.diagnose.patterns import ILLEGAL_ACCESS
from vrepro.diagnose.pytest_output import PytestOutput
from vrepro.diagnose.ranks import Ranks
from vrepro.diagnose.severity import Severity, severity
from vrepro.diagnose.tracebacks import FRAME, Traceback
from vrepro.diagnose.unplaced import ErrorLines

_PATIENCE = 400  # lines for which a silent writer's traceback stays open
_MESSAGE_PATIENCE = 100  # the same once its exception has been read
_MOST_OPEN = 128
_MOST_OF_A_SORT = 24
_MOST_WRITERS = 512
_MOST_CRASH_FRAMES = 40

_NUMBERS = re.compile(r"\d+")
_RANK_IN_TEXT = re.compile(r"(?:\bRank |VllmWorker-|Proc rank=)(\d{1,5})")
_RANK_STATED = re.compile(r"world_size=\d+ rank=(\d{1,5}) ")
_REPEATED = re.compile(r" ?\[repeated (\d{1,6})x across cluster\].*")  # Ray folds equal lines into one
_SHELL_TRACE = re.compile(r"\++ \w|\$ ")
_CRASH_STACK = re.compile(r"Current thread 0x|Stack \(most recent call first\)|Segfault encountered")

Stream = tuple[bytes, bytes]


@dataclass
class Occurrence:
    """One thing that the log says, however many ranks say it."""

    what: Traceback | LineMatch
    severity: Severity
    line: int
    serving: bool  # whether the server was up by then
    after_stop: bool
    writers: set[bytes] = field(default_factory=set)
    count: int = 0


class LogScan:
    def __init__(self) -> None:
        self.line = 0
        self.attentive_until = 0  # up to this line even dull ones are read: they may continue a traceback
        self.doubt_until = 0  # up to this line, routine logging is watched for who carries on
        self.fatal = False
        self.alive_before_fatal = 0  # streams may still be answered 200 while the server dies
        self.liveness = Liveness()
        self.ranks = Ranks()
        self.occurrences: dict[
            object, dict[object, Occurrence]
        ] = {}  # by sort, so that no flood evicts another
        self.notes: dict[str, tuple[int, str]] = {}  # details printed apart from their failure
        self.crash_stack: list[str] = []
        self.launches = KernelLaunches()
        self.tests = PytestOutput()
        self.error_lines = ErrorLines()
        self._carried_on: dict[bytes, int] = {}  # each writer's last INFO line; under b"", anyone's
        self._sheet = FactSheet()
        self._open: dict[Stream, Traceback] = {}
        self._said: dict[Stream, tuple[int, str]] = {}
        self._unanswered: Traceback | None = None  # of a request whose status is still to come
        self._crash_until = 0
        self._driver_faults: Counter[bytes] = Counter()
        self._runtime_faults: set[bytes] = set()

    def read(self, writer: bytes, origin: bytes, level: str, text: str, notable: bool) -> None:
        """Read a line that was logged as an error, or bypassed the logger."""
        stream = (writer, origin)
        repeats = 1
        if "x across cluster]" in text and (folded := _REPEATED.search(text)):
            text, repeats = text[: folded.start()], int(folded[1])
        traceback = self._open.get(stream)
        if not self.fatal and not self.liveness.stopped and (notable or level):
            self.error_lines.read(level, text)
        if traceback and not traceback.chain[-1].name and text[traceback.indent :][:2] == "  ":
            traceback.add(text)  # the common case by far: a frame or its source
            traceback.last_line = self.line
            self.attentive_until = self.line + _PATIENCE
            return
        if self.line <= self._crash_until and not level and (frame := FRAME.search(text)):
            self._crash_until = self.line + 3 if len(self.crash_stack) < _MOST_CRASH_FRAMES else self.line + 2
            self.crash_stack[_MOST_CRASH_FRAMES:] = []
            self.crash_stack.append(f"  {frame[0]}")
            return
        if found := match_line(level, text) if notable else None:
            self._record_line(found, writer, repeats)
        if notable and not level:
            self._read_bare(text)
        if not (found and found.row.interrupts):
            self._assemble(stream, text)
        if not level:
            self.tests.read(text, self.line)
            if self.tests.in_section:
                self.attentive_until = self.line + _PATIENCE

    def read_calm(self, writer: bytes, level: str, text: str) -> bool:
        """Read a line that was logged below ERROR. Returns whether it meant anything."""
        self.carry_on(writer, level)
        if self._sheet.read(level, text) | self.liveness.read(text, self.line):
            return True
        if stated := _RANK_STATED.match(text):
            self.ranks.meet(writer, int(stated[1]))
            return True
        if found := match_line(level, text) if level == "W" else None:
            self._record_line(found, writer, 1)
        return bool(found)

    def reply(self, status_class: bytes) -> None:
        if status_class == b"2":
            self.liveness.alive, self.liveness.serving = self.line, True
            return
        for stream, traceback in list(self._open.items()):
            if traceback.chain[-1].name and severity(traceback) is Severity.REQUEST:
                self._close(stream)
        if self._unanswered and status_class == b"5" and self.line - self._unanswered.last_line < _PATIENCE:
            self._record_traceback(self._unanswered, Severity.FAILED_REQUEST)
        self._unanswered = None

    def carry_on(self, writer: bytes, level: str) -> None:
        if level == "I" and not self.fatal and len(self._carried_on) < _MOST_WRITERS:
            self._carried_on[writer] = self._carried_on[b""] = self.line

    def outlived(self, occurrence: Occurrence) -> bool:
        """Whether those who reported it went on with their work."""
        return all(self._carried_on.get(writer, 0) > occurrence.line for writer in occurrence.writers)

    def finish(self) -> None:
        for stream in list(self._open):
            self._close(stream)
        if self._unanswered:
            self._record_traceback(self._unanswered, Severity.REQUEST)

    def tracebacks(self) -> list[Traceback]:
        """In the log's order."""
        seen = (occurrence.what for sort in self.occurrences.values() for occurrence in sort.values())
        return sorted((what for what in seen if isinstance(what, Traceback)), key=lambda what: what.line)

    def facts(self) -> Facts:
        facts = self._sheet.facts()
        facts.process_ranks = self.ranks.by_pid()
        # The runtime repeats one fault at every later call, so its reports count once a process.
        faults = self._driver_faults or Counter(self._runtime_faults)
        ranks = self.ranks.of(list(faults))
        if not self._driver_faults and any(rank is not None for rank in ranks):
            faults = Counter({b"rank%d" % rank: 1 for rank in ranks if rank is not None})
            ranks = self.ranks.of(list(faults))
        by_rank: Counter[str] = Counter()
        for rank, count in zip(ranks, faults.values(), strict=True):
            by_rank["unknown" if rank is None else str(rank)] += count
        facts.memory_faults, facts.memory_faults_by_rank = by_rank.total(), dict(sorted(by_rank.items()))
        return facts

    def _read_bare(self, text: str) -> None:
        self.liveness.read(text, self.line)
        self._sheet.read("", text)
        if not self.fatal:
            self.launches.read(text)
        if note := match_note(text):
            name, value = note
            if name not in self.notes or (self.notes[name][0] < self.liveness.alive and not self.fatal):
                self.notes[name] = (self.line, value)
        if not self.crash_stack and _CRASH_STACK.search(text):
            self._crash_until = self.attentive_until = self.line + 20

    def _assemble(self, stream: Stream, text: str) -> None:
        headline = ""
        if traceback := self._open.get(stream):
            was_named = bool(traceback.chain[-1].name)
            patience = _MESSAGE_PATIENCE if was_named else _PATIENCE
            said_at = self._said.get(stream, (0, ""))[0]
            # With no prefix, only adjacent lines belong to the traceback.
            adrift = not stream[0] and said_at < self.line - 1
            if was_named and not stream[1] and (adrift or _SHELL_TRACE.match(text, traceback.indent)):
                traceback.sealed = True
            if self.line - traceback.last_line <= patience and traceback.add(text):
                if not was_named or not traceback.chain[-1].name:
                    self._touch(traceback)
                self._said[stream] = (self.line, text[:300] if was_named else "")
                return
            self._close(stream)
        if (said := self._said.get(stream)) and self.line - said[0] <= _MESSAGE_PATIENCE:
            headline = said[1]
        if traceback := Traceback.starting_with(text, *stream, headline, self.line):
            if len(self._open) >= _MOST_OPEN:
                self._close(next(iter(self._open)))
            self._open[stream] = traceback
            self._touch(traceback)
        if len(self._said) >= _MOST_WRITERS:
            self._said.clear()
        self._said[stream] = (self.line, "" if traceback else text[:300])

    def _touch(self, traceback: Traceback) -> None:
        traceback.last_line = self.line
        self.attentive_until = self.line + _PATIENCE
        if traceback.chain[-1].name:
            traceback.serving = self.liveness.serving
            traceback.after_stop = 0 < self.liveness.stopped < traceback.line
            self._heed(severity(traceback))

    def _heed(self, harm: Severity) -> None:
        stopping = self.liveness.stopped and self.liveness.serving  # an orderly stop is noisy too
        if harm is Severity.DOUBTFUL:
            self.doubt_until = self.line + _PATIENCE
        elif harm is Severity.FATAL and not self.fatal and not stopping:
            self.fatal, self.alive_before_fatal = True, self.liveness.alive

    def _close(self, stream: Stream) -> None:
        traceback = self._open.pop(stream)
        if not self._open:
            self.attentive_until = self._crash_until
        traceback.chain = [raised for raised in traceback.chain if raised.name]
        if not traceback.chain:
            return
        harm = severity(traceback)
        if harm is Severity.REQUEST:
            self._unanswered = traceback
        elif harm is not Severity.HARMLESS:
            self._record_traceback(traceback, harm)
            if len(self._runtime_faults) < _MOST_WRITERS and any(
                ILLEGAL_ACCESS.search(raised.message[0]) or raised.name.endswith("MemoryCheckError")
                for raised in traceback.chain
            ):
                self._runtime_faults.add(traceback.writer)

    def _record_traceback(self, traceback: Traceback, harm: Severity) -> None:
        first, last = traceback.chain[0], traceback.chain[-1]
        key = (first.name, last.name, _NUMBERS.sub("", last.message[0][:200]), *last.stack[-3:])
        new = Occurrence(traceback, harm, traceback.line, traceback.serving, traceback.after_stop)
        self._record(harm, key, new, traceback.writer, 1)

    def _record_line(self, found: LineMatch, writer: bytes, repeats: int) -> None:
        if rank := _RANK_IN_TEXT.search(found.text):
            # "Rank 2" counts within one process group, so a global [rank6] prefix is better.
            writer = writer if writer.startswith(b"[rank") else b"rank" + rank[1].encode()
        if found.row.logged and self.liveness.batch_done and not self.liveness.is_server:
            return  # older releases report their engine's death whenever a script ends
        harm = found.row.severity
        new = Occurrence(found, harm, self.line, self.liveness.serving, bool(self.liveness.stopped))
        self._record(found.row.pattern, _NUMBERS.sub("", found.finding.identity), new, writer, repeats)
        self._heed(harm)
        if found.finding.kind == "gpu_memory_fault":
            writer = writer if len(self._driver_faults) + len(self._runtime_faults) < _MOST_WRITERS else b""
            if found.row.counts_fault:
                self._driver_faults[writer] += repeats
            else:
                self._runtime_faults.add(writer)

    def _record(self, sort: object, key: object, new: Occurrence, writer: bytes, repeats: int) -> None:
        known = self.occurrences.setdefault(sort, {})
        key = (key, new.after_stop)
        lasting = new.severity in (Severity.FATAL, Severity.FAILED_REQUEST)
        if key in known and not lasting and known[key].line < self.liveness.alive and not self.fatal:
            del known[key]  # the server outlived it that time
        if key not in known and len(known) >= _MOST_OF_A_SORT:
            if lasting:
                return
            del known[next(iter(known))]
        occurrence = known.setdefault(key, new)
        occurrence.count += repeats
        if len(occurrence.writers) < _MOST_WRITERS:
            occurrence.writers.add(writer)
