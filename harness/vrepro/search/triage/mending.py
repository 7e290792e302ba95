"""A run that stops where the reporter got past shows that our set-up is wrong. These are ways to mend it."""

import re
from collections.abc import Iterator

from vrepro.importer.mentions import AITER_SWITCH, Mentions
from vrepro.importer.prose import SIZES, TENSOR_PARALLEL
from vrepro.importer.settings import Evidence, Mention, Settings, changed
from vrepro.records import Failure, Phase, Result
from vrepro.search.triage.reading import Report
from vrepro.search.triage.symptom import exception_of
from vrepro.syntax.flags import whole_number, world_size
from vrepro_backends.gpus import GPUS_IN_NODE

_REFUSING_KINDS = ("invalid_config", "out_of_memory")
_REFUSING_EXCEPTIONS = ("ValueError", "NotImplementedError", "ValidationError")
_OF_A_REAL_MACHINE = ("stall", "native_crash", "collective_failure")  # On a CPU these are the CPU's.
_OURS = (Evidence.GUESS, Evidence.RECIPE)
_SPLITS_UNEVENLY = re.compile(r"divisible|divide|multiple of|\bheads\b")
_LACKS_MEMORY = re.compile(r"KV cache.{0,80}memory|memory.{0,80}(?:KV cache|cache blocks)")
_SHORT_CONTEXT = 32768


def _message(failure: Failure) -> str:
    """The title leaves out the advice, which the excerpt has after the last frame."""
    lines = failure.excerpt.splitlines()
    start = max((at + 1 for at, line in enumerate(lines) if line.startswith("  ")), default=0)
    return " ".join([failure.title, *lines[start:]])[:2000]


def _advice(report: Report, failure: Failure) -> list[Mention]:
    found = Mentions(report.known.vocabulary).read(_message(failure))
    return [one for one in found if isinstance(one, Mention) and not one.is_passing]


def is_our_setup(report: Report, result: Result, *, must_boot: bool = False) -> bool:
    """Whether a failure that is not the reported one tells of our set-up, and so nothing of vLLM.

    With `must_boot`, another kind of run got past the start on this build, or we have changed the set-up.
    """
    symptom, failure = report.symptom, result.failure
    if result.verdict != "fail" or not failure or symptom.shows_in(result) or symptom.is_set_aside(failure):
        return False
    if failure.kind in _OF_A_REAL_MACHINE and result.hardware.gpu != "real":
        return True
    if failure.phase is not Phase.BOOT:
        return failure.kind == "invalid_config"  # The server refused a request that we made up.
    may_be_what_is_meant = report.has_command and not symptom.kind and not symptom.is_after_boot
    is_alike = failure.kind == symptom.kind and (
        failure.kind == "gpu_memory_fault" or (failure.kind == "out_of_memory" and report.has_command)
    )
    if may_be_what_is_meant or is_alike:
        return False
    is_refusal = failure.kind in _REFUSING_KINDS or exception_of(failure.title) in _REFUSING_EXCEPTIONS
    return is_refusal or must_boot or symptom.is_after_boot or bool(_advice(report, failure))


def _is_named(name: str, value: object, message: str) -> bool:
    spelling = re.escape(name.removeprefix("--").removeprefix("no-")).replace("\\-", "[-_ ]")
    is_telling = isinstance(value, str) and len(value) > 2 and not value.isdecimal()
    words = [spelling, re.escape(str(value))] if is_telling else [spelling]
    return bool(re.search(rf"(?i)(?<![a-z])(?:{'|'.join(words)})(?!\w)", message))


def _candidates(report: Report, failure: Failure) -> Iterator[list[Mention]]:
    """The likeliest first. What the report states changes last."""
    settings, message = report.settings, _message(failure)

    def is_ours(name: str) -> bool:
        return report.sources[name].evidence in _OURS if name in settings else name not in report.absent

    def without(*names: str) -> list[Mention]:
        return [Mention(name, None, is_absent=True) for name in names]

    advice = _advice(report, failure)
    named = [name for name in settings if name not in SIZES and _is_named(name, settings[name], message)]
    ranks = whole_number(settings.get(TENSOR_PARALLEL)) or 1
    has_room = 2 * world_size(report.scenario.get("flags", {})) <= GPUS_IN_NODE
    if failure.kind == "out_of_memory" or _LACKS_MEMORY.search(message):
        if has_room and is_ours(TENSOR_PARALLEL):
            yield [Mention(TENSOR_PARALLEL, str(2 * ranks))]
        if is_ours("--max-model-len"):
            yield [Mention("--max-model-len", str(_SHORT_CONTEXT))]
    if _SPLITS_UNEVENLY.search(message) and ranks > 1 and is_ours(TENSOR_PARALLEL):
        yield [Mention(TENSOR_PARALLEL, str(ranks // 2))]
    yield from ([one] for one in advice if is_ours(one.name))
    yield from (without(name) for name in named if is_ours(name))
    if AITER_SWITCH not in settings and is_ours(AITER_SWITCH):
        yield [Mention(AITER_SWITCH, "1")]
    if report.has_command:
        yield [Mention(name, value) for name, value in report.recipe().settings.items()]
    yield without(*(name for name in settings if is_ours(name) and name not in (*SIZES, AITER_SWITCH)))
    stated = (name for name in named if report.sources[name].evidence is not Evidence.GIVEN)
    yield from map(without, stated)


def mends(report: Report, failure: Failure) -> Iterator[Settings]:
    """Other settings to try. vLLM's message may quote the report, so what it adds passes the guard too."""
    is_mendable = failure.phase is Phase.BOOT and failure.kind not in _OF_A_REAL_MACHINE
    for changes in _candidates(report, failure) if is_mendable else ():
        added = report.allowed({one.name: one.value for one in changes if not one.is_absent}).settings
        allowed = [one for one in changes if one.is_absent or added.get(one.name) == one.value]
        if (settings := changed(report.settings, allowed)) != report.settings:
            yield settings
