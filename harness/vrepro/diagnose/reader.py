"""Read a log as it is written, in bounded memory."""

import copy

from vrepro.diagnose import skim, verdict
from vrepro.diagnose.lines import HEAD, LineSplitter, clip, unpack_record
from vrepro.diagnose.model import Diagnosis
from vrepro.diagnose.prefixes import Layout, Prefixes
from vrepro.diagnose.scan import LogScan
from vrepro.redaction import redact
from vrepro.text import printable

BLOCK = 128 * 1024  # small enough to stay in the processor's cache over several passes
_LONGEST_REMEMBERED = 600
_MOST_REMEMBERED = 30_000


class LogReader:
    """Feed it UTF-8 in chunks of any size; ask for a diagnosis at any time."""

    def __init__(self) -> None:
        self._splitter = LineSplitter()
        self._prefixes = Prefixes()
        self._scan = LogScan()
        self._classes: dict[bytes, skim.LineClass] = {}
        self._layouts: dict[bytes, Layout] = {}
        self._last_block = b""

    def feed(self, chunk: bytes) -> None:
        for start in range(0, len(chunk), BLOCK):
            if block := self._splitter.block(chunk[start : start + BLOCK]):
                self._read(block, self._scan)
                self._last_block = block if block.strip() else self._last_block

    def note_serving(self) -> None:
        """A headless node logs no sign that its server is up."""
        liveness = self._scan.liveness
        liveness.is_server, liveness.serving, liveness.alive = True, True, self._scan.line

    @property
    def fatal(self) -> bool:
        """Whether the log proves that the server is dead or dying. The cause may still be on its way."""
        return self._scan.fatal

    def scan(self) -> LogScan:
        """What has been collected so far, as if the log ended here."""
        scan = copy.deepcopy(self._scan)  # finishing must not disturb what is still being written
        self._read(self._splitter.rest(), scan)
        scan.finish()
        return scan

    def diagnosis(self, failed: bool = False) -> Diagnosis:
        """What the log shows so far. With `failed`, doubtful evidence counts: something did go wrong."""
        scan = self.scan()
        cause = verdict.first_cause(scan, failed)
        if cause is None and failed and not scan.liveness.is_server:
            line = clip((self._last_block + self._splitter.rest()).rstrip().rpartition(b"\n")[2])
            layout = self._prefixes.layout(line)
            if layout.level in ("", "E", "C"):
                cause = verdict.last_words(line[layout.text :].decode(errors="replace"))
        unplaced = [] if cause else [redact(printable(line)) for line in scan.error_lines.last()]
        return Diagnosis(cause, scan.facts(), unplaced)

    def _read(self, block: bytes, scan: LogScan, unpacked: bool = False) -> None:
        # The hot loop: it runs once for every line of a gigabyte.
        classes, liveness, workers = self._classes, scan.liveness, scan.ranks.writers
        lines = block.split(b"\n")
        lines.pop()
        for line, shape in zip(lines, block.translate(skim.SHAPE).split(b"\n"), strict=False):
            role, offset, worker = classes.get(shape) or self._classify(line, shape)
            scan.line += 1
            if worker and line[worker] not in workers:
                scan.ranks.meet(line[worker])
            if role == skim.CHATTER:
                if scan.line <= scan.doubt_until:
                    writer, _, level, _ = self._layouts.get(shape) or self._layout(line[:HEAD], shape)
                    scan.carry_on(line[writer], level)
            elif role == skim.REPLY:
                scan.reply(line[offset : offset + 1])
            elif role == skim.THROUGHPUT:
                liveness.throughput(line, offset, scan.line)
            elif role == skim.NOTABLE or scan.line <= scan.attentive_until:
                if line[:1] == b"{" and not unpacked and (inner := unpack_record(line)) is not None:
                    scan.line -= 1
                    self._read(inner, scan, unpacked=True)
                    continue
                if len(line) > HEAD:
                    line = clip(line)
                writer, origin, level, start = self._layouts.get(shape) or self._layout(line, shape)
                text = line[start:].decode("utf-8", "replace").rstrip()
                if level not in ("I", "W", "D"):
                    scan.read(line[writer], line[origin], level, text, role == skim.NOTABLE)
                elif not scan.read_calm(line[writer], level, text) and shape in classes:
                    classes[shape] = skim.LineClass(skim.CHATTER, 0, worker)

    def _classify(self, line: bytes, shape: bytes) -> skim.LineClass:
        if skim.quotes_a_request(line):  # each is unique, so remembering it would only push others out
            return skim.QUOTATION
        line_class = skim.classify(line if line[:1] == b"{" else clip(line))
        if line[:1] == b"{" and b'\\"POST ' in line:  # its quotes are escaped until it is unpacked
            line_class = line_class._replace(role=skim.NOTABLE)
        if len(shape) <= _LONGEST_REMEMBERED:
            if len(self._classes) >= _MOST_REMEMBERED:
                self._classes.clear()
            self._classes[shape] = line_class
        return line_class

    def _layout(self, line: bytes, shape: bytes) -> Layout:
        layout = self._prefixes.layout(line)
        if b"Traceback (" in line and self._prefixes.learn(line, layout):
            self._layouts.clear()
            layout = self._prefixes.layout(line)
        if len(shape) <= _LONGEST_REMEMBERED:
            if len(self._layouts) >= _MOST_REMEMBERED:
                self._layouts.clear()
            self._layouts[shape] = layout
        return layout
