"""One whole sweep: its journal, its runs, and the baselines that follow."""

import contextlib
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

from vrepro.builds.cache import Cache
from vrepro.builds.repositories import is_branch
from vrepro.builds.spec import Commit, parse_spec
from vrepro.digests import digest
from vrepro.errors import InputError
from vrepro.nights.history import History
from vrepro.nights.known import KnownBugs
from vrepro.nights.summary import SWEEP_FILE, Purpose, Sweep
from vrepro.records import Night, Result
from vrepro.redaction import redact
from vrepro.runs import Plan, Runner
from vrepro.runs.identity import run_identity
from vrepro.runs.plan import LATEST, pinned_spec
from vrepro.search.bisect.plan import BisectPlan
from vrepro.search.driver import Budget, Driver, Watcher
from vrepro.search.journal import End, Journal, started_at
from vrepro.search.room import SweepRoom
from vrepro.search.sweep.cells import (
    DEFAULT_BUILD,
    SweepCell,
    SweepSelection,
    on_build,
    plan_cells,
    without_patch_options,
)
from vrepro.search.sweep.changed_lines import add_changed_lines, recording_lines
from vrepro.search.sweep.conclusion import Conclusion
from vrepro.search.sweep.culprits import Culprits
from vrepro.search.sweep.durations import mark_if_hung, usual_runs, usual_seconds
from vrepro.search.sweep.schedule import Schedule
from vrepro.store.baselines import accept
from vrepro.store.folders import SEARCHES_FOLDER, write_whole
from vrepro.store.index import Index
from vrepro.store.masking import masked_record

_RESUMED_WITHIN = timedelta(hours=20)  # tomorrow's cron job is to test tomorrow's build


@dataclass(frozen=True)
class SweepPolicy:
    known: KnownBugs = field(default_factory=KnownBugs)
    retries: int = 1
    seconds: float | None = None
    width: int | None = None
    fresh: bool = False
    bisect: bool = False
    repo: str | None = None


def open_journal(store: Path, purpose: Purpose, plans: Mapping[str, Plan], *, fresh: bool) -> Journal:
    """Reopens the journal of a killed sweep of the very same runs, or starts one."""
    kind, now = "sweep" if purpose == "night" else purpose, datetime.now(UTC)
    key = digest(part for key, plan in plans.items() for part in (key, run_identity(plan)))[:8]
    earlier = sorted((store / SEARCHES_FOLDER).glob(f"{kind}-*-{key}-*"))
    for folder in [] if fresh or purpose == "gate" else earlier[-1:]:
        if not (folder / SWEEP_FILE).exists() and now - (started_at(folder) or now) < _RESUMED_WITHIN:
            with contextlib.suppress(InputError):  # It is still running, or its journal is damaged.
                return Journal(store, folder.name, {})
    return Journal(store, f"{kind}-{now:%Y%m%d-%H%M%S}-{key}-{secrets.token_hex(2)}", {"command": "sweep"})


def _night(sweep: str, asked: str, aiter: str | None) -> Night:
    spec = None if asked in (DEFAULT_BUILD, LATEST) else parse_spec(asked)
    follows_branch = isinstance(spec, Commit) and is_branch(spec)
    return Night(sweep=sweep, build=redact(asked), aiter=aiter and redact(aiter), is_branch=follows_branch)


def store_sweep(journal: Journal, sweep: Sweep, runner: Runner) -> Sweep:
    """Ends the journal. Returns the document as it was stored, with its secrets masked."""
    sweep.marked_nodes = dict(runner.cluster.bad_nodes.reasons)
    sweep.seconds = round((datetime.now(UTC) - sweep.started).total_seconds(), 1)
    sweep = masked_record(sweep)
    # First the summary: with its baselines moved, a resumed sweep would no longer see its gains.
    write_whole(journal.folder / SWEEP_FILE, sweep.model_dump_json(indent=1) + "\n")
    for run in sweep.accepted:
        accept(runner.store / run, "sweep")
    journal.append(End(outcome=sweep.outcome))
    return sweep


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
    room = SweepRoom(cluster, policy.width)
    width = room.width(cell.plan for cell in cells)
    asked = dict.fromkeys([*(cell.build for cell in cells), *filter(None, [against])])
    builds = {text: text if text == DEFAULT_BUILD else pinned_spec(text, cluster) for text in asked}
    plans = {cell.key: on_build(cell.plan, builds[cell.build]) for cell in cells}
    journal = open_journal(store, selection.purpose, plans, fresh=policy.fresh)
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
            schedule = Schedule(
                plans, usual, wants_retry, policy.retries, driver.seconds_left, on_failure, room
            )
            driver.drive(stage, schedule)
            return schedule

        history, theirs = History(index), dict[str, list[Result]]()
        nights = {text: _night(name, text, selection.options.get("aiter")) for text in asked}
        if against:
            bases = {cell.setting: without_patch_options(cell.plan, selection) for cell in cells}
            bases = {setting: on_build(plan, builds[against]) for setting, plan in bases.items()}
            # A flake of the other build must not pass for a failure on both.
            theirs = drive("against", bases, lambda _, results: results[-1].verdict == "fail").results
            plans = {key: recording_lines(plan, builds[against]) for key, plan in plans.items()}
        for cell in [] if against else cells:
            night = nights[cell.build] if selection.purpose == "night" else None
            answers = history.baseline_answers(cell.plan.scenario, cell.plan.profile)
            plans[cell.key] = replace(plans[cell.key], night=night, baselines=answers)
        by_key = {cell.key: cell for cell in cells}
        conclusion = Conclusion(selection, by_key, runner, policy.known, history, nights, theirs)
        schedule = drive("sweep", plans, conclusion.wants_retry)
        for trial in (trial for trial in driver.overdue if trial.stage == "sweep"):
            cell, results = by_key[trial.key], schedule.results[trial.key]
            usual = theirs[cell.setting] if against else usual_runs(index, cell.plan)
            if mark_if_hung(store, trial.result, [one for one in usual if not one.failure]) or not results:
                results.append(trial.result)
        sweep = Sweep(
            id=name,
            purpose=selection.purpose,
            started=journal.start.at,
            seconds=0,
            outcome="untested",
            builds={redact(text): redact(spec) for text, spec in builds.items()},
            against=against and redact(against),
            cells=[],
            skipped=[*notes, *index.problems()],
        )
        culprits = Culprits(selection, runner, cache, policy.repo, driver.seconds_left, watch)
        conclusion.fill(sweep, schedule.results, schedule.open, culprits if policy.bisect else None)
        if against:
            add_changed_lines(sweep, theirs, schedule.results, by_key, store)
        sweep = store_sweep(journal, sweep, runner)
    return sweep, [result for results in (*theirs.values(), *schedule.results.values()) for result in results]
