"""Failures that take one line and no traceback: drivers, runtimes, shells and supervisors."""

import re
import signal
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from vrepro.diagnose.model import Finding, Kind, Tier
from vrepro.diagnose.patterns import (
    BLAS_ERROR,
    MISSING_HOST_LIBRARY,
    OVER_A_KERNELS_LIMIT,
    Row,
    fill,
    match_message,
)
from vrepro.diagnose.severity import Severity


@dataclass(frozen=True)
class LineRow(Row):
    """Case matters here. A group named `says` is looked up among the messages; `code` is an exit code."""

    severity: Severity = Severity.FATAL  # a doubtful row is a clue: it counts only if the server then fails
    explains: tuple[Kind, ...] = ()  # the kinds of failure that a clue may stand in for
    logged: bool = False  # written through vLLM's logger, where other rows would match quoted prompts
    interrupts: bool = True  # never a line of the traceback that it lands in
    counts_fault: bool = False
    whole_line: bool = False  # the rest of the line says which file or device is meant

    @cached_property
    def regex(self) -> re.Pattern[str]:
        return re.compile(self.pattern)


class LineMatch(NamedTuple):
    row: LineRow
    finding: Finding
    text: str


_DEATHS: tuple[Kind, ...] = ("native_crash",)
_BREAKDOWNS: tuple[Kind, ...] = (*_DEATHS, "collective_failure", "compile_failure", "gpu_error", "stall")
_SIGNALS = {
    "SEGV": ("Segmentation fault (SIGSEGV)", Tier.ROOT),
    "BUS": ("Bus error (SIGBUS)", Tier.ROOT),
    "ILL": ("Illegal instruction (SIGILL)", Tier.ROOT),
    "FPE": ("Floating point exception (SIGFPE)", Tier.ROOT),
    "ABRT": ("Aborted (SIGABRT)", Tier.SYMPTOM),
}


def _signal_rows(name: str, words: str, also: str = "") -> list[LineRow]:
    title, tier = _SIGNALS[name]
    by_itself = rf"Fatal Python error: {words}|\*\*\* SIG{name} |Caught signal \d+ \({words}{also}"
    by_a_parent = (  # whose child may have been only a helper
        rf"(?:^ *|\d +|task \d+: |\]\+ +){words}(?:$|  )|{words} +\(core dumped\)"
        rf"|Signal \d+ \(SIG{name}\)|code=\w+, status=\d+/{name}"
    )
    return [
        LineRow("native_crash", by_itself, title, tier=tier, note="crash"),
        LineRow("native_crash", by_a_parent, title, tier=tier, note="crash", severity=Severity.UNCAUGHT),
    ]


LINE_ROWS = [
    LineRow(
        "gpu_memory_fault",
        r"Memory access fault by GPU(?:.{0,160}?Reason: (?!Unknown)([A-Z][a-z -]{1,80}))?",
        "GPU memory access fault: {1}",
        note="kernel",
        counts_fault=True,
    ),
    LineRow("gpu_memory_fault", r"Memory Fault Error \[", "GPU memory access fault", note="kernel"),
    LineRow(
        "gpu_memory_fault",
        r"amdgpu.{0,80}page fault|NVRM: Xid \(.{0,40}\): 31,",
        "GPU memory access fault: the kernel driver reports a page fault",
        "GPU memory access fault",
        tier=Tier.RELAYED,
    ),
    LineRow("gpu_hang", r"HW Exception by GPU.{0,120}GPU Hang", "GPU hang", note="kernel"),
    LineRow("gpu_error", r"HW Exception by GPU.{0,120}reason ?: ?(.{1,80})", "GPU hardware exception: {1}"),
    LineRow(
        "gpu_hang",
        r"amdgpu.{0,80}(?:GPU reset begin|ring \S+ timeout|[qQ]ueue preemption (?:time ?out|failed))",
        "GPU hang: the kernel driver reports a time-out or a reset",
        "GPU hang",
        tier=Tier.RELAYED,
    ),
    LineRow("gpu_error", r"[aA]borting with error ?: (?P<says>.+)", "GPU error: {1}", note="kernel"),
    LineRow(
        "gpu_error",
        r":\d+: (?=.{0,1500}(?:Device-side a|, thread: \[[\d,]+\] A)ssertion )"
        r"[^(]{0,200}?(\w{1,200})(?:<[^(]{0,200}>)?(?:\(|: ).{0,1500}?ssertion (.{1,200}) failed",
        "GPU error: the device-side assertion {2} failed in {1}",
    ),
    LineRow(
        "gpu_error",
        r"Device-side assertion (.{1,200}) failed",
        "GPU error: the device-side assertion {1} failed",
    ),
    LineRow(
        "out_of_memory",
        r"[Oo]ut of memory: Kill|oom-kill:|oom[-_]kill events?|OOMKilled(?!\W+false)|result 'oom-kill'"
        r"|task \d+: Out Of Memory|killed by the OOM killer\."
        r"|killed due to (?:memory pressure|the node running low)",
        "Host out of memory: the OOM killer ended a process (oom-kill)",
        "host",
    ),
    LineRow(
        "collective_failure",
        r"(?P<says>Watchdog caught collective operation timeout.*|ProcessGroupNCCL's watchdog got stuck)",
        "Watchdog timeout in a collective",
        tier=Tier.SYMPTOM,
    ),
    LineRow("native_crash", r"watchdog thread terminated with exception: (?P<says>.+)", "Aborted: {1}"),
    LineRow("native_crash", r"what\(\): +(?P<says>.+)", "Aborted by a C++ exception: {1}"),
    LineRow(
        "compile_failure",
        r"LLVM ERROR: (?!.{0,200}No space left)(.{1,200})",
        "LLVM ERROR: {1}",
        severity=Severity.DOUBTFUL,
        explains=_DEATHS,
    ),
    *_signal_rows("SEGV", "Segmentation fault", r"|!!! Segfault encountered|\]: segfault at "),
    *_signal_rows("BUS", "Bus error"),
    *_signal_rows("ILL", "Illegal instruction"),
    *_signal_rows("FPE", "Floating[- ]point exception"),
    *_signal_rows("ABRT", "Aborted", r"|terminate called (?:after throwing|without an active)"),
    LineRow("native_crash", r"Fatal Python error: (.{1,160})", "Fatal Python error: {1}"),
    LineRow(
        "invalid_config",
        r"\b(?:vllm(?: [\w-]{1,20}){0,2}|(?:api_server|main|__main__|cli)\.py(?: serve)?): error: (.{1,400})",
        "vLLM refused its arguments: {1}",
    ),
    LineRow(
        "native_crash",
        r"^(?:Worker proc \S+|RayWorkerProc \S+|Worker \S+ pid \d+) died"
        r"(?:.{0,30}exit code: (?P<code>-?\d{1,3}))?",
        "A worker process died unexpectedly",
        tier=Tier.SILENCE,
        logged=True,
    ),
    LineRow(
        "native_crash",
        r"^Engine core proc \S+ died unexpectedly|^\[shutdown\] MPClient: engine core exited unexpectedly",
        "The engine process died unexpectedly",
        tier=Tier.SILENCE,
        logged=True,
    ),
    LineRow(
        "native_crash",
        r"^ *Killed$|line \d+: +\d+ Killed|\]\+ +Killed|task \d+: Killed|code=killed, status=9/KILL",
        "The server process died unexpectedly: killed by SIGKILL",
        tier=Tier.SILENCE,
        severity=Severity.UNCAUGHT,
    ),
    LineRow(
        "native_crash",
        r"(?:exited with|exit) (?:exit )?(?:code|status):? (?P<code>13[24-79])\b",
        "The server process died unexpectedly",
        tier=Tier.VICTIM,
        severity=Severity.UNCAUGHT,
    ),
    LineRow(
        "python_exception",
        r"^Failing \d+ request\(s\) due to KV load failure",
        "A KV load failed, so the decode server refused the request",
        tier=Tier.VICTIM,
        severity=Severity.FAILED_REQUEST,
        logged=True,
    ),
    LineRow(
        "python_exception",
        r"\b(Prefill|Decode) request failed to \S",
        "The router could not reach a server: {1} request failed",
        tier=Tier.VICTIM,
        severity=Severity.FAILED_REQUEST,
        logged=True,
    ),
    LineRow(
        "environment",
        r"(?:vllm|python3?): (?:command )?not found$|Error response from daemon: .{1,200}",
        severity=Severity.UNCAUGHT,
    ),
    LineRow(
        "environment",
        rf"error while loading shared libraries: (?P<says>{MISSING_HOST_LIBRARY})",
        severity=Severity.UNCAUGHT,
    ),
    LineRow("environment", r"^\[Errno \d+\] error while attempting to bind .{0,200}", logged=True),
    # Clues: a healthy server may print any of these and carry on.
    LineRow(
        "environment",
        r"(?P<says>No space left on device|Disk quota exceeded|Unable to open /dev/kfd.{0,60}"
        r"|Error while (?:creating|attaching to) shared memory segment.{0,160})",
        severity=Severity.DOUBTFUL,
        explains=(*_BREAKDOWNS, "environment"),
        interrupts=False,
        whole_line=True,
    ),
    LineRow(
        "gpu_error",
        BLAS_ERROR,
        "GPU error: {0}",
        severity=Severity.DOUBTFUL,
        explains=_DEATHS,
        interrupts=False,
    ),
    LineRow(
        "compile_failure",
        f"(?P<says>{OVER_A_KERNELS_LIMIT})",
        severity=Severity.DOUBTFUL,
        explains=_BREAKDOWNS,
        interrupts=False,
    ),
    LineRow(
        "out_of_memory",
        r"NCCL WARN (?P<says>.{0,80}(?:out of memory|Failed to (?:CUDA|HIP) [cm]alloc))",
        "GPU out of memory",
        severity=Severity.DOUBTFUL,
        explains=_BREAKDOWNS,
    ),
    LineRow(
        "compile_failure",
        r"(?P<says>failed jit build \[\w+)",
        severity=Severity.DOUBTFUL,
        explains=(*_DEATHS, "collective_failure", "stall"),
        interrupts=False,
    ),
    LineRow(
        "native_crash",
        r"\[AITER\] /\S{1,300}:\d+ (?P<says>.{1,300})",
        "AITER aborted: {1}",
        severity=Severity.DOUBTFUL,
        explains=_DEATHS,
    ),
    LineRow(
        "native_crash",
        r"\b(?P<says>\w{1,80}: cannot get heuristic kernel.{0,300})",
        "AITER aborted: {1}",
        tier=Tier.RELAYED,  # It may also be the message of an exception, which then says more.
        severity=Severity.UNCAUGHT,
        interrupts=False,
    ),
    LineRow(
        "native_crash",
        r"(?P<says>(?:\w{1,80}(?=\()|: )[^`]{0,300}Assertion [`'].{1,200}' failed)",
        "Aborted by a native assertion: {1}",
        severity=Severity.DOUBTFUL,
        explains=_DEATHS,
    ),
    LineRow(  # The same, broken over several lines.
        "native_crash",
        r"(?P<says>(?:Assertion [`']|`)[^`]{1,400}' failed)\.",
        "Aborted by a native assertion: {1}",
        severity=Severity.UNCAUGHT,
    ),
    LineRow(
        "native_crash",
        r"(?:double free or corruption|(?:free|malloc|munmap_chunk)\(\): invalid \w+).{0,20}",
        "Aborted by heap corruption: {0}",
        severity=Severity.DOUBTFUL,
        explains=_DEATHS,
    ),
    LineRow(
        "gpu_error",
        r"(?:^|[\])] |Failed: |:\d+:? )(?P<says>(?:HIP|CUDA|Cuda|Hip) (?:runtime )?error\b.{1,300})",
        "GPU error: {1}",
        severity=Severity.DOUBTFUL,
        explains=_DEATHS,
        interrupts=False,
    ),
]

_LOGGED_ROWS = [row for row in LINE_ROWS if row.logged]

# Details that are printed apart from the failure that they belong to.
_NOTES = [
    (name, re.compile(pattern))
    for name, pattern in (
        ("kernel", r"(?:Kernel Name ?: |Memory Fault Error \[.{0,200}kernel: )([\w:.]{1,200})"),
        ("compiler", r"Pipeline failed while executing \[(.{1,200})\]"),
        ("compiler", r"(?::\d+|\)|clang\+*|lld): (?:fatal )?error: (?!Failures have been)(.{1,160})"),
        ("collective", r"NCCL WARN (?!Missing|NUMA|Could not|NET/IB : No)(.{1,160})"),
    )
]
# Before a match, these mean that it is being talked about: by a prompt, a reply, a script or a search.
_QUOTING = re.compile(
    r"""^\++ |^\$ |^\s*#"""
    r"""|\b(?:[pP]rompt|[cC]ontent|[tT]ext|[oO]utput|[rR]esponse|grep|echo)\b["']?[:= ] ?["'\[-]"""
    r"""|(?:^|[\s(\[{=:])["'`][^"'`]*$"""
)


def is_quoted(before: str) -> bool:
    return bool(_QUOTING.search(before[-600:]))


@lru_cache(maxsize=1024)
def match_line(level: str, text: str) -> LineMatch | None:
    for row in _LOGGED_ROWS if level else LINE_ROWS:
        if found := row.regex.search(text):
            if is_quoted(text[: found.start()]):
                return None
            return LineMatch(row, _finding(row, found), text[:1000])
    return None


@lru_cache(maxsize=1024)
def match_note(text: str) -> tuple[str, str] | None:
    return next(((name, found[1]) for name, pattern in _NOTES if (found := pattern.search(text))), None)


def death_by(code: int, silent: Finding) -> Finding:
    """Names the signal behind a silent death, from its exit code: -N from Python, 128 + N from a shell."""
    names = {member.value: member.name for member in signal.Signals}
    name = names.get(-code if code < 0 else code - 128)
    if name is None:
        return silent
    if name[3:] in _SIGNALS:
        title = _SIGNALS[name[3:]][0]
        return replace(silent, title=title, identity=title, note="crash")
    return replace(silent, title=f"{silent.title}: killed by {name}")  # older releases give no code


def _finding(row: LineRow, found: re.Match[str]) -> Finding:
    groups = found.groupdict()
    meaning: Row = row
    line = groups.get("says") or found[0]
    whole = found.string[max(0, found.start() - 160) : found.end() + 100].strip()
    if groups.get("says") and (known := match_message(line)):
        meaning, found = known
    line = whole if row.whole_line else line
    title = fill(meaning.title or "{line}", found, line).removesuffix(": ")
    identity = fill(meaning.identity, found, line) if meaning.identity else title
    if row.kind == "invalid_config":  # the flags at fault, without their values
        identity = " ".join([line.partition("error: ")[2].partition(":")[0], *re.findall(r"--[\w.-]+", line)])
    finding = Finding(meaning.kind, title, identity, meaning.tier, meaning.vague, meaning.note)
    return death_by(int(groups["code"]), finding) if groups.get("code") else finding
