"""The plan of a bisect, which is made and checked before anything runs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack

from vrepro.builds import PINNED_RELEASE
from vrepro.builds.aiter import PINNED, UPSTREAM_AITER, parse_aiter, pin_at
from vrepro.builds.cache import Cache
from vrepro.builds.spec import parse_release
from vrepro.builds.trees import BASE_DOCKERFILE
from vrepro.cluster.cluster import Cluster
from vrepro.digests import digest
from vrepro.errors import InputError, UntestableError
from vrepro.gpus import is_amd
from vrepro.options import Options
from vrepro.records import Result
from vrepro.redaction import redact
from vrepro.runs import Plan
from vrepro.scenario import ScenarioFile
from vrepro.search.backends import plan_with_fallback
from vrepro.search.bisect.bisection import BisectTarget
from vrepro.search.bisect.build_range import BuildRange, Find, Revision
from vrepro.search.bisect.history import range_between
from vrepro.search.bisect.patching import patch_applies
from vrepro.search.bisect.priors import changes_tests, changes_what_runs
from vrepro.search.earlier import fingerprint

# What a build with other compiled code costs, in runs: a wheel to install or a compile; a release's download.
_NATIVE_BUILD_COST, _DOWNLOAD_COST = 3.0, 0.3
_SAME_FAILURE = BisectTarget()


@dataclass(frozen=True)
class BisectPlan:
    base: Plan
    build_range: BuildRange
    target: BisectTarget
    devices: frozenset[str] = frozenset()
    """The GPU models that its runs may get."""
    carried: tuple[str, ...] = ()
    """The --patch files. A commit to which one does not apply runs without it."""
    upstream: "BisectPlan | None" = None
    """The same under the upstream backend, to go on with if the bundled one gives no answer."""

    @property
    def compiled(self) -> bool:
        return any(map(is_amd, self.devices))

    @property
    def native_cost(self) -> float:
        return _NATIVE_BUILD_COST if self.compiled else 0.0 if self.build_range.repo else _DOWNLOAD_COST

    @property
    def aiter_repo(self) -> str | None:
        """Set when each commit runs with the AITER that it pins."""
        spec = parse_aiter(self.base.scenario.aiter) if self.base.scenario.aiter else None
        return spec.repo if spec and spec.rev == PINNED else None

    @property
    def name(self) -> str:
        """The journal's name. It leaves out the confidence and the budget, so that they can be raised."""
        ends = [redact(self.build_range.spec(self.build_range.builds[end])) for end in (0, -1)]
        target = [self.build_range.find, str(self.target.metric), str(self.target.any_failure)]
        target += filter(None, [self.target.signature])
        key = digest([fingerprint(self.base), *ends, *target, *sorted(self.devices)])
        return f"bisect-{self.base.scenario.name}-{key}"

    def plan(self, build: str, aiter: str | None = None, first_patches: Sequence[Path] = ()) -> Plan:
        scenario, clone = self.base.scenario, self.build_range.clone
        left_out = [patch for patch in self.carried if clone and not patch_applies(clone, build, patch)]
        patches = [patch for patch in scenario.patches if patch not in left_out]
        update = {
            "build": self.build_range.spec(build),
            "aiter": f"{self.aiter_repo}@{aiter}" if aiter else scenario.aiter,
            "patches": [*map(str, first_patches), *patches],
        }
        base = self.base
        return Plan(
            scenario.model_copy(update=update),
            base.profile,
            deviations=base.deviations,
            stands_in=base.stands_in,
        )

    def counts(self, earlier: Result) -> bool:
        """Timings from another day, runs on other GPUs and runs with a branch of AITER are no evidence."""
        if (aiter := self.base.scenario.aiter) and not re.search(f"@({PINNED}|[0-9a-f]{{7,40}})$", aiter):
            return False
        tests = self.base.scenario.tests_from
        if tests and not (parse_release(tests) or re.search("@[0-9a-f]{7,40}$", tests)):
            return False  # A checkout or a branch held other tests on that day.
        return not self.target.is_timing and (not self.devices or earlier.hardware.device in self.devices)


def moved_pin(clone: Path | None, change: Revision) -> tuple[str, str] | None:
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


def _with_only_what_runs(bisect_plan: BisectPlan) -> BisectPlan:
    build_range, base = bisect_plan.build_range, bisect_plan.base
    if not build_range.repo:
        if bisect_plan.aiter_repo:
            raise InputError("a release does not say which AITER it pins; add --repo, or give --aiter")
        return bisect_plan
    bumps = {change.name for change in build_range.changes if moved_pin(build_range.clone, change)}
    if bumps and bisect_plan.compiled and not base.scenario.aiter:
        pinned = base.scenario.model_copy(update={"aiter": f"{UPSTREAM_AITER}@{PINNED}"})
        bisect_plan = replace(bisect_plan, base=replace(base, scenario=pinned))
    followed = bumps if bisect_plan.aiter_repo else set()
    if base.scenario.uses_source_tree and not base.scenario.tests_from:
        followed = followed | {change.name for change in build_range.changes if changes_tests(change)}
    build_range = build_range.keeping(
        lambda change: change.name in followed or changes_what_runs(change, compiled=bisect_plan.compiled)
    )
    if bumps and not bisect_plan.base.scenario.aiter:
        note = f"The AITER pin moves in {len(bumps)} of the commits; only --aiter-repo follows it."
        build_range = replace(build_range, notes=(*build_range.notes, note))
    if not build_range.changes:
        notes = " ".join(build_range.notes)
        raise InputError(f"nothing that runs here differs between --good and --bad. {notes}")
    return replace(bisect_plan, build_range=build_range)


def plan_bisect(
    file: ScenarioFile,
    cluster: Cluster,
    cache: Cache,
    *,
    good: str,
    bad: str,
    repo: str | None = None,
    find: Find = "culprit",
    target: BisectTarget = _SAME_FAILURE,
    hold_tests: bool = False,
    **options: Unpack[Options],
) -> BisectPlan:
    """`cache` holds a clone of a repository given by URL, and must stay open during the search."""
    # Each run gets its own build later.
    base, upstream = plan_with_fallback(file, cluster, options | {"build": PINNED_RELEASE})
    if hold_tests and not base.scenario.uses_source_tree:
        raise InputError(f"--hold-tests needs a pytest step, and {base.scenario.name} has none")
    devices, build_range = _devices(base, cluster), range_between(good, bad, repo, find, cache)
    carried = tuple(str(Path(path).resolve()) for path in options.get("patches", ()))

    def of(plan: Plan, fallback: BisectPlan | None = None) -> BisectPlan:
        if hold_tests:
            held = {"tests_from": build_range.spec(build_range.builds[-1])}
            plan = replace(plan, scenario=plan.scenario.model_copy(update=held))
        return _with_only_what_runs(BisectPlan(plan, build_range, target, devices, carried, fallback))

    return of(base, of(upstream) if upstream else None)
