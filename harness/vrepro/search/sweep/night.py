"""One whole sweep: its journal, its runs, and the baselines that follow."""

import contextlib
import os
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta

from vrepro.builds.cache import Cache
from vrepro.cluster.cluster import Cluster
from vrepro.cluster.nodes import in_words
from vrepro.digests import digest
from vrepro.errors import InputError, UntestableError
from vrepro.records import Night, Result
from vrepro.redaction import redact
from vrepro.runs import Plan, Runner
from vrepro.runs.identity import run_identity
from vrepro.runs.plan import pinned_spec
from vrepro.search.bisect.plan import BisectPlan
from vrepro.search.driver import Budget, Driver, Watcher
from vrepro.search.journal import SEARCHES_FOLDER, End, Journal
from vrepro.search.sweep.cells import (
    DEFAULT_BUILD,
    SweepCell,
    SweepSelection,
    on_build,
    plan_cells,
    without_patch_options,
)
from vrepro.search.sweep.comparison import Comparison, WithBuild, WithNights
from vrepro.search.sweep.conclusion import Conclusion, tested
from vrepro.search.sweep.culprits import Culprits
from vrepro.search.sweep.durations import mark_if_hung, usual_seconds
from vrepro.search.sweep.known import KnownBug
from vrepro.search.sweep.schedule import Schedule
from vrepro.search.sweep.summary import SWEEP_FILE, Sweep
from vrepro.store.baselines import accept
from vrepro.store.folders import write_whole
from vrepro.store.index import Index

_RESUMED_WITHIN = timedelta(hours=20)  # tomorrow's cron job is to test tomorrow's build
_WIDEST = 64


@dataclass(frozen=True)
class SweepPolicy:
    known: list[KnownBug] = field(default_factory=list)
    retries: int = 1
    seconds: float | None = None
    width: int | None = None
    fresh: bool = False
    bisect: bool = False
    repo: str | None = None


def _is_folder(build: str) -> bool:
    return os.path.isdir(os.path.expanduser(build))  # noqa: PTH111, PTH112 - never raises


def _key(cells: list[SweepCell]) -> str:
    """Equal for sweeps that may go on from each other. An edit to a checkout changes it."""
    plans = {
        cell.key: on_build(cell.plan, cell.build) if _is_folder(cell.build) else cell.plan for cell in cells
    }
    return digest(part for key, plan in plans.items() for part in (key, run_identity(plan)))[:8]


def _open_journal(
    runner: Runner, selection: SweepSelection, cells: list[SweepCell], *, fresh: bool
) -> tuple[Journal, dict[str, str]]:
    """Reopens the journal of the same sweep if it was killed, with its resolved builds; or starts one."""
    kind, key = "sweep" if selection.purpose == "night" else selection.purpose, _key(cells)
    asked = list(dict.fromkeys([*(cell.build for cell in cells), *filter(None, [selection.against])]))
    now, earlier = datetime.now(UTC), (runner.store / SEARCHES_FOLDER).glob(f"{kind}-*-{key}-*")
    for folder in [] if fresh or selection.against else sorted(earlier)[-1:]:
        if not (folder / SWEEP_FILE).exists():
            with contextlib.suppress(InputError):  # It is still running, or its journal is damaged.
                journal = Journal(runner.store, folder.name, {})
                builds = journal.start.question.get("builds", {})
                # A spec that held a password is not in the journal as it was.
                if now - journal.start.at < _RESUMED_WITHIN and builds.keys() == set(asked):
                    return journal, builds
                journal.close()
    builds = {text: text if text == DEFAULT_BUILD else pinned_spec(text, runner.cluster) for text in asked}
    name = f"{kind}-{now:%Y%m%d-%H%M%S}-{key}-{secrets.token_hex(2)}"
    return Journal(runner.store, name, {"command": "sweep", "builds": _shown(builds)}), builds


def _width(cluster: Cluster, cells: list[SweepCell]) -> int:
    """Enough runs at once to fill every kind of node; the queue holds back those that do not fit yet."""
    kinds = {in_words(cell.plan.scenario.needs): cell.plan.scenario.needs for cell in cells}
    try:
        rooms = [cluster.room_for(needs) for needs in kinds.values()]
    except UntestableError:  # each run will say so, and the night is reported as untested
        return 1
    return max(1, min(_WIDEST, max(rooms) if cluster.is_embedded else sum(rooms)))


def _shown(builds: dict[str, str]) -> dict[str, str]:
    return {redact(asked): redact(spec) for asked, spec in builds.items()}


def _other_build_plans(selection: SweepSelection, cells: list[SweepCell], spec: str) -> dict[str, Plan]:
    return {cell.setting: on_build(without_patch_options(cell.plan, selection), spec) for cell in cells}


def run_sweep(
    selection: SweepSelection,
    policy: SweepPolicy,
    runner: Runner,
    *,
    announce: Callable[[list[SweepCell]], object] = lambda _: None,
    watch: Callable[[BisectPlan | None], Watcher] = lambda _: Watcher(),
    on_failure: Callable[[], object] = lambda: None,
) -> tuple[Sweep, list[Result]]:
    """`watch` gives a watcher for the sweep's own runs, and then one for each bisect.

    `announce` and `on_failure` are called once the journal holds the start, or a failed run.
    """
    store, cluster, against = runner.store, runner.cluster, selection.against
    cells, notes = plan_cells(selection, cluster)
    width = policy.width or _width(cluster, cells)
    journal, builds = _open_journal(runner, selection, cells, fresh=policy.fresh)
    with journal, contextlib.closing(Index(store)) as index, Cache() as cache:
        announce(cells)
        name, budget = journal.folder.name, Budget(seconds=policy.seconds, is_strict=True)
        driver = Driver(
            runner.run,
            store,
            journal,
            None,
            width=width,
            budget=budget,
            watcher=watch(None),
            takes_infra_failures=True,
        )

        def drive(
            stage: str, plans: dict[str, Plan], wants_retry: Callable[[str, list[Result]], bool]
        ) -> Schedule:
            plans = {key: replace(plan, failure_stands=True) for key, plan in plans.items()}
            usual = {key: usual_seconds(index, plan) for key, plan in plans.items()}
            schedule = Schedule(plans, usual, wants_retry, policy.retries, driver.seconds_left, on_failure)
            driver.drive(stage, schedule)
            return schedule

        plans = {cell.key: on_build(cell.plan, builds[cell.build]) for cell in cells}
        theirs: dict[str, list[Result]] = {}
        comparison: Comparison
        if against:
            # A flake of the other build must not excuse a failure of ours.
            other_plans = _other_build_plans(selection, cells, builds[against])
            theirs = drive("against", other_plans, lambda _, results: results[-1].verdict == "fail").results
            comparison = WithBuild(store, theirs)
        else:
            comparison = WithNights(index, selection)
            aiter = redact(selection.options.get("aiter") or "") or None
            for cell in cells:
                plans[cell.key] = replace(
                    plans[cell.key],
                    night=Night(sweep=name, build=redact(cell.build), aiter=aiter)
                    if selection.purpose == "night"
                    else None,
                    baselines=comparison.history.baseline_answers(cell.plan),
                )
        conclusion = Conclusion(cells, store, comparison, [] if against else policy.known)
        schedule = drive("sweep", plans, conclusion.wants_retry)
        for cell in cells:
            for result in (trial.result for trial in driver.overdue if trial.key == cell.key):
                if mark_if_hung(store, result, comparison.passes(cell)) or not schedule.results[cell.key]:
                    schedule.results[cell.key].append(result)
        sweep = Sweep(
            id=name,
            purpose=selection.purpose,
            started=journal.start.at,
            seconds=0,
            outcome="untested",
            builds=_shown(builds),
            against=against and redact(against),
            cells=[],
            skipped=[*notes, *index.problems()],
        )
        culprits = Culprits(selection, runner, cache, policy.repo, driver.seconds_left, watch)
        conclusion.fill(sweep, schedule.results, schedule.open, culprits if policy.bisect else None)
        for cell, row in zip(cells, sweep.cells, strict=True) if against else ():
            row.against = tested(cell, against or "", redact(builds[against or ""]), theirs[cell.setting])
        sweep.marked_nodes = dict(cluster.bad_nodes.reasons)
        sweep.seconds = round((datetime.now(UTC) - sweep.started).total_seconds(), 1)
        # First the summary: with its baselines moved, a resumed sweep would no longer see its gains.
        write_whole(journal.folder / SWEEP_FILE, sweep.model_dump_json(indent=1) + "\n")
        for run in sweep.accepted:
            accept(store / run, "sweep")
        journal.append(End(outcome=sweep.outcome))
    return sweep, [result for results in (*theirs.values(), *schedule.results.values()) for result in results]
