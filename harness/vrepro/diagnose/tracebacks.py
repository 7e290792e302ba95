"""Reassemble Python tracebacks, one per writer, from interleaved lines."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

_MOST_STACK_LINES = 600
_MOST_MESSAGE_LINES = 60
_MOST_LINKS = 8
_LONGEST_LINE = 2000

_START = re.compile(r"( *)(\+ Exception Group )?Traceback \(most recent call last\):")
_GROUP_RULE = re.compile(r" *\+(?P<first>-\+)?-{16}")
FRAME = re.compile(r'\s*File "([^"]{1,400})", line \d+(?:,? in (.{1,200}))?')
# A dotted name, or a class name that no ordinary word could be taken for.
_RAISED = re.compile(
    r"((?:[A-Za-z_][\w<>]{0,60}\.){1,12}(?:_?[A-Z]\w{1,80}|\w{0,40}(?:error|Error|timeout))"
    r"|_?[A-Z]\w{0,60}[A-Z][a-z]\w{0,40}|Exception|Error|Failed)(?:\([\w.]{1,80}\))?(?::\s*(.*)|$)"
)
_LONE = re.compile(r"[\w.]{0,120}(?:Error|Exception|OutOfResources): \S")
_ONE_LINERS = ("AttributeError", "KeyError", "IndexError", "NameError", "ModuleNotFoundError")
# A Markdown fence, or a warning of Python's or of torch's C++.
_NO_MESSAGE = re.compile(r"\s*(?:```|~~~|(?:\S{1,300}:\d+: )?\w{1,60}Warning: |\[W\d{3,4} )")
_LINKS = {
    "The above exception was the direct cause of the following exception:": "cause",
    "During handling of the above exception, another exception occurred:": "context",
}
# These print the exception that they carry as part of their own message.
_CARRIER = re.compile(
    r"RayTaskError|ExceptionGroup|RemoteTraceback|Error raised in subprocess|ActorDiedError|SubprocException"
)


def _indent(start: re.Match[str]) -> int:
    """The lines of an exception group lose their margin along with their prefixes."""
    return 0 if start[2] else len(start[1])


class Frame(NamedTuple):
    file: str
    function: str
    source: str
    line: int = 0


@dataclass
class Raised:
    """One exception of a chain."""

    link: str = ""  # how it follows the one before: "cause", "context", "carried" or "member"
    stack: list[str] = field(default_factory=list)  # as printed; parsed only if it comes to matter
    name: str = ""  # empty until the exception's own line is read
    message: list[str] = field(default_factory=list)

    def frames(self) -> list[Frame]:
        frames: list[Frame] = []
        for text in self.stack:
            if frame := FRAME.match(text):
                number = re.search(r'", line (\d{1,9})', text)
                frames.append(
                    Frame(frame[1].replace("\\", "/"), frame[2] or "", "", int(number[1]) if number else 0)
                )
            elif frames and not frames[-1].source and text.strip(" ^~"):
                frames[-1] = frames[-1]._replace(source=text.strip())
        return frames


@dataclass
class Traceback:
    writer: bytes
    origin: bytes  # the logging call; empty if it went straight to standard error
    headline: str  # what its writer said just before
    line: int
    indent: int = 0
    chain: list[Raised] = field(default_factory=lambda: [Raised()])
    last_line: int = 0
    serving: bool = False  # whether the server was up when it was printed
    after_stop: bool = False
    headless: bool = False  # frames without the opening line: cut off, or only a printed call stack
    sealed: bool = False  # its message is over, though a chained exception may still follow
    _link: str = ""

    @classmethod
    def starting_with(
        cls, text: str, writer: bytes, origin: bytes, headline: str, line: int
    ) -> "Traceback | None":
        """The traceback that this line opens: at its first line, or at any frame or its last if cut off."""
        if start := _START.match(text):
            return cls(writer, origin, headline, line, _indent(start), last_line=line)
        frame = FRAME.match(text)
        indent = 0 if frame else len(text) - len(text.lstrip(" "))
        if (frame and '", line 0,' not in text and ", in " in text) or _LONE.match(text, indent):
            traceback = cls(writer, origin, headline, line, indent, last_line=line, headless=True)
            traceback.add(text)
            return traceback
        return None

    def add(self, text: str) -> bool:
        """Take the writer's next line. Returns False if it belongs to something else."""
        current = self.chain[-1]
        if not current.name:
            if self.headless and _START.match(text):
                return False
            if current.link == "member" and _START.match(text):
                return True
            raised = None if text[self.indent : self.indent + 1] == " " else _RAISED.match(text, self.indent)
            if raised:
                current.name, current.message = raised[1], [(raised[2] or "")[:_LONGEST_LINE]]
                # With no colon it has no message, so the next line is not its own.
                self.sealed = raised[2] is None or current.name.endswith(_ONE_LINERS)
            else:
                if len(current.stack) >= _MOST_STACK_LINES:
                    del current.stack[30 : _MOST_STACK_LINES // 2]
                current.stack.append(text[:500])
            return True
        if link := _LINKS.get(text.strip()):
            self._link = link
            return True
        if rule := _GROUP_RULE.match(text):
            self.sealed = not rule["first"]
            if rule["first"] and current.name.endswith("Group") and len(self.chain) < _MOST_LINKS:
                self.chain.append(Raised("member"))
            return True
        start = _START.match(text)
        if start or FRAME.match(text):
            carried = _CARRIER.search(f"{current.name} {current.message[0]}")
            if not self._link and not carried:
                return False
            if len(self.chain) >= _MOST_LINKS:
                del self.chain[_MOST_LINKS // 2]
            self.chain.append(Raised(self._link or "carried", [] if start else [text[:500]]))
            self._link, self.indent = "", _indent(start) if start else self.indent
            return True
        if self._link and _LONE.match(text):  # an exception that was never raised has no frames
            self.chain[_MOST_LINKS - 1 :] = []
            self.chain.append(Raised(self._link))
            self._link = ""
            return self.add(text)
        if _LONE.match(text) and self.sealed:
            return False
        self.sealed = self.sealed or bool(_NO_MESSAGE.match(text))
        if self.sealed:
            return True
        if len(current.message) >= _MOST_MESSAGE_LINES:
            del current.message[_MOST_MESSAGE_LINES // 2]  # a compiler's verdict comes last
        current.message.append(text[:_LONGEST_LINE])
        return True

    def excerpt(self) -> str:
        lines = []
        for raised in self.chain[-3:]:
            stack = [text for text in raised.stack if text.strip(" ^~")]
            message = "\n".join(text[:400] for text in raised.message[:8]).strip()
            lines += ["Traceback (most recent call last):"] if stack else []
            lines += ["  ..."] if len(stack) > 12 else []
            lines += [*stack[-12:], f"{raised.name}: {message}".removesuffix(": "), ""]
        return "\n".join(lines).strip()
