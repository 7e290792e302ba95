"""Guess a command from a report that only describes one: "8×MI350X, TP8, serving `org/model`"."""

import re
import shlex
from collections import Counter

from vrepro.scenario.paste.machine import speaks_of_health
from vrepro.scenario.paste.words import Word

_HUB_NAME = re.compile(
    r"(?:(?<![\w./:@$~-])|(?<=huggingface\.co/))([A-Za-z][\w-]{1,40}/[A-Za-z][\w.-]{1,90}\w)(?![\w/(=-]|[.:]\w)"
)
_CACHED_MODEL = re.compile(r"models--([\w.-]{1,40}?)--([\w.-]{1,90})")
_NO_MODEL = re.compile(
    r"(?i)(?:vllm[\w-]*|rocm|tests?|csrc|aiter|docs|gfx\w+|mi\d\w+|[td]p\d*|[fb][pf]\d+|cdna\d|\w{1,2})/.*"
    r"|.*\.(?:py|sh|json|ya?ml|md|txt|cu|cpp|h|so|co|log)|[^/]*/(?:[^-]*|[^A-Z\d]*)"
)
_SPAN = re.compile(r"`([^`\n]{1,300})`")
_ASSIGNMENT = re.compile(r"(?<![\w$])((?:VLLM|AITER|HSA)_[A-Z\d_]{1,80})=[\"']?(\w{1,40})")
_TENSOR_PARALLEL = re.compile(
    r"(?i)(?<![\w(-])(?:TP|tensor[ _]parallel(?:[ _]size|ism)?)[ =:-]{0,3}(1|2|4|8|16)\b"
)
_LOG_LINE = re.compile(r"pid=\d|\b(?:INFO|WARNING|ERROR)\b|Error: ")
_MOST_LINES, _LONGEST_LINE = 5000, 2000


def guess_model(lines: list[str]) -> str | None:
    lines = [line[:_LONGEST_LINE] for line in lines[:_MOST_LINES]]
    names = Counter("/".join(found) for line in lines for found in _CACHED_MODEL.findall(line))
    names.update(name for line in lines for name in _HUB_NAME.findall(line) if not _NO_MODEL.fullmatch(name))
    return names.most_common(1)[0][0] if names else None


def guess_settings(lines: list[str]) -> tuple[list[Word], dict[str, Word]]:
    """The flags and variables that the sentences mention. The first mention of each counts."""
    lines = [line[:_LONGEST_LINE] for line in lines[:_MOST_LINES]]
    lines = [line for line in lines if not speaks_of_health(line) and not _LOG_LINE.search(line)]
    flags: dict[str, list[str]] = {}
    variables: dict[str, Word] = {}
    for line in lines:
        for span in (span for span in _SPAN.findall(line) if span.startswith("--")):
            for flag in re.split(r" +(?=--)", span):
                words = _words(flag)
                is_whole = (
                    len(words) == 2
                    or "=" in flag
                    or re.match(r"--(?:no|enable|disable|enforce|async)-", flag)
                )
                if words and is_whole:
                    flags.setdefault(words[0].partition("=")[0], words[:2])
        for name, value in _ASSIGNMENT.findall(line):
            variables.setdefault(name, Word(value))
    if sizes := [size for line in lines for size in _TENSOR_PARALLEL.findall(line)]:
        flags.setdefault("--tensor-parallel-size", ["--tensor-parallel-size", sizes[0]])
    return [Word(word) for words in flags.values() for word in words], variables


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        return []
