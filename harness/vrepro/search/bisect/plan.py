"""The plan of a bisect, which is made and checked before anything runs."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack

import numpy as np

from vrepro.builds import PINNED_RELEASE
from vrepro.builds.aiter import PINNED, UPSTREAM_AITER, parse_aiter, pin_at
from vrepro.builds.cache import Cache
from vrepro.builds.trees import BASE_DOCKERFILE, needs_own_build, uses_rust
from vrepro.builds.wheels import UnreadableIndexError, index_of
from vrepro.cluster.cluster import Cluster
from vrepro.digests import digest
from vrepro.errors import InputError, UntestableError
from vrepro.gpus import is_amd
from vrepro.options import Options
from vrepro.records import Result
from vrepro.redaction import redact
from vrepro.runs import Plan, plan_run
from vrepro.runs.identity import run_identity
from vrepro.scenario import ScenarioFile
from vrepro.search.backends import plan_with_fallback
from vrepro.search.bisect.belief import Floats
from vrepro.search.bisect.bisection import BisectTarget
from vrepro.search.bisect.build_range import BuildRange, Find, Revision
from vrepro.search.bisect.history import range_between
from vrepro.search.bisect.patching import patch_applies
from vrepro.search.bisect.priors import changes_tests, changes_what_runs
from vrepro.search.bisect.wheels import builds_with_wheels

# What a build with other compiled code costs, in runs. A compile waits until the wheels tell little more.
WHEEL_COST, COMPILE_COST, UNKNOWN_COST, _DOWNLOAD_COST = 0.5, 20.0, 3.0, 0.3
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
    with_wheels: frozenset[str] | None = None
    """The commits that have a ROCm wheel or can borrow one, if the index was asked."""
    dry: "BisectPlan | None" = None
    """The same as dry runs, for a search on AMD GPUs."""
    searches_dry_first: bool = False

    @property
    def compiled(self) -> bool:
        return any(map(is_amd, self.devices))

    @property
    def native_cost(self) -> Floats | float:
        if (with_wheels := self.with_wheels) is not None:
            return np.where(
                [build in with_wheels for build in self.build_range.builds], WHEEL_COST, COMPILE_COST
            )
        return UNKNOWN_COST if self.compiled else 0.0 if self.build_range.repo else _DOWNLOAD_COST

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
        key = digest([run_identity(self.base), *ends, *target, *sorted(self.devices)])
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
            hints=base.hints,
        )

    def counts(self, earlier: Result) -> bool:
        """Timings from another day, and runs on other GPUs, are no evidence."""
        return not self.target.is_timing and (not self.devices or earlier.hardware.device in self.devices)


def moved_pin(clone: Path | None, change: Revision) -> tuple[str, str] | None:
    """AITER's revisions before and after the commit, if they differ."""
    if not clone or BASE_DOCKERFILE not in change.files:
        return None
    before, after = pin_at(clone, f"{change.name}^"), pin_at(clone, change.name)
    return (before, after) if before and after and before != after else None


def _devices(plan: Plan, cluster: Cluster) -> frozenset[str]:
    needs = plan.needs
    if lacking := cluster.lacks(needs):
        raise UntestableError(f"profile '{plan.profile}' {lacking}; use another --profile or --address")
    names = {gpus.name for gpus in cluster.nodes() if gpus.name} if needs.gpus else set()
    return frozenset(names & set(needs.accelerator or names))


def _settings(plan: Plan) -> dict[str, str]:
    return {**os.environ, **plan.scenario.env}


def _with_only_what_runs(bisect_plan: BisectPlan) -> BisectPlan:
    build_range, base = bisect_plan.build_range, bisect_plan.base
    if not build_range.repo:
        if bisect_plan.aiter_repo:
            raise InputError("a release does not say which AITER it pins; add --repo, or give --aiter")
        return bisect_plan
    if bisect_plan.compiled and uses_rust(_settings(base)):
        changes = (
            replace(change, native=any(needs_own_build(path, with_rust=True) for path in change.files))
            for change in build_range.changes
        )
        build_range = replace(build_range, changes=tuple(changes))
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


def _knowing_wheels(plan: BisectPlan, cache: Cache) -> BisectPlan:
    build_range, settings = plan.build_range, _settings(plan.base)
    if not (plan.compiled and build_range.clone and index_of(settings)):
        return plan
    cache.announce("looking for ROCm wheels")
    try:
        found = builds_with_wheels(build_range, settings)
        note = f"{len(found)} of the {len(build_range.builds)} builds have a ROCm wheel or can borrow one."
    except UnreadableIndexError as error:  # The nodes may reach it all the same.
        found, note = None, f"Commits with a ROCm wheel are not preferred: {error}."
    return replace(
        plan, with_wheels=found, build_range=replace(build_range, notes=(*build_range.notes, note))
    )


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
    dry_first: bool = False,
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
        plan = plan.with_hints(is_timed=target.is_timing)
        if hold_tests:
            held = {"tests_from": build_range.spec(build_range.builds[-1])}
            plan = replace(plan, scenario=plan.scenario.model_copy(update=held))
        whole = BisectPlan(plan, build_range, target, devices, carried, fallback, None, dry, dry_first)
        return _knowing_wheels(_with_only_what_runs(whole), cache)

    dry = None
    if any(map(is_amd, devices)) and base.scenario.needs_server and not target.metric:
        with contextlib.suppress(*() if dry_first else (InputError,)):
            as_dry = options | {"build": PINNED_RELEASE, "profile": "dry", "backend": "upstream"}
            dry_run = plan_run(file, cluster, **as_dry)
            dry = _with_only_what_runs(BisectPlan(dry_run, build_range, target, carried=carried))
    elif dry_first:
        raise InputError("--dry-first is for a server's failure on AMD GPUs; with no GPU, use --profile dry")
    return of(base, of(upstream) if upstream else None)
