"""The failure that a report tells of, and whether a run shows that very failure."""

import builtins
import re
from dataclasses import dataclass

from vrepro.diagnose import Cause, diagnose_bytes
from vrepro.diagnose.signature import normalise
from vrepro.records import Failure, Result
from vrepro.redaction import redact, secrets_in

WRONG_OUTPUT, SLOWNESS = "wrong_output", "slowness"
REFERENCE_STEP = "reference"
NEEDS_HARDWARE = (
    *("gpu_memory_fault", "gpu_hang", "gpu_error", "collective_failure", "native_crash", "stall"),
    *("environment", SLOWNESS),
)
"""A described GPU has no driver, kernel or clock. If it fails in such a way, the likeness proves nothing."""

_FENCED = re.compile(r"^[ >]*(```|~~~)[^\n`]*\n(.*?)^[ >]*\1", re.MULTILINE | re.DOTALL)
_EXCEPTION = re.compile(r"\b(?:[a-z]\w*\.)*[A-Z]\w{0,60}(?:Error|Exception): [^\n]{1,600}")
_EXCEPTION_NAME = re.compile(r"\b(?:[A-Z][a-z\d]{1,20}){2,8}(?:Error|Exception)\b")
_SAYS_NOTHING = ("EngineDeadError", "EngineGenerateError", "InternalServerError", *dir(builtins))
_WRAPPED_RELAY = re.compile(r"(Worker failed with error '[^\n]{0,300}[^'.\s]) ?\r?\n *(?=[a-z][^\n]{0,300}')")
_IN_WORDS = [
    (kind, title, re.compile(rf"\b(?:{pattern})\b", re.IGNORECASE))
    for kind, title, pattern in (
        ("gpu_memory_fault", "a GPU memory fault", r"memory access faults?|illegal memory access"),
        ("native_crash", "a native crash", r"segfaults?|segmentation fault|SIG(?:SEGV|ABRT)|core dumped"),
        (
            "stall",
            "a hang",
            r"hang(?:s|ing)?|hung|deadlock\w*|stuck|freez\w+|stall(?:s|ed)?"
            r"|never (?:starts?|finish\w*|responds?|returns?)",
        ),
        (
            WRONG_OUTPUT,
            "wrong output",
            r"garbage|garbled|gibberish|nonsense|corrupt\w*|degenerat\w+|NaNs?|accuracy"
            r"|(?:wrong|incorrect|random|empty) (?:output|answer|result|token)s?",
        ),
        (SLOWNESS, "slowness", r"slow\w*|throughput|latency|performance"),
    )
]
_PARTS = re.compile(r"(?:(\w+): )?(.*?)(?:, raised as .*?)?(?: \((?:kernel \w+, )?in ([\w.:<>]+)\))?")
_TELLING_LENGTH = 30  # a message as long as this names its bug without a place
_MOST_PASSAGES = 30


@dataclass(frozen=True)
class Symptom:
    kind: str | None = None
    """None if the report names no failure."""
    title: str | None = None
    causes: tuple[Cause, ...] = ()
    """One report may quote several failures. Empty if it only describes one."""
    exception: str | None = None
    """The class of an exception that the report names without its message, if the name alone is telling."""

    def cause_in(self, result: Result) -> Cause | None:
        """The quoted failure that the run shows."""
        if result.verdict != "fail" or not (failure := result.failure):
            return None
        is_real = result.hardware.gpu == "real"
        possible = (cause for cause in self.causes if is_real or cause.kind not in NEEDS_HARDWARE)
        return next((cause for cause in possible if _is_same(cause, failure)), None)

    def shows_in(self, result: Result) -> bool:
        if self.causes or result.verdict != "fail" or not (failure := result.failure):
            return bool(self.cause_in(result))
        if self.exception:
            return _parts(failure.title)[0] == self.exception
        if self.kind == WRONG_OUTPUT:
            return failure.kind == "expectation" and failure.is_in_step(REFERENCE_STEP)
        return result.hardware.gpu == "real" and failure.kind == self.kind


def read_symptom(text: str) -> Symptom:
    text = redact(text, secrets_in(text))  # An exception may quote the value of the command's --api-key.
    text = _WRAPPED_RELAY.sub(r"\1 ", text)  # Its first line alone would fit many failures.
    passages = [text, *(found[2] for found in _FENCED.finditer(text[:1_000_000]))][:_MOST_PASSAGES]
    causes = [cause for passage in passages if (cause := _cause(passage))]
    if not causes:  # An exception may stand in a title, or inside a sentence.
        quoted = [found[0].partition("`")[0] for found in _EXCEPTION.finditer(text[:1_000_000])]
        causes = [cause for line in quoted[:_MOST_PASSAGES] if (cause := _cause(line, failed=True))]
    if causes:
        return Symptom(causes[0].kind, causes[0].title, tuple(causes))
    prose = _FENCED.sub("", text[:1_000_000])
    if name := next((name for name in _EXCEPTION_NAME.findall(prose) if name not in _SAYS_NOTHING), None):
        return Symptom("python_exception", name, exception=name)
    said = [
        (found.start(), kind, title) for kind, title, words in _IN_WORDS if (found := words.search(prose))
    ]
    return Symptom(*min(said)[1:]) if said else Symptom()


def _cause(text: str, failed: bool = False) -> Cause | None:
    return diagnose_bytes(f"{text}\n".encode(errors="replace"), failed=failed).cause


def _parts(title: str) -> tuple[str, str, str]:
    """The exception's name, its message and its place."""
    found = _PARTS.fullmatch(title)
    assert found  # Its middle takes any line.
    return found[1] or "", normalise(found[2].rstrip("…")), found[3] or ""


def _is_same(reported: Cause, failure: Failure) -> bool:
    if reported.signature in failure.signatures:
        return True
    if reported.kind != failure.kind and {reported.kind, failure.kind} - {
        "python_exception",
        "invalid_config",
    }:
        return False
    # A report's traceback is often cut or relayed by another process, and so is its message.
    (their_name, theirs, their_place), (our_name, ours, our_place) = (
        _parts(reported.title),
        _parts(failure.title),
    )
    if their_name not in (our_name, "RuntimeError"):
        return False
    is_on_the_way = bool(their_place) and f"in {their_place.rpartition(':')[2]}\n" in failure.excerpt
    if min(len(theirs), len(ours)) < _TELLING_LENGTH:
        return theirs == ours and (their_place == our_place or is_on_the_way)
    is_elsewhere = their_place and our_place and their_place != our_place and not is_on_the_way
    shorter, longer = sorted((theirs, ours), key=len)
    return bool(re.match(rf"{re.escape(shorter)}(?!\w)", longer)) and not is_elsewhere
