"""One whole sweep: its journal, its runs, what they mean, and the baselines that follow."""

import contextlib
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from statistics import median

from vrepro.builds.cache import Cache
from vrepro.cluster.cluster import Cluster
from vrepro.cluster.nodes import in_words
from vrepro.digests import digest
from vrepro.errors import UntestableError
from vrepro.records import Night, Result, hardware_in
from vrepro.redaction import redact
from vrepro.runs import Runner
from vrepro.runs.plan import pinned_spec
from vrepro.search.bisect.plan import BisectPlan
from vrepro.search.driver import Budget, Driver, Watcher
from vrepro.search.earlier import fingerprint
from vrepro.search.journal import SEARCHES_FOLDER, BusyError, End, Journal
from vrepro.search.sweep.cells import DEFAULT_BUILD, SweepCell, SweepSelection, on_build, plan_cells
from vrepro.search.sweep.changes import Assessment
from vrepro.search.sweep.culprits import Culprits
from vrepro.search.sweep.known import KnownBug
from vrepro.search.sweep.past import SweepHistory, observe
from vrepro.search.sweep.schedule import Schedule
from vrepro.search.sweep.summary import SWEEP_FILE, Findings, Kind, Remark, Sweep, Tested
from vrepro.store.baselines import accept
from vrepro.store.folders import write_whole
from vrepro.store.index import Index

_RESUMED_WITHIN = timedelta(hours=20)  # tomorrow's cron job is to test tomorrow's build
_WIDEST = 64
_ORDER: tuple[Kind, ...] = ("new_failure", "fixed", "regressed", "improved")


@dataclass(frozen=True)
class SweepPolicy:
    known: list[KnownBug] = field(default_factory=list)
    retries: int = 1
    seconds: float | None = None
    width: int | None = None
    fresh: bool = False
    bisect: bool = False
    repo: str | None = None


def _open_journal(runner: Runner, cells: list[SweepCell], *, fresh: bool) -> tuple[Journal, dict[str, str]]:
    """Reopens the journal of the same sweep if it was killed, with its resolved builds; or starts one."""
    key = digest(part for cell in cells for part in (cell.key, fingerprint(cell.plan)))[:8]
    asked, now = list(dict.fromkeys(cell.build for cell in cells)), datetime.now(UTC)
    for folder in [] if fresh else sorted((runner.store / SEARCHES_FOLDER).glob(f"sweep-*-{key}-*"))[-1:]:
        if not (folder / SWEEP_FILE).exists():
            with contextlib.suppress(BusyError):
                journal = Journal(runner.store, folder.name, {})
                builds = journal.start.question.get("builds", {})
                # A spec that held a password is not in the journal as it was.
                if now - journal.start.at < _RESUMED_WITHIN and builds.keys() == set(asked):
                    return journal, builds
                journal.close()
    builds = {text: text if text == DEFAULT_BUILD else pinned_spec(text, runner.cluster) for text in asked}
    name = f"sweep-{now:%Y%m%d-%H%M%S}-{key}-{secrets.token_hex(2)}"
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


def _usual_seconds(index: Index, cells: list[SweepCell]) -> dict[str, float]:
    usual = {}
    for cell in cells:
        scenario, profile = cell.plan.scenario, cell.plan.profile
        alike = [
            one
            for one in index.entries(scenario.name, 200)
            if (one.profile, one.backend) == (profile, scenario.backend)
        ]
        if seconds := [one.seconds for one in alike if one.verdict == "pass"][-5:]:
            usual[cell.key] = median(seconds)
    return usual


def _untested(cell: SweepCell, build: str, results: list[Result]) -> Remark:
    failure, scenario = results[-1].failure if results else None, cell.plan.scenario
    return Remark(
        scenario=scenario.name,
        profile=cell.plan.profile,
        backend=scenario.backend,
        build=build,
        run=results[-1].id if results else None,
        title=failure.title if failure else "not run: the sweep's time was up; raise --max-time",
    )


class _Night:
    def __init__(self, cells: list[SweepCell], store: Path, policy: SweepPolicy, index: Index) -> None:
        self._cells = {cell.key: cell for cell in cells}
        self._store, self._policy = store, policy
        self.history = SweepHistory(index)

    def assess(self, key: str, results: list[Result]) -> Assessment | None:
        if not (
            runs := [observe(self._store, result) for result in results if result.verdict != "untestable"]
        ):
            return None
        limits = self._cells[key].plan.scenario.gates
        return Assessment(runs, self.history.past_of(runs[0].result), limits, self._policy.known)

    def wants_retry(self, key: str, results: list[Result]) -> bool:
        return bool((assessment := self.assess(key, results)) and assessment.wants_retry)

    def conclude(self, sweep: Sweep, results: dict[str, list[Result]], culprits: Culprits | None) -> None:
        for key, cell in self._cells.items():
            runs, scenario = results[key], cell.plan.scenario
            build = str(runs[-1].build) if runs else sweep.builds[redact(cell.build)]
            about = {
                "scenario": scenario.name,
                "profile": cell.plan.profile,
                "backend": scenario.backend,
                "build": build,
            }
            sweep.cells.append(
                Tested(**about, runs=[run.id for run in runs], seconds=sum(run.seconds for run in runs))
            )
            if not (assessment := self.assess(key, runs)):
                sweep.untestable.append(_untested(cell, build, runs))
                continue
            for name in Findings.model_fields:
                getattr(sweep, name).extend(getattr(assessment.findings, name))
            sweep.accepted += [baseline.id] if (baseline := assessment.new_baseline) else []
            for change in assessment.findings.changes if culprits else ():
                assert culprits
                culprits.add_to(change, cell)
        sweep.changes.sort(key=lambda change: (_ORDER.index(change.change), change.signature or ""))
        if any(change.is_bad for change in sweep.changes):
            sweep.outcome = "worse"
        elif len(sweep.untestable) < len(sweep.cells):
            sweep.outcome = "no_worse"
        sweep.hardware = hardware_in(run for runs in results.values() for run in runs)


def run_sweep(
    selection: SweepSelection,
    policy: SweepPolicy,
    runner: Runner,
    *,
    announce: Callable[[list[SweepCell]], object] = lambda _: None,
    watch: Callable[[BisectPlan | None], Watcher] = lambda _: Watcher(),
) -> tuple[Sweep, list[Result]]:
    """`watch` gives a watcher for the sweep's own runs, and then one for each bisect."""
    store, cluster = runner.store, runner.cluster
    cells, notes = plan_cells(selection, cluster)
    width = policy.width or _width(cluster, cells)
    journal, builds = _open_journal(runner, cells, fresh=policy.fresh)
    with journal, contextlib.closing(Index(store)) as index, Cache() as cache:
        announce(cells)
        night, name = _Night(cells, store, policy, index), journal.folder.name
        plans = {
            cell.key: replace(
                on_build(cell.plan, builds[cell.build]),
                night=Night(sweep=name, build=redact(cell.build)),
                baselines=night.history.baseline_answers(cell.plan),
            )
            for cell in cells
        }
        budget = Budget(seconds=policy.seconds, is_strict=True)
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
        schedule = Schedule(
            plans, _usual_seconds(index, cells), night.wants_retry, policy.retries, driver.seconds_left
        )
        driver.drive("sweep", schedule)
        sweep = Sweep(
            id=name,
            started=journal.start.at,
            seconds=0,
            outcome="untested",
            builds=_shown(builds),
            cells=[],
            skipped=[*notes, *index.problems()],
        )
        culprits = (
            Culprits(selection, runner, cache, policy.repo, driver.seconds_left, watch)
            if policy.bisect
            else None
        )
        night.conclude(sweep, schedule.results, culprits)
        sweep.marked_nodes = dict(cluster.bad_nodes.reasons)
        sweep.seconds = round((datetime.now(UTC) - sweep.started).total_seconds(), 1)
        # First the summary: with its baselines moved, a resumed sweep would no longer see its gains.
        write_whole(journal.folder / SWEEP_FILE, sweep.model_dump_json(indent=1) + "\n")
        for run in sweep.accepted:
            accept(store / run, "sweep")
        journal.append(End(outcome=sweep.outcome))
    return sweep, [result for results in schedule.results.values() for result in results]
