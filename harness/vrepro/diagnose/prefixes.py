"""Find, in one line, who wrote it and where the text that they wrote begins."""

import re
from typing import NamedTuple

_TIME = r"\d\d:\d\d:\d\d(?:[.,]\d{1,9})?"
_STAMP = rf"(?:\d{{4}}[-/]\d\d[-/]\d\d[T _])?{_TIME}(?:Z| ?[+-]\d\d:?\d\d| UTC)?"
_HOST_AND_UNIT = r"[\w.-]{1,64} [\w.@/()-]{1,64}"

# What log collectors put before a line. They stack in any order. A group names the writer.
_WRAPPERS = [
    re.compile(wrapper.encode())
    for wrapper in (
        rf"[A-Z][a-z]{{2}} [ \d]?\d {_TIME} {_HOST_AND_UNIT}(?:\[\d+\])?:(?: |$)",  # journalctl, syslog
        rf"{_STAMP} {_HOST_AND_UNIT}\[\d+\]:(?: |$)",  # journalctl -o short-iso
        rf"{_STAMP} (?:std(?:out|err) [FP]|\d\d[OE]\+?)(?: |$)",  # Kubernetes CRI, GitLab
        rf"(?:{_STAMP}|\[{_STAMP}\])(?:[ \t]|$)",  # Docker, kubectl, GitHub, Buildkite, Jenkins
        rf"[^\t]{{1,100}}\t[^\t]{{1,100}}\t(?:\xef\xbb\xbf)?{_STAMP} ?",  # gh run view --log
        r"\[ *\d+\.\d{3,6}\] ",  # dmesg
        r"_bk;t=\d+\x07?",  # Buildkite's marker without its escape byte
        r"##\[(?:error|warning|debug)\]",  # GitHub and Azure annotations
        r"(\[pod/[^\]]{1,200}\]) ?",  # kubectl --prefix
        r"(\[\d+,\d+\])<std(?:out|err)>: ?",  # mpirun --tag-output
        r"(\[(?:default|rank)\d+\]):(?: |(?=\S)|$)",  # torchrun, torch.distributed
        r" {0,3}(\d{1,4}):(?: |$)",  # srun --label
        r"([\w.-]{1,64}) +\|(?: |$)",  # docker compose
        r"#\d+ \d+\.\d+ ",  # docker build
        r">(?: |$)",  # a Markdown quote
        # vLLM's own prefix, shortened by hand
        r"([(\[](?:A[Pp][Ii]Server|EngineCore|(?:Vllm|Ray)?Worker)[^()\[\]]{0,40}[)\]])"
        r"(?: (?:\.\.\.|…)(?= [^ ]))?(?: |$)",
    )
]
_PROCESS = re.compile(rb"\((?:[A-Za-z][\w.:=\- ]{0,60} )?pid=\d{1,10}(?:, ip=[\w.:]{1,40})?\)(?: |$)")
_RANK = re.compile(rb"(\[rank\d{1,5}\]):(?: |(?=\S)|$)")
_HEADER = re.compile(
    rb"""(?P<vllm>DEBUG|INFO|WARNING|ERROR|CRITICAL)\ +
            (?:(?:\d{4}-)?\d\d-\d\d\ [\d:.,]{8,15}\ \[?|(?:[\d:.\xe2\x80\xa6-]{1,15}\ ){0,2}\[(?=[\w/]+\.py))
            (?P<origin>[\w./<>-]{1,120}:\d+|\w{1,80}\.py)\](?:\ |$)
       |(?P<shortened>DEBUG|INFO|WARNING|ERROR|CRITICAL)\ (?:\.\.\.|\xe2\x80\xa6)\ (?!\[\w+\.py)
       |(?P<uvicorn>DEBUG|INFO|WARNING|ERROR|CRITICAL):\ {2,5}
       |\b(?P<torch>[IWE])\d{4}\ [\d:.]{8,18}\ +\d+\ (?P<module>[\w./-]{1,160}\.py:\d+)\](?:\ \[[\d/_]+\])?\ ?
       |(?P<custom>DEBUG|INFO|WARNING|ERROR|CRITICAL)[:\ -]{1,4}vllm\.[\w.]{1,80}(?::\ ?|\ -\ )
       |vllm[\w.]{0,80}\ -\ (?P<dashed>DEBUG|INFO|WARNING|ERROR|CRITICAL)\ -\ ?
       |\[(?P<cpp>[IW])\d{0,4}\ [\d:. ]{0,20}[\w.]{1,60}:\d+\]\ """,
    re.VERBOSE,
)
_LEVELS = ("vllm", "shortened", "uvicorn", "torch", "custom", "dashed", "cpp")
_GUTTER = re.compile(rb" +\|(?: |$)|E {3}(?=\S)")  # exception groups, pytest
_UNKNOWN_WRAPPER = re.compile(rb"(.{0,200}\S ?)Traceback \(most recent call last\):\s*$")
_REACH = 400  # no stack of prefixes is longer
_MOST_LEARNED = 8
_NOWHERE = slice(0, 0)


class Layout(NamedTuple):
    """Offsets, so that one layout serves every line that differs only in its digits."""

    writer: slice  # the process, else the rank or the container
    origin: slice  # the logging call, which every line of one record repeats
    level: str  # "D", "I", "W", "E", "C", or "" for what bypassed the logger
    text: int


class Prefixes:
    """Knows the table of wrappers, and learns others from what stands before a traceback's first line."""

    def __init__(self) -> None:
        self.wrappers = list(_WRAPPERS)

    def layout(self, line: bytes) -> Layout:
        header = _HEADER.search(line, 0, _REACH)
        limit = header.start() if header else _REACH
        writer, start = _NOWHERE, 0
        # vLLM's own marks are looked for anywhere, so any wrapper before them falls away.
        while process := _PROCESS.search(line, start, limit):
            if b"'" in line[start : process.start()]:
                break
            writer, start = slice(*process.span()), process.end()
        if not start:
            writer, start = self._unwrap(line)
        if rank := _RANK.search(line, start, min(limit, start + 120)):
            writer, start = slice(*rank.span(1)) if writer is _NOWHERE else writer, rank.end()
        origin, level = _NOWHERE, ""
        if header:
            level = next(filter(None, header.group(*_LEVELS)))[:1].decode()
            origin = slice(*header.span("origin" if header["origin"] else "module"))
            start = header.end()
        gutter = _GUTTER.match(line, start)
        return Layout(writer, origin, level, gutter.end() if gutter else start)

    def learn(self, line: bytes, layout: Layout) -> bool:
        """Adopt whatever is left before "Traceback" as a wrapper. Returns whether there was one."""
        if layout.level or len(self.wrappers) >= len(_WRAPPERS) + _MOST_LEARNED:
            return False
        unknown = _UNKNOWN_WRAPPER.match(line, layout.text)
        if not unknown or re.search(rb"Exception|Error|-->|['\"]|pid=", line[: unknown.end(1)]):
            return False
        pieces = [re.escape(piece) for piece in re.split(rb" *\d+", unknown[1].removesuffix(b" "))]
        self.wrappers.insert(0, re.compile(rb" *\d+(?!\d)".join(pieces) + b" ?"))
        return True

    def _unwrap(self, line: bytes) -> tuple[slice, int]:
        writer, start = _NOWHERE, 0
        for _ in range(6):
            found = next((found for wrapper in self.wrappers if (found := wrapper.match(line, start))), None)
            if not found:
                break
            start = found.end()
            if found.lastindex:
                writer = slice(*found.span(1))
        return writer, start
