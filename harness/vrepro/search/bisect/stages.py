"""A whole bisect: the search, the confirming revert, and the way on into AITER's commits."""

from collections.abc import Mapping
from pathlib import Path

from vrepro.builds.cache import Cache
from vrepro.builds.repositories import is_ancestor, open_repository, resolve_commit
from vrepro.builds.trees import changes_native_code
from vrepro.diagnose.secrets import redact
from vrepro.errors import InputError, UntestableError
from vrepro.records import hardware_in
from vrepro.search.bisect.answer import ANSWER_FILE, Answer, Confirmation, Finding, RunRecord
from vrepro.search.bisect.bisection import Bisection
from vrepro.search.bisect.chooser import Sign
from vrepro.search.bisect.findings import finding_of
from vrepro.search.bisect.history import commit_line
from vrepro.search.bisect.line import Change, Line
from vrepro.search.bisect.patching import reverting_patch
from vrepro.search.bisect.priors import changes_aiter
from vrepro.search.bisect.question import Question, moved_pin
from vrepro.search.bisect.revert import Reverted
from vrepro.search.bisect.symptoms import SameFailure, Threshold, measures
from vrepro.search.driver import Budget, Driver, Run, Trial, Watcher
from vrepro.search.earlier import Earlier
from vrepro.search.journal import End, Journal
from vrepro.store.folders import write_whole


def _confirm(question: Question, search: Bisection, change: Change, driver: Driver) -> Confirmation:
    line, patches = question.line, []
    assert line.clone and search.symptom
    if not (patch := reverting_patch(line.clone, change, line.newest)):
        return "does_not_revert"
    if any(
        path.startswith("vllm/") or (question.compiled and changes_native_code(path)) for path in change.files
    ):
        patches.append(driver.journal.folder.resolve() / f"revert-{change.name[:9]}.patch")
        patches[0].write_bytes(patch)
    pins = moved_pin(line.clone, change) if question.aiter_repo else None
    if not (pins or (patches and b"\n@@ " in patch)):
        return "does_not_revert"  # it changed dependencies or file modes, which no patch brings back
    plan = question.plan(line.newest, pins[0] if pins else None, patches)
    reverted = Reverted(change.name, plan, search.symptom, search.chooser.belief.rates[0])
    driver.drive("revert", reverted)
    if reverted.sign in (None, Sign.SKIP):
        return "untestable" if reverted.sign else "not_run"
    return "confirmed" if reverted.sign == (Sign.BAD if line.find == "fix" else Sign.GOOD) else "refuted"


def _aiter_line(question: Question, pins: tuple[str, str], cache: Cache) -> Line:
    repo, find = question.aiter_repo or "", question.line.find
    clone = open_repository(repo, cache, *pins)
    good, bad = (resolve_commit(clone, pin, repo) for pin in (pins if find == "culprit" else pins[::-1]))
    if is_ancestor(clone, bad, good) or is_ancestor(clone, good, bad):  # a pin may move backwards
        find = "fix" if is_ancestor(clone, bad, good) else "culprit"
    line = commit_line(repo, clone, good, bad, find)
    line = line.keeping(lambda change: changes_aiter(change, compiled=question.compiled))
    if not line.changes:
        raise InputError("nothing that runs here differs between the two pins")
    return line


def _into_aiter(question: Question, search: Bisection, change: Change, line: Line, driver: Driver) -> Finding:
    """vLLM stays at the commit that moved the pin."""
    inner = Bisection(line, lambda rev: question.plan(change.name, rev), question.aim, symptom=search.symptom)
    driver.drive("aiter", inner)
    finding = finding_of(inner)
    if finding.outcome in ("bad_at_good", "not_reproduced"):
        finding.reason = "AITER's revision makes no difference: the commit's other changes do."
    return finding


def _record(trial: Trial, search: Bisection) -> RunRecord:
    result, failure = trial.result, trial.result.failure
    return RunRecord(
        id=result.id,
        stage=trial.stage,
        build=trial.key,
        verdict=result.verdict,
        sign=search.sign(result),
        title=failure.title if failure else None,
        signature=failure.signature if failure else None,
        value=measures(result).get(search.aim.metric or ""),
        seconds=result.seconds,
        reused=trial.reused,
        backend=result.backend,
    )


def _answer(question: Question, driver: Driver, earlier: Earlier, cache: Cache) -> Answer:
    """Under one backend."""
    line, scenario, first_trial = question.line, question.base.scenario, len(driver.trials)
    search = Bisection(line, question.plan, question.aim, question.native_cost)
    known = [build for build in line.builds if redact(line.spec(build)) in earlier.builds]
    driver.drive("search", search, known)
    symptom = search.symptom
    answer = Answer(
        **dict(finding_of(search)),
        scenario=scenario.name,
        profile=question.base.profile,
        backend=scenario.backend,
        symptom=str(symptom) if symptom else None,
        signature=symptom.failure.signature if isinstance(symptom, SameFailure) else None,
        threshold=symptom.value if isinstance(symptom, Threshold) else None,
        journal=str(driver.journal.path),
    )
    tried = {trial.key for trial in driver.trials[first_trial:]}
    for patch in question.carried if line.clone else ():
        count = sum(patch in question.plan(build).scenario.patches for build in tried)
        answer.notes.append(f"{Path(patch).name} applied to {count} of the {len(tried)} commits run.")
    if answer.culprit and line.repo:
        change = next(change for change in line.changes if change.name == answer.culprit)
        answer.confirmation = _confirm(question, search, change, driver)
        if question.aiter_repo and (pins := moved_pin(line.clone, change)):
            answer.notes.append(f"It moves the AITER pin from {pins[0]} to {pins[1]}.")
            try:
                aiter_line = _aiter_line(question, pins, cache)
            except (InputError, UntestableError) as error:  # vLLM's culprit stands all the same
                answer.notes.append(f"AITER's commits were not searched: {redact(str(error))}")
            else:
                answer.aiter = _into_aiter(question, search, change, aiter_line, driver)
    answer.runs = [_record(trial, search) for trial in driver.trials[first_trial:]]
    return answer


def _is_unanswered(answer: Answer) -> bool:
    """Whether the failure did not show at the bad end, or an end could not be tested."""
    is_reversed = answer.outcome == "bad_at_good" and not answer.symptom
    return answer.outcome in ("not_reproduced", "inconclusive") or is_reversed


def _answer_under_either(question: Question, driver: Driver, earlier: Earlier, cache: Cache) -> Answer:
    first = _answer(question, driver, earlier, cache)
    if not question.upstream or driver.ran_out or not _is_unanswered(first):
        return first
    driver.switch_to_upstream(first.reason)
    second = _answer(question.upstream, driver, earlier, cache)
    # A failure that only the bundled backend shows is not to be reported as absent.
    is_bundleds_own = first.symptom and not second.symptom and not driver.ran_out
    answer, other = (first, second) if is_bundleds_own else (second, first)
    answer.other_backends = {other.backend: Finding.model_validate(other.model_dump())}
    answer.runs = [*first.runs, *second.runs]
    return answer


def run_bisect(
    question: Question,
    run: Run,
    store: Path,
    cache: Cache,
    *,
    width: int = 1,
    budget: Budget | None = None,
    fresh: bool = False,
    watcher: Watcher | None = None,
    marked_nodes: Mapping[str, str] | None = None,
) -> Answer:
    """`marked_nodes` is read at the end, so `run` may add to it."""
    line, name = question.line, question.base.scenario.name
    asked = {"command": "bisect", "scenario": name, "good": line.builds[0], "bad": line.builds[-1]}
    with Journal(store, question.name, asked, fresh=fresh) as journal:
        earlier = Earlier(store, name, question.counts)
        driver = Driver(run, store, journal, earlier, width=width, budget=budget, watcher=watcher)
        answer = _answer_under_either(question, driver, earlier, cache)
        answer.cancelled = driver.cancelled
        answer.hardware = hardware_in(trial.result for trial in driver.trials)
        answer.marked_nodes = dict(marked_nodes or {})
        write_whole(journal.folder / ANSWER_FILE, answer.model_dump_json(indent=1) + "\n")
        if not driver.ran_out:
            journal.append(End(outcome=answer.outcome))
    return answer
