"""Decide cheaply which lines deserve reading. Nearly all of a large log does not."""

import re
from typing import NamedTuple

# Lines that differ only in numbers and ids have one shape, and are judged once.
SHAPE = bytes.maketrans(b"123456789abcdef", b"0" * 15)

# CHATTER is vLLM's own routine logging. PLAIN matters only as part of a traceback.
CHATTER, PLAIN, REPLY, THROUGHPUT, NOTABLE = range(5)

# A line is read only if it holds one of these, so every row of line_patterns must. Lines that vLLM logs
# below ERROR are held to the second list.
_ALARMS = (
    *(b"error", b"exception", b"traceback", b'", line ', b" fault", b"segfault", b"fail", b"kill", b"abort"),
    *(b"terminat", b"what()", b"timeout", b"timed out", b"out of memory", b"no space", b"denied", b"sig"),
    *(b"dump", b"amdgpu", b"xid", b"nccl warn", b"[aiter] /", b"kernel name", b"shadername", b"exit"),
    *(b"baton", b" build [", b"interrupt", b"cancelled", b"unable to open", b"illegal"),
    *(b"cuda graphs", b"version", b"not found\n", b"corruption", b"(): invalid", b"quota", b"stuck"),
    *(b"most recent call", b"shutting down", b"kv cache", b"processed prompts", b"_ test", b".cpp:"),
    b"heuristic kernel",
)
_NEWS = (
    *(b"kv cache", b"backend", b"version", b" | ", b"shut", b"startup c", b" took ", b" takes "),
    *(b"broadcast block", b" headless ", b"chunked prefill is"),
    *(b"world_size=", b"llm engine", b"nccl==", b"sigterm", b"baton", b" build [", b" jit "),
)
_CALM = re.compile(rb"(?:INFO|DEBUG|WARNING)(?: \d\d-\d\d |:  | (?:\.\.\.|\xe2\x80\xa6) | \[\w+\.py)")
_REPLY = re.compile(rb'"POST /[^ "]{0,200} HTTP/[\d.]+" (\d\d\d)')
_THROUGHPUT = re.compile(rb"Avg prompt throughput: ")
_WORKER = re.compile(rb"\((?:Vllm)?Worker[_ ][\w =]{1,40} pid=\d{1,10}\)")
_WORD = re.compile(rb"[a-z]{4}")
_HEAD = 400


class LineClass(NamedTuple):
    role: int
    offset: int = 0  # where a reply's status, or the throughput figures, start
    worker: slice | None = None  # a prefix that ties a pid to a rank


QUOTATION, _PLAIN = LineClass(CHATTER), LineClass(PLAIN)


def quotes_a_request(line: bytes) -> bool:
    head = line[:_HEAD]
    return b"Received request " in head or b"Generated response " in head or b" details: prompt" in head


def classify(line: bytes) -> LineClass:
    head = line[:_HEAD]
    if not _WORD.search(line):
        return _PLAIN
    named = _WORKER.search(head)
    worker = slice(*named.span()) if named else None
    if reply := _REPLY.search(head):
        return LineClass(REPLY, reply.start(1), worker)
    if figures := _THROUGHPUT.search(head):
        return LineClass(THROUGHPUT, figures.end(), worker)
    calm = _CALM.search(head)
    words, lowered = (_NEWS, head.lower()) if calm else (_ALARMS, line.lower() + b"\n")
    for word in words:
        if word in lowered:
            return LineClass(NOTABLE, 0, worker)
    return LineClass(CHATTER if calm else PLAIN, 0, worker)
