"""`sweep --bisect`: a search between the build before each change and tonight's."""

from collections.abc import Callable
from pathlib import Path

from packaging.version import Version

from vrepro.builds.cache import Cache
from vrepro.builds.repositories import find_commit, is_ancestor, open_repository
from vrepro.builds.spec import UPSTREAM, Checkout, Commit, Release, parse_spec
from vrepro.errors import InputError, UntestableError
from vrepro.judge.failures import check_of, failures_of
from vrepro.nights.summary import Change
from vrepro.records import BuildRecord, Result
from vrepro.redaction import redact
from vrepro.runs import Runner
from vrepro.search.bisect.bisection import BisectTarget
from vrepro.search.bisect.build_range import Find, short
from vrepro.search.bisect.plan import BisectPlan, plan_bisect
from vrepro.search.bisect.result import BisectResult
from vrepro.search.bisect.stages import run_bisect
from vrepro.search.driver import Budget, Watcher
from vrepro.search.room import search_width
from vrepro.search.sweep.cells import SweepCell, SweepSelection
from vrepro.store.folders import read_result

_MOST_RUNS = 60
_KV_CACHE = ("kv_cache_gib", "kv_cache_tokens")


def _repository(builds: tuple[BuildRecord, BuildRecord]) -> str:
    for spec in (parse_spec(build.spec) for build in builds if build.spec != "default"):
        if isinstance(spec, Commit | Checkout):
            return spec.repo if isinstance(spec, Commit) else str(spec.path)
    return UPSTREAM


def _ends(
    good: BuildRecord, bad: BuildRecord, repo: str | None, cache: Cache
) -> tuple[str, str, str | None, Find]:
    if good.id == bad.id:
        raise InputError("the build is the same, so the machine or chance made the difference")
    if good.modified or bad.modified or good.patches != bad.patches:
        raise InputError("the builds differ by patches or uncommitted changes; use `vrepro compare`")
    if not repo and all(isinstance(parse_spec(build.spec), Release) for build in (good, bad)):
        return good.spec, bad.spec, None, "culprit" if Version(good.spec) < Version(bad.spec) else "fix"
    if not (good.commit and bad.commit):
        raise InputError("a build does not say which commit it is")
    repo = repo or _repository((bad, good))
    clone = open_repository(repo, cache, good.commit, bad.commit)
    is_known = all(find_commit(clone, commit) for commit in (good.commit, bad.commit))
    is_fix = is_known and is_ancestor(clone, bad.commit, good.commit)
    return good.commit, bad.commit, repo, "fix" if is_fix else "culprit"


def _stopped_early(result: Result) -> bool:
    return any(step.metrics.get("stopped_early") for step in result.steps)


def _subject(change: Change, cell: SweepCell, bad: Result, metric: str | None) -> object:
    """Equal for changes that one search explains."""
    failure = next((one for one in failures_of(bad) if one.signature == change.signature), None)
    if not metric and (check := failure and check_of(failure, bad)):
        metric = f"{check.step}.{check.name}" if check.step else check.name
    if not metric:
        return change.signature
    # An eval's shift is named `accuracy` whatever its step, and the KV cache has one size in two units.
    return cell.key, "kv_cache" if metric in _KV_CACHE else "accuracy" if metric.endswith(
        ".accuracy"
    ) else metric


def _culprit_sentence(change: Change, answer: BisectResult) -> str:
    turn = short(answer.culprit or "") + "".join(f" ({commit.subject})" for commit in answer.commits[:1])
    if change.culprit == answer.culprit:
        return f"It {'was brought in' if change.is_bad else 'was fixed'} by {turn}."
    last = f"Tonight's build is the older one. {short(change.culprit or '')} is the last build like it"
    return f"{last}, and {turn} {'fixed this' if change.is_bad else 'made it worse'}."


class Culprits:
    def __init__(
        self,
        selection: SweepSelection,
        runner: Runner,
        cache: Cache,
        repo: str | None,
        seconds_left: Callable[[], float],
        watch: Callable[[BisectPlan], Watcher],
    ) -> None:
        self._selection, self._runner, self._cache, self._repo = selection, runner, cache, repo
        self._seconds_left, self._watch = seconds_left, watch
        self._searched: dict[tuple[object, ...], Change] = {}

    def add_to(self, change: Change, cell: SweepCell) -> None:
        """Under one backend, a crash in many scenarios shares one search, as do a metric and its limit."""
        store = self._runner.store
        try:
            if not (change.since and change.run):
                raise InputError("no earlier build is known to be good")
            before, tonight = read_result(store / change.since), read_result(store / change.run)
            good, bad = (before, tonight) if change.is_bad else (tonight, before)
            metric = change.metric or ("accuracy" if _stopped_early(bad) else None)
            subject = _subject(change, cell, bad, metric)
            if (key := (subject, change.backend, good.build.id, bad.build.id)) not in self._searched:
                self._search(change, cell, good, bad, metric)
                self._searched[key] = change
        except (InputError, UntestableError) as error:
            change.bisect_note = f"not bisected: {redact(str(error)).splitlines()[0]}"
            return
        for field in ("culprit", "bisect", "bisect_note"):
            setattr(change, field, getattr(self._searched[key], field))

    def _search(self, change: Change, cell: SweepCell, good: Result, bad: Result, metric: str | None) -> None:
        if (seconds := self._seconds_left()) <= 0:
            raise UntestableError("the sweep's time was up")
        runner, cluster = self._runner, self._runner.cluster
        good_end, bad_end, repo, find = _ends(good.build, bad.build, self._repo, self._cache)
        is_first = metric or (bad.failure and bad.failure.signature == change.signature)
        plan = plan_bisect(
            cell.file,
            cluster,
            self._cache,
            good=good_end,
            bad=bad_end,
            repo=repo,
            find=find,
            target=BisectTarget(metric, signature=None if is_first else change.signature),
            **self._selection.options | {"profile": cell.plan.profile, "backend": cell.plan.scenario.backend},
        )
        answer = run_bisect(
            plan,
            runner.run,
            runner.store,
            self._cache,
            width=search_width(cluster, plan.base),
            budget=Budget(_MOST_RUNS, seconds, is_strict=True),
            watcher=self._watch(plan),
            marked_nodes=cluster.bad_nodes.reasons,
        )
        change.bisect, change.bisect_note = Path(answer.journal).parent.name, answer.reason
        if not answer.culprit:
            return
        change.culprit = answer.culprit
        if change.is_bad != (find == "culprit"):  # tonight's build is the older one
            whole = plan.build_range.whole or plan.build_range
            position = [one.name for one in whole.changes].index(answer.culprit)
            change.culprit = whole.builds[position + change.is_bad]
        change.bisect_note = _culprit_sentence(change, answer)
