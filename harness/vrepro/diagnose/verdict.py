"""Weigh the evidence and name the first cause."""

import re
from dataclasses import replace
from typing import NamedTuple

from vrepro.diagnose.exceptions import explain_traceback, own_frame, place_of
from vrepro.diagnose.line_patterns import LineRow
from vrepro.diagnose.model import Cause, Finding, Tier
from vrepro.diagnose.scan import LogScan, Occurrence
from vrepro.diagnose.severity import Severity
from vrepro.diagnose.signature import make_cause, normalise
from vrepro.diagnose.tracebacks import Raised, Traceback

_HARDWARE = ("gpu_memory_fault", "gpu_hang", "out_of_memory")
_OF_THE_SERVER = re.compile(rb"APIServer|ApiServer|Engine|Worker|\[rank")
_RUNTIME_FRAME = re.compile(
    r"_?Py|_|0x|ffi_|\W|(?:raise|abort|signal|kill|mem|str|pthread_|c?function_)[a-z_]*$"
)
_BUILD_HASH = re.compile(r"_[0-9a-f]{16,}$")  # AITER names a kernel that it compiles after its arguments
_LINES_TO_A_REASON = 200
_GRAVE = (*_HARDWARE, "gpu_error", "collective_failure")


class Candidate(NamedTuple):
    finding: Finding
    occurrence: Occurrence

    @property
    def row(self) -> LineRow | None:
        """The row that a single line matched; None for a traceback."""
        return None if isinstance(self.occurrence.what, Traceback) else self.occurrence.what.row


def first_cause(scan: LogScan, failed: bool) -> Cause | None:
    candidates = _candidates(scan)
    chosen = _or_failed_test(_choose(candidates, scan, failed), scan)
    stall = scan.liveness.stall()
    if stall and (chosen is None or chosen.occurrence.severity is Severity.FAILED_REQUEST):
        return replace(make_cause("stall", f"No progress while waiting for {stall}"), tier=Tier.VICTIM)
    if chosen is None:
        return _cut_short(scan)
    finding = _with_note(chosen.finding, scan)
    what = chosen.occurrence.what
    excerpt = what.excerpt() if isinstance(what, Traceback) else what.text
    if finding.note == "crash":
        excerpt = "\n".join([excerpt, *scan.crash_stack[:12]])
    cause = make_cause(
        finding.kind,
        finding.title,
        identity=finding.identity,
        excerpt=excerpt,
        ranks=_ranks(chosen, candidates, scan),
        files=finding.files,
    )
    # Beside another server's log, a death that follows the loss of a peer is a victim's too.
    is_victims = finding.tier is Tier.SILENCE and any(
        c.finding.tier is Tier.VICTIM and not c.row and c.occurrence.line < chosen.occurrence.line
        for c in candidates
    )
    return replace(cause, frames=finding.frames, tier=Tier.VICTIM if is_victims else finding.tier)


def last_words(text: str) -> Cause | None:
    """The cause of a script that failed without a traceback, as `sys.exit("why")` does."""
    return make_cause("python_exception", text, excerpt=text) if text.strip() else None


def _or_failed_test(chosen: Candidate | None, scan: LogScan) -> Candidate | None:
    """A test's own error is the cause, unless the server under test died of something."""
    if not (traceback := scan.tests.detailed or scan.tests.listed):
        return chosen
    test = Candidate(
        explain_traceback(traceback), Occurrence(traceback, Severity.UNCAUGHT, traceback.line, False, False)
    )
    if chosen is None:
        return test
    is_grave = chosen.occurrence.severity in (Severity.FATAL, Severity.FAILED_REQUEST)
    if not scan.tests.detailed or (is_grave and chosen.finding.tier < Tier.VICTIM):
        return chosen
    return min(test, chosen, key=lambda candidate: candidate.finding.tier)


def _cut_short(scan: LogScan) -> Cause | None:
    errors = scan.error_lines
    if not errors.death:
        return None
    place = f" (the last frame is {errors.last_frame})" if errors.last_frame else ""
    title = f"{errors.death.rstrip('.')}, and the log ends before the exception{place}"
    cause = make_cause("python_exception", title, identity=errors.death, excerpt=errors.death)
    return replace(cause, tier=Tier.SILENCE)


def _candidates(scan: LogScan) -> list[Candidate]:
    """Every occurrence, in the log's order, but for the noise of an orderly stop."""
    everything = [
        Candidate(explain_traceback(s.what) if isinstance(s.what, Traceback) else s.what.finding, s)
        for sort in scan.occurrences.values()
        for s in sort.values()
    ]
    everything.sort(key=lambda candidate: candidate.occurrence.line)
    if any(s.severity is Severity.FATAL and not s.after_stop for _, s in everything):
        return everything  # the stop followed the failure, whose cause may have been printed late
    return [
        Candidate(finding, s)
        for finding, s in everything
        if not s.after_stop or finding.kind in _HARDWARE or (not s.serving and finding.tier is Tier.ROOT)
    ]


def _choose(candidates: list[Candidate], scan: LogScan, failed: bool) -> Candidate | None:
    alive = scan.alive_before_fatal if scan.fatal else scan.liveness.alive

    def of_severity(*wanted: Severity, since: int = alive) -> list[Candidate]:
        return [c for c in candidates if c.occurrence.severity in wanted and c.occurrence.line > since]

    deaths, uncaught = of_severity(Severity.FATAL, since=0), of_severity(Severity.UNCAUGHT)
    doubtful = of_severity(Severity.DOUBTFUL)
    clues = [c for c in doubtful if c.row]
    last_words = [c for c in doubtful if not scan.outlived(c.occurrence)]
    logged = [c for c in last_words + of_severity(Severity.BACKGROUND) if not c.row]
    if deaths:
        # A client's traceback after the death is a victim's; a shell's report of the death adds to it.
        chosen = _best(
            deaths + [c for c in uncaught if c.row or c.occurrence.line < deaths[0].occurrence.line]
        )
        if chosen.finding.tier >= Tier.SILENCE:
            chosen = _best([chosen, *(c for c in logged if _may_explain_silence(c, chosen))])
        return _explained(chosen, clues)
    if requests := of_severity(Severity.FAILED_REQUEST, since=0):
        if (chosen := _best(requests)).row and chosen.finding.tier is Tier.VICTIM:
            # The connector logs why a KV load failed shortly before the scheduler gives the request up.
            line = chosen.occurrence.line
            before = of_severity(Severity.DOUBTFUL, Severity.BACKGROUND, since=line - _LINES_TO_A_REASON)
            return _best([chosen, *(c for c in before if not c.row and c.occurrence.line < line)])
        return chosen
    # A client that shares the log is not the server.
    if scan.liveness.is_server and scan.liveness.serving and not failed:
        uncaught = [c for c in uncaught if c.row or _OF_THE_SERVER.search(b"".join(c.occurrence.writers))]
    if uncaught:
        return _explained(uncaught[-1] if failed else _best(uncaught), clues)
    if failed:
        last = of_severity(Severity.REQUEST) or logged or of_severity(Severity.UNCAUGHT, since=0) or clues
        return _explained(last[-1], clues) if last else None
    # Nothing proves a failure, but a log that ends on an error is about that error.
    if scan.liveness.stall():
        last_words = logged + [c for c in clues if c.finding.kind != "native_crash"]
    elif scan.liveness.serving or scan.liveness.stopped:
        last_words = [c for c in last_words if c.finding.kind in _GRAVE]
    return _explained(_best(last_words), clues) if last_words else None


def _may_explain_silence(candidate: Candidate, silence: Candidate) -> bool:
    """A kill leaves no trace, so an earlier error is blamed only if it is grave or a serving worker's."""
    if silence.finding.tier is Tier.ECHO or candidate.finding.kind in (*_HARDWARE, "gpu_error"):
        return True
    from_worker = b"Worker" in b"".join(candidate.occurrence.writers)
    return from_worker and candidate.occurrence.serving


def _best(candidates: list[Candidate]) -> Candidate:
    best = min(candidates, key=lambda candidate: (candidate.finding.tier, candidate.occurrence.line))
    if best.finding.vague or best.finding.kind in ("gpu_error", "native_crash"):
        wanted = (*_HARDWARE, "gpu_error") if best.finding.vague else _HARDWARE[:2]
        sharper = [c for c in candidates if c.finding.kind in wanted and not c.finding.vague]
        best = sharper[0] if sharper else best
    if best.finding.kind == "gpu_memory_fault":
        # The driver's line and the runtime's exception tell of one fault, in either order.
        drivers = [c for c in candidates if c.row and c.row.counts_fault]
        best = min(drivers, key=lambda candidate: candidate.finding.identity, default=best)
    if best.finding.kind == "collective_failure":
        # A rank that died first is why the others' collective failed.
        dead = [c for c in candidates if c.finding.kind == "native_crash" and c.finding.tier <= Tier.SILENCE]
        if dead and dead[0].occurrence.line < best.occurrence.line and dead[0].finding.tier is Tier.SILENCE:
            best = best if dead[0].occurrence.writers & best.occurrence.writers else dead[0]
    if best.finding.tier is Tier.SILENCE and best.finding.kind == "native_crash":
        best = next((c for c in candidates if c.finding.note == "crash"), best)  # one that knows the signal
    return best


def _explained(chosen: Candidate, clues: list[Candidate]) -> Candidate:
    for clue in clues:
        if not clue.row or chosen.finding.kind not in clue.row.explains:
            continue
        if chosen.finding.tier > Tier.ROOT or clue.finding.kind in ("environment", "out_of_memory"):
            if chosen.finding.kind == "native_crash":
                return clue
            if clue.finding.kind == chosen.finding.kind and clue.finding.title in chosen.finding.title:
                continue  # The clue is the exception's own line.
            title = f"{clue.finding.title[:200]}; then {chosen.finding.title}"
            return Candidate(replace(clue.finding, title=title), clue.occurrence)
    return chosen


def _with_note(finding: Finding, scan: LogScan) -> Finding:
    if finding.note == "crash":
        frames = Raised(stack=scan.crash_stack[::-1]).frames()
        python = own_frame([frame for frame in frames if frame.file.endswith(".py")])
        names = [_BUILD_HASH.sub("", frame.function.partition("(")[0]) for frame in frames]
        native = [name for name in names if "::" in name or (name and not _RUNTIME_FRAME.match(name))]
        place = place_of(python) if python else native[-1] if native else ""
        if place:
            return replace(
                finding, title=f"{finding.title} in {place}", identity=f"{finding.identity} {place}"
            )
    elif finding.note == "lock" and scan.liveness.lock:
        return replace(finding, title=f"{finding.title}, waiting for baton release at {scan.liveness.lock}")
    elif finding.note in scan.notes:
        detail = scan.notes[finding.note][1]
        if finding.note == "kernel":
            return replace(
                finding, title=f"{finding.title} in {detail}", identity=f"{finding.identity} {detail}"
            )
        # Compilers run in parallel and NCCL warns only when asked, so these stay out of the signature.
        return replace(finding, title=f"{finding.title}: {detail}")
    elif finding.note == "kernel" and (launches := scan.launches.newest_first):
        # Launches run ahead of the GPU unless they are serialized, so this stays out of the signature.
        return replace(finding, title=f"{finding.title} (last launched: {launches[0].kernel})")
    return finding


def _ranks(chosen: Candidate, candidates: list[Candidate], scan: LogScan) -> list[int]:
    def ranks_of(among: list[Candidate]) -> list[int]:
        writers = [writer for candidate in among for writer in candidate.occurrence.writers]
        return [rank for rank in scan.ranks.of(writers) if rank is not None]

    identity = normalise(chosen.finding.identity)
    same = [candidate for candidate in candidates if normalise(candidate.finding.identity) == identity]
    if ranks := ranks_of(same):
        return ranks
    # A line from below Python has no prefix. If only one process printed it, it is the one that then died.
    if chosen.occurrence.count == 1 and chosen.row:
        return ranks_of([candidate for candidate in candidates if candidate.finding.tier is Tier.SILENCE])
    return []
