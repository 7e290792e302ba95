"""Guess a command from a report that only describes one: "8×MI350X, TP8, serving `org/model`"."""

import functools
import re
import shlex
from collections import Counter
from collections.abc import Iterator

from vrepro.importer.machine import speaks_of_health
from vrepro.importer.words import Word
from vrepro.paths import shipped_paths
from vrepro.scenario.load import load_scenario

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
_GPU_COUNT = re.compile(r"(?i)(?<![\w.])([248]) ?[x×] ?(?:AMD )?(?:Instinct )?MI ?\d")
_PROMPT_LENGTH = re.compile(r"(?i)(?<![\w.])(\d{1,2})K[ -]tokens?\b")
_AITER_AT_WORK = re.compile(r"ROCM_?Aiter|rocm_aiter|ROCM_AITER|/aiter/|\b(?:[Uu]sing|uses) (?i:aiter)")
_HEADING = re.compile(r"#{1,6} ")
_BUILDS_VLLM = re.compile(r"setup\.py|pip3? (?:install|wheel)|docker build")
_LOG_LINE = re.compile(r"pid=\d|\b(?:INFO|WARNING|ERROR)\b|Error: ")
_MOST_LINES, _LONGEST_LINE = 5000, 2000
AITER_SWITCH = "VLLM_ROCM_USE_AITER"


def guess_model(lines: list[str]) -> str | None:
    lines = [line[:_LONGEST_LINE] for line in lines[:_MOST_LINES]]
    names = Counter("/".join(found) for line in lines for found in _CACHED_MODEL.findall(line))
    names.update(name for line in lines for name in _HUB_NAME.findall(line) if not _NO_MODEL.fullmatch(name))
    names = names or _known_models("\n".join(lines))
    return names.most_common(1)[0][0] if names else None


@functools.cache
def _shipped_models() -> list[str]:
    return sorted({str(load_scenario(str(path)).document.get("model")) for path in shipped_paths().values()})


def _known_models(text: str) -> Counter[str]:
    """A report often leaves the organisation out. The shipped scenarios know it for their models."""
    return +Counter(
        {
            model: len(re.findall(rf"(?i)(?<![\w-]){re.escape(model.partition('/')[2])}(?![.-]?\w)", text))
            for model in _shipped_models()
            if _HUB_NAME.fullmatch(model) and not _NO_MODEL.fullmatch(model)
        }
    )


def _about_the_failure(lines: list[str]) -> Iterator[str]:
    """Without what tells of a workaround, or of how vLLM was built."""
    is_skipped = False
    for line in (line[:_LONGEST_LINE] for line in lines[:_MOST_LINES]):
        if _HEADING.match(line):
            is_skipped = speaks_of_health(line) and len(line.split()) <= 4
        if not (is_skipped or speaks_of_health(line) or _BUILDS_VLLM.search(line)):
            yield line


def shows_aiter(lines: list[str]) -> bool:
    """Whether AITER ran, on a page that is silent about the variable that turns it on."""
    is_named = any(re.search(rf"{AITER_SWITCH}\b", line) for line in lines)
    # vLLM lists the backends that it could have chosen.
    chosen = (line.partition(" out of ")[0] for line in _about_the_failure(lines))
    return not is_named and any(_AITER_AT_WORK.search(line) for line in chosen)


def guess_prompt_tokens(lines: list[str]) -> int | None:
    """A quarter more than the length that the sentences mention, which is often a threshold."""
    lengths = (
        found for line in lines[:_MOST_LINES] for found in _PROMPT_LENGTH.findall(line[:_LONGEST_LINE])
    )
    return int(next(lengths, 0)) * 1280 or None


def guess_settings(lines: list[str]) -> tuple[list[Word], dict[str, Word]]:
    """The flags and variables that the sentences mention. The first mention of each counts."""
    lines = [line for line in _about_the_failure(lines) if not _LOG_LINE.search(line)]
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
    patterns = (_TENSOR_PARALLEL, *(() if any("parallel-size" in flag for flag in flags) else [_GPU_COUNT]))
    if sizes := [size for pattern in patterns for line in lines for size in pattern.findall(line)]:
        flags.setdefault("--tensor-parallel-size", ["--tensor-parallel-size", sizes[0]])
    return [Word(word) for words in flags.values() for word in words], variables


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        return []
