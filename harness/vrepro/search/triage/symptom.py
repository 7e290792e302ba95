"""The failure that a report tells of, and whether a run shows that very failure."""

import builtins
import re
from dataclasses import dataclass, replace
from itertools import islice

from vrepro.diagnose import Cause, diagnose_bytes
from vrepro.diagnose.signature import normalise
from vrepro.importer.clauses import Clause, Role, read_clauses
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
        (
            "gpu_memory_fault",
            "a GPU memory fault",
            r"(?:memory|page)(?: access)? faults?|illegal (?:memory|address)|out.of.bounds"
            r"|(?:hip|cuda)ErrorIllegalAddress"
            r"|HSA_STATUS_ERROR_MEMORY\w*",
        ),
        (
            "out_of_memory",
            "a lack of memory",
            r"OOMs?|out.of.memory|(?:hip|cuda)Error(?:OutOfMemory|MemoryAlloc\w*)",
        ),
        ("gpu_hang", "a GPU hang", r"GPU hangs?|(?:hip|cuda)ErrorLaunchTimeOut"),
        (
            "gpu_error",
            "a GPU error",
            r"(?:hip|cuda)Error(?!IllegalAd|OutOfM|MemoryA|LaunchTime)\w+|HIP error",
        ),
        ("gpu_error", "a GPU error", r"HSA_STATUS_ERROR(?!_MEMORY)\w*|(?:HIPBLAS|ROCBLAS)_STATUS_\w+"),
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
_MOST_PASSAGES, _LONGEST = 30, 1_000_000
_HEADINGS = re.compile(r"(?m)^#{1,6} (.*)")
_MARKUP = re.compile(r"</?(?:details|summary|code|pre|b|br)>|[*`]")
_SENTENCE_BREAK = re.compile(r"(?<=[.!?])\s+(?=[A-Z(])|\n\s*\n")
_ASIDE = re.compile(
    r"(?i)\b(?:(?:own|separate|another|other|different|earlier|older|previous|known|unrelated|old)"
    r" (?:\w+ )?(?:issue|bug|report|ticket|problem|error|failure|crash|one|traceback)"
    r"|(?:already|since|was|is|been|got|now|I|we) (?:\w+ )?"
    r"(?:fixed(?! at| to)|solved|resolved|reported|tracked|filed|addressed)"
    r"|(?:patch|work)\w* (?:\w+ )?(?:out|around|locally)"
    r"|(?:tracked|covered|fixed|filed) (?:in|by|as|separately)"
    r"|unrelated|harmless|unlike|not to be confused|for (?:comparison|reference)|used to|previously|no longer"
    r"|not (?:what )?this (?:issue|report|bug|one)|not the (?:same|subject|point)|out of scope"
    r"|went away|is gone)|(?:issue|in) #\d+\W+(?:\w+ ){0,2}(?:report|show|describ|ha[sd])"
)
_ASIDE_OR_NUMBERED = re.compile(rf"{_ASIDE.pattern}|(?<!PR )(?<!with )(?<!\w)#\d+|/issues/\d+|for context")
_LIKENESS = re.compile(r"(?i)\b(?:still|again|(?<!not the )same|similar|like|regress\w+|introduc\w+|after #)")
_STILL_OURS = re.compile(
    r"(?i)\b(?:still|now|again|then|next|new|this (?:issue|report|one) is|(?:I|we) (?:get|got|see|hit)|but"
    r"|remains?|it (?:fails|crashes|dies|raises))\b"
)
_REFERS_BACK = re.compile(
    r"[(,]? ?(?:(?i:that|which|this (?:one|error|first|is|was)|it (?:is|was|has))|is|was|has|went)\b"
)
_ASIDE_HEADING = re.compile(r"(?i)related|known|prior|previous|earlier|background|other issues|solved")
_SERVING = re.compile(
    r"(?i)\b(?:requests?|prompts?|decod(?:e|ing)|prefill|inference|generation|benchmark\w*|concurren\w+|traffic"
    r"|under load|after (?:\w+ ){1,3}(?:hours|minutes|days))\b"
)
_AT_BOOT = re.compile(
    r"(?i)\b(?:start-?up|boot|(?:to|not|n't) (?:start|load)|initiali[sz]\w+|warm-?up|profil\w+|captur\w+)\b"
)
_SERVED = re.compile(r"Application startup complete|Dumping (?:input data|scheduler output)|\"POST /v1/")


@dataclass(frozen=True)
class Symptom:
    kind: str | None = None
    """None if the report names no failure."""
    title: str | None = None
    causes: tuple[Cause, ...] = ()
    """One report may quote several failures. Empty if it only describes one."""
    exception: str | None = None
    """The class of an exception that the report names without its message, if the name alone is telling."""
    set_aside: tuple[Cause, ...] = ()
    """Failures that it quotes as solved, or as another issue's."""
    is_after_boot: bool = False
    """Whether the reporter's server evidently started."""

    def is_set_aside(self, failure: Failure) -> bool:
        return any(_is_same(cause, failure) for cause in self.set_aside)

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
        if self.is_set_aside(failure):
            return False
        if self.exception:
            return exception_of(failure.title.removesuffix(failure.place)) == self.exception
        if self.kind == WRONG_OUTPUT:
            return failure.kind == "expectation" and failure.is_in_step(REFERENCE_STEP)
        return result.hardware.gpu == "real" and failure.kind == self.kind


def _is_set_aside(before: str, after: str, signs: re.Pattern[str]) -> bool:
    """Whether the sentences around a quoted failure call it solved, another issue's, or another set-up's."""
    heading = _HEADINGS.findall(before[-3000:])[-1:]
    lead_in = _SENTENCE_BREAK.split(_MARKUP.sub("", before[-600:]).strip())[-1]
    if found := list(signs.finditer(lead_in)):
        return not _STILL_OURS.search(lead_in, found[-1].end()) and not _LIKENESS.search(lead_in)
    follows = _SENTENCE_BREAK.split(_MARKUP.sub("", after.lstrip()[:400]).strip())[0]
    if _REFERS_BACK.match(follows) and signs.search(follows):
        return not _LIKENESS.search(follows)
    return any(len(text.split()) <= 4 and _ASIDE_HEADING.search(text) for text in heading)


def _without_asides(text: str, clauses: list[Clause], signs: re.Pattern[str]) -> tuple[str, list[str]]:
    """The text less the failures that it sets aside, and those."""
    hidden = _FENCED.sub(lambda fence: "\n" * len(fence[0]), text)
    quotes = [(found.span(), found[2]) for found in islice(_FENCED.finditer(text), _MOST_PASSAGES)]
    for found in islice(_EXCEPTION.finditer(hidden), _MOST_PASSAGES):
        quoted = found[0].partition("`")[0]
        quotes.append(((found.start(), found.start() + len(quoted)), quoted))
    asides = []
    for (start, end), quoted in quotes:
        before = hidden[:start]
        is_after_a_fence = text[:start].rstrip().endswith(("```", "~~~"))
        roles = {one.role for one in clauses if not one.is_code and quoted[:40] in one.text}
        is_of_an_experiment = roles == {Role.ASIDE} and "|" in before.rpartition("\n")[2]
        if is_of_an_experiment or _is_set_aside("" if is_after_a_fence else before, hidden[end:], signs):
            asides.append(quoted)
            text = text[:start] + "\n" * (end - start) + text[end:]
    return text, asides


def read_symptom(text: str) -> Symptom:
    text = redact(text, secrets_in(text))  # An exception may quote the value of the command's --api-key.
    text = _WRAPPED_RELAY.sub(r"\1 ", text)  # Its first line alone would fit many failures.
    clauses = read_clauses(text.split("\n"))
    prose = ". ".join(one.text for one in clauses if one.role is Role.FAILING and not one.is_code)
    prose = _EXCEPTION.sub("", prose)
    title = " ".join(one.text for one in clauses if one.is_title)
    # Another issue's number alone sets a failure aside only if the report has a failure besides.
    for signs in (_ASIDE_OR_NUMBERED, _ASIDE):
        head, asides = _without_asides(text[:_LONGEST], clauses, signs)
        symptom = _quoted(head + text[_LONGEST:], title) or _described(prose)
        if symptom.kind or not asides:
            break
    # A block that is set aside may hold a command, whose last line is no failure.
    set_aside = (_cause(quoted, failed=bool(_EXCEPTION.search(quoted))) for quoted in asides)
    is_serving = _SERVING.search(prose) and not _AT_BOOT.search(prose)
    return replace(
        symptom,
        set_aside=tuple(filter(None, set_aside)),
        is_after_boot=symptom.kind in (WRONG_OUTPUT, SLOWNESS) or bool(is_serving or _SERVED.search(text)),
    )


def _quoted(text: str, title: str) -> Symptom | None:
    passages = [text, *(found[2] for found in _FENCED.finditer(text[:_LONGEST]))][:_MOST_PASSAGES]
    causes = [cause for passage in passages if (cause := _cause(passage))]
    # An exception may stand in the title, or inside a sentence.
    quoted = [
        found[0].partition("`")[0] for found in _EXCEPTION.finditer(title if causes else text[:_LONGEST])
    ]
    causes += [cause for line in quoted[:_MOST_PASSAGES] if (cause := _cause(line, failed=True))]
    # Of several failures, the title says which the report is about.
    titled = [one for one in causes if (name := exception_of(one.title)) and re.search(rf"\b{name}\b", title)]
    causes = titled or causes
    return Symptom(causes[0].kind, causes[0].title, tuple(causes)) if causes else None


def _described(prose: str) -> Symptom:
    if name := next((name for name in _EXCEPTION_NAME.findall(prose) if name not in _SAYS_NOTHING), None):
        return Symptom("python_exception", name, exception=name)
    said = [
        (found.start(), kind, title) for kind, title, words in _IN_WORDS if (found := words.search(prose))
    ]
    return Symptom(*min(said)[1:]) if said else Symptom()


def exception_of(title: str) -> str:
    return _parts(title)[0]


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
        _parts(failure.title.removesuffix(failure.place)),
    )
    if their_name not in (our_name, "RuntimeError"):
        return False
    is_on_the_way = bool(their_place) and f"in {their_place.rpartition(':')[2]}\n" in failure.excerpt
    if min(len(theirs), len(ours)) < _TELLING_LENGTH:
        return theirs == ours and (their_place == our_place or is_on_the_way)
    is_elsewhere = their_place and our_place and their_place != our_place and not is_on_the_way
    shorter, longer = sorted((theirs, ours), key=len)
    return bool(re.match(rf"{re.escape(shorter)}(?!\w)", longer)) and not is_elsewhere
