"""A whole triage: reproduce, find the fix, find the culprit, shrink. The answer is stored after each."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from packaging.version import Version

from vrepro.builds.cache import Cache
from vrepro.builds.releases import list_releases
from vrepro.builds.spec import parse_release
from vrepro.digests import canonical_json, digest
from vrepro.errors import InputError
from vrepro.options import Options
from vrepro.runs import Runner
from vrepro.runs.plan import pinned_spec
from vrepro.scenario import dump_yaml
from vrepro.scenario.load import FULL
from vrepro.scenario.secrets import split_secrets
from vrepro.search.bisect.build_range import Find
from vrepro.search.bisect.plan import plan_bisect
from vrepro.search.bisect.result import BisectResult
from vrepro.search.bisect.stages import run_bisect
from vrepro.search.driver import Budget, Driver, Watcher
from vrepro.search.journal import Journal
from vrepro.search.minimize.reduction import WHOLE, Reduction
from vrepro.search.triage.conclusion import conclude
from vrepro.search.triage.history import History
from vrepro.search.triage.methods import Method, methods_for, on_real_gpus
from vrepro.search.triage.model_config import find_architectures
from vrepro.search.triage.reading import Report, scenario_file
from vrepro.search.triage.reproduce import climb, first_builds, why_these_builds
from vrepro.search.triage.result import COMMENT_FILE, TRIAGE_FILE, Stage, Triage
from vrepro.search.triage.trials import Attempt, OutOfTimeError, Trials
from vrepro.store.folders import SCENARIO_FILE, write_whole

REPORTED_FILE = "reported.yaml"
_REPEATS_ON_HARDWARE = 5


@dataclass(frozen=True)
class TriagePolicy:
    repo: str | None = None
    until: Stage = "shrink"
    seconds: float | None = None
    fresh: bool = False


class TriageWatcher(Watcher):
    def stage(self, stage: Stage, label: Callable[[str], str] = str) -> None:
        """`label` turns the keys of the runs that follow into words."""

    def say(self, sentence: str) -> None: ...


def run_triage(
    report: Report,
    policy: TriagePolicy,
    options: Options,
    runner: Runner,
    cache: Cache,
    *,
    comment: Callable[[Triage], str],
    watcher: TriageWatcher | None = None,
) -> Triage:
    if build := options.get("build"):
        options = options | {"build": (build := pinned_spec(build, runner.cluster))}
    scenario = scenario_file(on_real_gpus(report)).resolve(FULL)
    asked = {
        key: str(value) for key, value in options.items() if key not in ("results", "address", "profile")
    }
    config = Path(options.get("hf_config") or "", "config.json")
    parts: list[str | bytes] = [
        canonical_json([report.scenario, asked, report.symptom.title]),
        _content(config),
        _content(config.parent),
    ]
    may_have_changed = bool(build) and not (parse_release(str(build)) or "@" in str(build))
    question = {"command": "triage", "scenario": scenario.name}
    name = f"triage-{scenario.name}-{digest(parts)}"
    with Journal(runner.store, name, question, fresh=policy.fresh or may_have_changed) as journal:
        return _Stages(
            report, policy, options, runner, cache, journal, comment, watcher or TriageWatcher()
        ).run()


def _content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""


class _Stages:
    def __init__(
        self,
        report: Report,
        policy: TriagePolicy,
        options: Options,
        runner: Runner,
        cache: Cache,
        journal: Journal,
        comment: Callable[[Triage], str],
        watcher: TriageWatcher,
    ) -> None:
        self._report, self._policy, self._options, self._runner = report, policy, options, runner
        self._cache, self._comment, self._watcher = cache, comment, watcher
        self._folder = journal.folder
        self._answer = Triage(
            name=report.scenario["name"],
            started=journal.start.at,
            outcome="untestable",
            reported=report.reported,
            notes=list(report.notes),
        )
        budget = Budget(seconds=policy.seconds, is_strict=True)
        self._driver = Driver(runner.run, runner.store, journal, None, budget=budget, watcher=watcher)
        self._trials = Trials(self._driver, runner.cluster, report.symptom, self._answer.runs)

    def run(self) -> Triage:
        answer, stages = self._answer, list(get_args(Stage))
        answer.unfinished = stages[: stages.index(self._policy.until) + 1]
        releases = [name for name in list_releases() if not Version(name).is_prerelease]
        try:
            found = self._reproduce(releases)
            self._done("reproduce")
            if found:
                history = History(
                    self._report, found, releases, self._trials, answer, self._policy.repo, self._bisect
                )
                work = {
                    "fix": history.find_fix,
                    "culprit": history.find_culprit,
                    "shrink": lambda: self._shrink(found),
                }
                for stage in list(answer.unfinished):
                    self._watcher.stage(stage)
                    said = len(answer.findings)
                    work[stage]()
                    for sentence in answer.findings[said:]:
                        self._watcher.say(sentence)
                    self._done(stage)
        except OutOfTimeError:
            self._driver.ran_out = True
        self._write_comment()
        self._driver.finish(TRIAGE_FILE, answer, answer.outcome)
        return answer

    def _done(self, stage: Stage) -> None:
        answer = self._answer
        answer.unfinished = answer.unfinished[1:] if answer.outcome == "reproduced" else []
        self._write_comment()
        write_whole(self._folder / TRIAGE_FILE, answer.model_dump_json(indent=1) + "\n")

    def _write_comment(self) -> None:
        self._answer.markdown = self._comment(self._answer)
        write_whole(self._folder / COMMENT_FILE, self._answer.markdown)

    def _methods(self) -> list[Method]:
        cluster, options, model = self._runner.cluster, self._options, self._report.scenario.get("model")
        source = options.get("hf_config") or model
        architectures = find_architectures(str(source)) if source else None
        if architectures is None and not cluster.is_embedded:
            architectures = []  # The nodes may reach what this machine cannot.
        if architectures is None and options.get("hf_config"):
            raise InputError(
                f"--hf-config: cannot get a config from {source}; give a folder that holds config.json"
            )
        if architectures is None and model:
            self._answer.notes.append(
                f"the config of {source} is out of reach, so no dry run is made; give it with --hf-config"
            )
            self._watcher.say(self._answer.notes[-1])
        return methods_for(self._report, cluster, options, architectures)

    def _reproduce(self, releases: list[str]) -> Attempt | None:
        report, answer, given = self._report, self._answer, self._options.get("build")
        methods, attempts = self._methods(), []
        builds = (
            [given]
            if given
            else first_builds(report, releases, self._policy.repo, self._cache)
            if methods
            else []
        )
        if builds and not given and (note := why_these_builds(report, builds, methods, self._policy.repo)):
            answer.notes.append(note)
            self._watcher.say(note)
        self._watcher.stage("reproduce")
        try:
            for attempt in climb(report, methods, builds, self._trials, is_given=bool(given)):
                attempts.append(attempt)  # Those made so far count when the time ends.
        finally:
            deciding = conclude(report, attempts, answer)
            if not methods:
                answer.summary = "Could not be tested: " + (
                    f"the profile {self._options['profile']} cannot show this failure here."
                    if self._options.get("profile")
                    else "the model's config is out of reach; give it with --hf-config."
                )
            self._save_reported(builds[0] if builds else None)
            if deciding and answer.outcome in ("reproduced", "other_failure"):
                self._save(split_secrets(deciding.plan.scenario)[0].to_document(), deciding.method.profile)
        self._watcher.say(answer.summary)
        return deciding if answer.outcome == "reproduced" else None

    def _save_reported(self, build: str | None) -> None:
        answer, path = self._answer, self._folder / REPORTED_FILE
        document = self._report.scenario
        if build and (not document.get("build") or self._options.get("build")):
            document = document | {"build": build}
        write_whole(path, text := dump_yaml(document))
        answer.scenario, answer.scenario_text = str(path), text
        answer.command = f"vrepro run {shlex.quote(str(path))} --repeat {_REPEATS_ON_HARDWARE}"

    def _save(self, document: dict[str, Any], profile: str) -> None:
        answer, path = self._answer, self._folder / SCENARIO_FILE
        write_whole(
            path, text := dump_yaml(document | ({} if profile == FULL else {"profiles": {profile: {}}}))
        )
        answer.scenario, answer.scenario_text = str(path), text
        answer.command = f"vrepro run {shlex.quote(str(path))} --profile {profile}"

    def _bisect(self, found: Attempt, good: str, bad: str, find: Find) -> BisectResult:
        runner, method = self._runner, found.method
        options = method.options | {"profile": method.profile}
        options.pop("build", None)
        plan = plan_bisect(
            method.file,
            runner.cluster,
            self._cache,
            good=good,
            bad=bad,
            repo=self._policy.repo,
            find=find,
            **options,
        )
        seconds = None if self._policy.seconds is None else self._driver.seconds_left()
        self._watcher.stage(find, lambda commit: commit[:9])
        budget = Budget(seconds=seconds, is_strict=True)
        result = run_bisect(plan, runner.run, runner.store, self._cache, budget=budget, watcher=self._watcher)
        self._answer.bisects.append(plan.name)
        if not result.culprit and self._driver.seconds_left() <= 0:
            raise OutOfTimeError
        return result

    def _shrink(self, found: Attempt) -> None:
        reduction, before = Reduction(found.plan, tries=1), len(self._driver.trials)
        reduction.take(WHOLE, found.result)
        self._watcher.stage("shrink", reduction.describe)
        self._driver.drive("shrink", reduction)
        for trial in self._driver.trials[before:]:
            self._trials.record("shrink", Attempt(found.method, found.build, found.plan, trial.result))
        least = reduction.answer()
        assert least.scenario
        self._save(least.scenario, found.method.profile)
        if least.outcome != "minimal":
            raise OutOfTimeError
        needed = [name.replace("flags.", "--", 1).removeprefix("env.") for name in least.needed]
        self._answer.findings.append(
            f"It needs {', '.join(needed)}."
            if needed
            else "It needs no flag or variable: the model alone does it."
        )
