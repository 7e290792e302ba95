"""A whole bisect: the search, the confirming revert, and the way on into AITER's commits."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from vrepro.builds.cache import Cache
from vrepro.builds.repositories import is_ancestor, open_repository, resolve_commit
from vrepro.builds.trees import changes_native_code
from vrepro.errors import InputError, UntestableError
from vrepro.records import hardware_in
from vrepro.redaction import redact
from vrepro.runs import Plan
from vrepro.search.bisect.bisection import Bisection
from vrepro.search.bisect.build_range import BuildRange, Revision
from vrepro.search.bisect.chooser import BisectVerdict
from vrepro.search.bisect.dry_lead import DryLead, RunOnce
from vrepro.search.bisect.findings import range_result
from vrepro.search.bisect.history import commit_range
from vrepro.search.bisect.patching import reverting_patch
from vrepro.search.bisect.plan import BisectPlan, moved_pin
from vrepro.search.bisect.priors import changes_aiter
from vrepro.search.bisect.repeated import Repeated
from vrepro.search.bisect.result import ANSWER_FILE, BisectResult, Confirmation, RangeResult, RunRecord
from vrepro.search.bisect.symptoms import SameFailure, Threshold, measures
from vrepro.search.driver import Budget, Driver, Run, Trial, Watcher
from vrepro.search.earlier import Earlier
from vrepro.search.journal import Journal


def _confirm(plan: BisectPlan, search: Bisection, change: Revision, driver: Driver) -> Confirmation:
    build_range, patches = plan.build_range, []
    assert build_range.clone and search.symptom
    if not (patch := reverting_patch(build_range.clone, change, build_range.newest)):
        return "does_not_revert"
    if any(
        path.startswith("vllm/") or (plan.compiled and changes_native_code(path)) for path in change.files
    ):
        patches.append(driver.journal.folder.resolve() / f"revert-{change.name[:9]}.patch")
        patches[0].write_bytes(patch)
    pins = moved_pin(build_range.clone, change) if plan.aiter_repo else None
    if not (pins or (patches and b"\n@@ " in patch)):
        return "does_not_revert"  # it changed dependencies or file modes, which no patch brings back
    run = plan.plan(build_range.newest, pins[0] if pins else None, patches)
    reverted = Repeated(change.name, run, search.symptom, search.chooser.belief.rates[0])
    driver.drive("revert", reverted)
    if reverted.sign in (None, BisectVerdict.SKIP):
        return "untestable" if reverted.sign else "not_run"
    return (
        "confirmed"
        if reverted.sign == (BisectVerdict.BAD if build_range.find == "fix" else BisectVerdict.GOOD)
        else "refuted"
    )


def _with_real_neighbours(search: Bisection, plan: Callable[[str], Plan], driver: Driver) -> Bisection:
    """Runs the culprit's real parent. If that disagrees, it searches the commits that were dropped."""
    build_range, conclusion = search.build_range, search.conclusion()
    if not (conclusion and conclusion.outcome == "found" and search.symptom):
        return search
    position = conclusion.suspects[0]
    around = build_range.around(change := build_range.changes[position - 1])
    at, rate = around.changes.index(change), search.chooser.belief.rates[0]
    for build, expected in (
        (around.builds[at], BisectVerdict.GOOD),
        (around.builds[at + 1], BisectVerdict.BAD),
    ):
        if build in build_range.builds:
            continue
        side = Repeated(build, plan(build), search.symptom, rate)
        driver.drive("parent", side)
        if side.sign != expected:
            inner = Bisection(around, plan, search.target, symptom=search.symptom)
            for end, results in ((0, search.at(position - 1)), (-1, search.at(position))):
                for result in results:
                    inner.take(around.builds[end], result)
            driver.drive("dropped", inner)
            return inner
    return search


def _aiter_range(plan: BisectPlan, pins: tuple[str, str], cache: Cache) -> BuildRange:
    repo, find = plan.aiter_repo or "", plan.build_range.find
    clone = open_repository(repo, cache, *pins)
    good, bad = (resolve_commit(clone, pin, repo) for pin in (pins if find == "culprit" else pins[::-1]))
    if is_ancestor(clone, bad, good) or is_ancestor(clone, good, bad):  # a pin may move backwards
        find = "fix" if is_ancestor(clone, bad, good) else "culprit"
    build_range = commit_range(repo, clone, good, bad, find)
    build_range = build_range.keeping(lambda change: changes_aiter(change, compiled=plan.compiled))
    if not build_range.changes:
        raise InputError("nothing that runs here differs between the two pins")
    return build_range


def _into_aiter(
    plan: BisectPlan, search: Bisection, change: Revision, build_range: BuildRange, driver: Driver
) -> RangeResult:
    """vLLM stays at the commit that moved the pin."""
    inner = Bisection(build_range, at := partial(plan.plan, change.name), plan.target, symptom=search.symptom)
    driver.drive("aiter", inner)
    finding = range_result(_with_real_neighbours(inner, at, driver))
    if finding.outcome in ("bad_at_good", "not_reproduced"):
        finding.reason = "AITER's revision makes no difference: the commit's other changes do."
    return finding


def _dry_lead(plan: BisectPlan, driver: Driver) -> DryLead | None:
    if not (dry := plan.dry):
        return None
    if not plan.searches_dry_first:
        once = RunOnce(bad_end := dry.build_range.builds[-1], dry.plan(bad_end))
        driver.drive("dry", once)
        return DryLead(once.results)
    search = Bisection(dry.build_range, dry.plan, dry.target, store=driver.store)
    driver.drive("dry", search)
    return DryLead(search.at(len(dry.build_range.changes)), True, range_result(search).culprit)


def _record(trial: Trial, search: Bisection) -> RunRecord:
    result, failure = trial.result, trial.result.failure
    return RunRecord(
        id=result.id,
        stage=trial.stage,
        build=trial.key,
        verdict=result.verdict,
        sign=search.classify(result),
        title=failure.title if failure else None,
        signature=failure.signature if failure else None,
        value=measures(result).get(search.target.metric or ""),
        seconds=result.seconds,
        reused=trial.reused,
        backend=result.backend,
    )


def _answer(plan: BisectPlan, driver: Driver, earlier: Earlier, cache: Cache) -> BisectResult:
    """Runs the whole search under one backend."""
    build_range, scenario, first_trial = (plan.build_range, plan.base.scenario, len(driver.trials))
    lead = _dry_lead(plan, driver)
    search = Bisection(
        build_range, plan.plan, plan.target, plan.native_cost, store=driver.store, dry_lead=lead
    )
    known = [build for build in build_range.builds if redact(build_range.spec(build)) in earlier.builds]
    driver.drive("search", search, known)
    closest = _with_real_neighbours(search, plan.plan, driver)
    symptom = search.symptom
    answer = BisectResult(
        **dict(range_result(closest)),
        scenario=scenario.name,
        profile=plan.base.profile,
        backend=scenario.backend,
        symptom=str(symptom) if symptom else None,
        signature=symptom.failure.signature if isinstance(symptom, SameFailure) else None,
        threshold=symptom.value if isinstance(symptom, Threshold) else None,
        journal=str(driver.journal.path),
    )
    answer.good, answer.bad = build_range.builds[0], build_range.builds[-1]
    if search.dry_lead:
        answer.notes.append("The failure also shows in a dry run, which needs no GPU.")
    elif plan.searches_dry_first:
        answer.notes.append("No dry run showed this failure, so the GPUs made the whole search.")
    tried = {trial.key for trial in driver.trials[first_trial:] if trial.stage != "dry"}
    for patch in plan.carried if build_range.clone else ():
        count = sum(patch in plan.plan(build).scenario.patches for build in tried)
        answer.notes.append(f"{Path(patch).name} applied to {count} of the {len(tried)} commits run.")
    if answer.culprit and build_range.repo:
        change = next(change for change in closest.build_range.changes if change.name == answer.culprit)
        answer.confirmation = _confirm(plan, search, change, driver)
        if plan.aiter_repo and (pins := moved_pin(build_range.clone, change)):
            answer.notes.append(f"It moves the AITER pin from {pins[0]} to {pins[1]}.")
            try:
                aiter_range = _aiter_range(plan, pins, cache)
            except (InputError, UntestableError) as error:  # vLLM's culprit stands all the same
                answer.notes.append(f"AITER's commits were not searched: {redact(str(error))}")
            else:
                answer.aiter = _into_aiter(plan, search, change, aiter_range, driver)
    answer.runs = [_record(trial, search) for trial in driver.trials[first_trial:]]
    return answer


def _is_unanswered(answer: BisectResult) -> bool:
    """Whether the failure did not show at the bad end, or an end could not be tested."""
    is_reversed = answer.outcome == "bad_at_good" and not answer.symptom
    return answer.outcome in ("not_reproduced", "inconclusive") or is_reversed


def _answer_under_either(plan: BisectPlan, driver: Driver, earlier: Earlier, cache: Cache) -> BisectResult:
    first = _answer(plan, driver, earlier, cache)
    if not plan.upstream or driver.ran_out or not _is_unanswered(first):
        return first
    driver.switch_to_upstream(first.reason)
    second = _answer(plan.upstream, driver, earlier, cache)
    # A failure that only the bundled backend shows is not to be reported as absent.
    is_bundleds_own = first.symptom and not second.symptom and not driver.ran_out
    answer, other = (first, second) if is_bundleds_own else (second, first)
    answer.other_backends = {other.backend: RangeResult.model_validate(other.model_dump())}
    answer.runs = [*first.runs, *second.runs]
    return answer


def run_bisect(
    plan: BisectPlan,
    run: Run,
    store: Path,
    cache: Cache,
    *,
    width: int = 1,
    budget: Budget | None = None,
    fresh: bool = False,
    watcher: Watcher | None = None,
    marked_nodes: Mapping[str, str] | None = None,
) -> BisectResult:
    """`marked_nodes` is read at the end, so `run` may add to it."""
    build_range, name = plan.build_range, plan.base.scenario.name
    asked = {
        "command": "bisect",
        "scenario": name,
        "good": build_range.builds[0],
        "bad": build_range.builds[-1],
    }
    with Journal(store, plan.name, asked, fresh=fresh) as journal:
        earlier = Earlier(store, name, plan.counts)
        driver = Driver(run, store, journal, earlier, width=width, budget=budget, watcher=watcher)
        answer = _answer_under_either(plan, driver, earlier, cache)
        answer.cancelled = driver.cancelled
        answer.hardware = hardware_in(trial.result for trial in driver.trials)
        answer.marked_nodes = dict(marked_nodes or {})
        driver.finish(ANSWER_FILE, answer, answer.outcome)
    return answer
