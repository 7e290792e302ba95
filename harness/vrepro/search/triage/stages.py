"""A whole triage: reproduce, find the fix, find the culprit, shrink. The answer is stored after each."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from vrepro.builds.cache import Cache
from vrepro.builds.spec import parse_release
from vrepro.digests import canonical_json, digest
from vrepro.errors import InputError
from vrepro.options import Options
from vrepro.records import BuildRecord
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
from vrepro.search.triage.conclusion import add_workaround, conclude
from vrepro.search.triage.history import History
from vrepro.search.triage.methods import Method, methods_for, on_real_gpus
from vrepro.search.triage.model_config import architectures_of
from vrepro.search.triage.portable import portable
from vrepro.search.triage.reading import Report, scenario_file
from vrepro.search.triage.reproduce import Climb
from vrepro.search.triage.result import COMMENT_FILE, TRIAGE_FILE, Stage, Triage
from vrepro.search.triage.trials import Attempt, OutOfTimeError, Trials
from vrepro.search.triage.understanding import as_reported, understood
from vrepro.search.triage.workarounds import try_workarounds
from vrepro.store.folders import SCENARIO_FILE, write_whole

REPORTED_FILE = "reported.yaml"
_REPEATS_ON_HARDWARE = "5"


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
        report.builds.likeliest = [build]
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
        try:
            found = self._reproduce()
            self._done("reproduce")
            if found:
                releases = self._report.builds.releases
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

    def _architectures(self) -> list[str] | None:
        """None if the model's config cannot be had."""
        config, model = self._report.config, self._report.scenario.get("model")
        if config is not None or not self._runner.cluster.is_embedded:
            return architectures_of(config or {})  # The nodes may reach what this machine cannot.
        if source := self._options.get("hf_config"):
            raise InputError(
                f"--hf-config: cannot get a config from {source}; give a folder that holds config.json"
            )
        if model:
            self._note(
                f"the config of {model} is out of reach, so no dry run is made; give it with --hf-config"
            )
        return None

    def _note(self, note: str | None) -> None:
        if note:
            self._answer.notes.append(note)
            self._watcher.say(note)

    def _reproduce(self) -> Attempt | None:
        answer, architectures = self._answer, self._architectures()

        def methods_of(report: Report) -> list[Method]:
            return methods_for(report, self._runner.cluster, self._options, architectures)

        if methods := methods_of(self._report):
            is_described = not all(method.is_real for method in methods)
            self._note(self._report.builds.why(self._report.machine, is_described=is_described))
        self._watcher.stage("reproduce")
        climb = Climb(self._report, methods_of, self._trials, is_given=bool(self._options.get("build")))
        try:
            climb.run()
        finally:  # The attempts made so far count when the time ends.
            self._report = report = climb.report
            answer.findings += climb.corrections
            answer.understood = understood(report)
            deciding = conclude(report, climb.attempts, answer)
            if not methods:
                answer.summary = "Could not be tested: " + (
                    f"the profile {self._options['profile']} cannot show this failure here."
                    if self._options.get("profile")
                    else "the model's config is out of reach; give it with --hf-config."
                )
            self._save(REPORTED_FILE, as_reported(report, self._options), "--repeat", _REPEATS_ON_HARDWARE)
            if deciding and answer.outcome in ("reproduced", "other_failure"):
                self._save_failing(split_secrets(deciding.plan.scenario)[0].to_document(), deciding)
        if deciding and answer.outcome in ("reproduced", "not_reproduced"):
            for tried in try_workarounds(report, deciding, methods_of, self._trials):
                add_workaround(report, tried, answer)
        for sentence in [answer.summary, *answer.findings]:
            self._watcher.say(sentence)
        return deciding if answer.outcome == "reproduced" else None

    def _save(
        self, name: str, document: dict[str, Any], *options: str, ran: BuildRecord | None = None
    ) -> None:
        answer, path = self._answer, self._folder / name
        write_whole(path, text := dump_yaml(document))
        answer.scenario, answer.scenario_text = str(path), text
        answer.command = shlex.join(["vrepro", "run", str(path), *options])
        posted, more = portable(document, ran)
        answer.posted_scenario = dump_yaml(posted)
        answer.posted_command = shlex.join(["vrepro", "run", SCENARIO_FILE, *options, *more])

    def _save_failing(self, document: dict[str, Any], found: Attempt) -> None:
        profile = found.method.profile
        document = document | ({} if profile == FULL else {"profiles": {profile: {}}})
        self._save(SCENARIO_FILE, document, "--profile", profile, ran=found.result.build)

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
        self._save_failing(least.scenario, found)
        if least.outcome != "minimal":
            raise OutOfTimeError
        needed = [name.replace("flags.", "--", 1).removeprefix("env.") for name in least.needed]
        self._answer.findings.append(
            f"It needs {', '.join(needed)}."
            if needed
            else "It needs no flag or variable: the model alone does it."
        )
