"""What a bisect is asked, worked out and checked before anything runs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from vrepro.builds import PINNED_RELEASE
from vrepro.builds.aiter import PINNED, UPSTREAM_AITER, aiter_option, parse_aiter, pin_at
from vrepro.builds.cache import Cache
from vrepro.builds.trees import BASE_DOCKERFILE
from vrepro.cluster.cluster import Cluster
from vrepro.diagnose.secrets import redact
from vrepro.digests import digest
from vrepro.errors import InputError, UntestableError
from vrepro.gpus import ACCELERATORS
from vrepro.records import Result
from vrepro.runs import Plan, plan_run
from vrepro.scenario import ScenarioFile
from vrepro.search.backends import also_tries_upstream
from vrepro.search.bisect.bisection import Aim
from vrepro.search.bisect.history import line_between
from vrepro.search.bisect.line import Change, Find, Line
from vrepro.search.bisect.patching import patch_applies
from vrepro.search.bisect.priors import changes_what_runs
from vrepro.search.earlier import fingerprint

# What a build with other compiled code costs, in runs: a wheel to install or a compile; a release's download.
_NATIVE_BUILD_COST, _DOWNLOAD_COST = 3.0, 0.3
_SAME_ON_ANY_DAY = ("kv_cache_tokens", "kv_cache_gib", "accuracy", "graphs_captured", "memory_faults")


@dataclass(frozen=True)
class Question:
    base: Plan
    line: Line
    aim: Aim
    devices: frozenset[str] = frozenset()
    """The GPU models that its runs may get."""
    carried: tuple[str, ...] = ()
    """Those of the base's patches that a commit goes without if they do not apply: it needs no such fix."""
    upstream: "Question | None" = None
    """The same under the upstream backend, to go on with if the bundled one gives no answer."""

    @property
    def compiled(self) -> bool:
        return bool(self.devices & ACCELERATORS.keys())

    @property
    def native_cost(self) -> float:
        return _NATIVE_BUILD_COST if self.compiled else 0.0 if self.line.repo else _DOWNLOAD_COST

    @property
    def aiter_repo(self) -> str | None:
        """Set when each commit runs with the AITER that it pins."""
        spec = parse_aiter(self.base.scenario.aiter) if self.base.scenario.aiter else None
        return spec.repo if spec and spec.rev == PINNED else None

    @property
    def name(self) -> str:
        """Of its journal. The confidence and the budget are no part of it, so that they can be raised."""
        ends = [redact(self.line.spec(self.line.builds[end])) for end in (0, -1)]
        aim = [self.line.find, str(self.aim.metric), str(self.aim.any_failure)]
        key = digest([fingerprint(self.base), *ends, *aim, *sorted(self.devices)])
        return f"bisect-{self.base.scenario.name}-{key}"

    def plan(self, build: str, aiter: str | None = None, first_patches: Sequence[Path] = ()) -> Plan:
        scenario, clone = self.base.scenario, self.line.clone
        left_out = [patch for patch in self.carried if clone and not patch_applies(clone, build, patch)]
        patches = [patch for patch in scenario.patches if patch not in left_out]
        update = {
            "build": self.line.spec(build),
            "aiter": f"{self.aiter_repo}@{aiter}" if aiter else scenario.aiter,
            "patches": [*map(str, first_patches), *patches],
        }
        return Plan(scenario.model_copy(update=update), self.base.profile, deviations=self.base.deviations)

    def counts(self, earlier: Result) -> bool:
        """Timings from another day, runs on other GPUs and runs with a branch of AITER are no evidence."""
        if (aiter := self.base.scenario.aiter) and not re.search(f"@({PINNED}|[0-9a-f]{{7,40}})$", aiter):
            return False
        is_comparable = not self.aim.metric or self.aim.metric.endswith(_SAME_ON_ANY_DAY)
        return is_comparable and (not self.devices or earlier.hardware.device in self.devices)


def moved_pin(clone: Path | None, change: Change) -> tuple[str, str] | None:
    """AITER's revisions before and after the commit, if they differ."""
    if not clone or BASE_DOCKERFILE not in change.files:
        return None
    before, after = pin_at(clone, f"{change.name}^"), pin_at(clone, change.name)
    return (before, after) if before and after and before != after else None


def _devices(plan: Plan, cluster: Cluster) -> frozenset[str]:
    needs = plan.scenario.needs
    if lacking := cluster.lacks(needs):
        raise UntestableError(f"profile '{plan.profile}' {lacking}; use another --profile or --address")
    names = {gpus.name for gpus in cluster.nodes() if gpus.name} if needs.gpus else set()
    return frozenset(names & set(needs.accelerator or names))


def _with_only_what_runs(question: Question) -> Question:
    line, base = question.line, question.base
    if not line.repo:
        if question.aiter_repo:
            raise InputError(
                "a release does not say which AITER it pins; add --repo, or name one with --aiter"
            )
        return question
    bumps = {change.name for change in line.changes if moved_pin(line.clone, change)}
    if bumps and question.compiled and not base.scenario.aiter:
        pinned = base.scenario.model_copy(update={"aiter": f"{UPSTREAM_AITER}@{PINNED}"})
        question = replace(question, base=replace(base, scenario=pinned))
    followed = bumps if question.aiter_repo else set()
    line = line.keeping(
        lambda change: change.name in followed or changes_what_runs(change, compiled=question.compiled)
    )
    if bumps and not question.base.scenario.aiter:
        note = f"The AITER pin moves in {len(bumps)} of the commits; only --aiter-repo follows it."
        line = replace(line, notes=(*line.notes, note))
    if not line.changes:
        raise InputError(" ".join(["nothing that runs here differs between --good and --bad.", *line.notes]))
    return replace(question, line=line)


def ask(
    file: ScenarioFile,
    cluster: Cluster,
    cache: Cache,
    *,
    good: str,
    bad: str,
    repo: str | None = None,
    find: Find = "culprit",
    aim: Aim | None = None,
    profile: str | None = None,
    backend: str | None = None,
    patches: Sequence[Path] = (),
    aiter: str | None = None,
    aiter_repo: str | None = None,
    settings: Sequence[str] = (),
) -> Question:
    """`cache` holds a clone of a repository given by URL, and must stay open during the search."""

    def under(backend: str | None) -> Plan:
        return plan_run(
            file,
            cluster,
            profile=profile,
            backend=backend,
            build=PINNED_RELEASE,  # each run gets its own
            patches=patches,
            aiter=aiter_option(aiter, aiter_repo),
            settings=settings,
        )

    base = under(backend)
    devices = _devices(base, cluster)
    line, carried = line_between(good, bad, repo, find, cache), tuple(str(path.resolve()) for path in patches)
    question = Question(base, line, aim or Aim(), devices, carried)
    if also_tries_upstream(base, backend, settings):
        upstream = _with_only_what_runs(replace(question, base=under("upstream")))
        question = replace(question, upstream=upstream)
    return _with_only_what_runs(question)
