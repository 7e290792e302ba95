"""One whole gate: from a checkout's diff to its document."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cache

from vrepro.builds.cache import Cache
from vrepro.builds.repositories import version_at
from vrepro.builds.source_files import source_files_at
from vrepro.builds.spec import Commit
from vrepro.importer.recipe_scenarios import Recipes
from vrepro.nights.history import History
from vrepro.nights.summary import Sweep
from vrepro.node.job.executed import LINES_FILE, Lines, read_lines
from vrepro.options import Options
from vrepro.records import Result
from vrepro.runs import Plan, Runner, plan_run
from vrepro.runs.plan import pinned
from vrepro.scenario.load import FULL
from vrepro.search.driver import Budget, Driver, Watcher
from vrepro.search.earlier import Earlier
from vrepro.search.gate.checkout import Checkout
from vrepro.search.gate.choice import Chooser
from vrepro.search.gate.exploration import Exploration
from vrepro.search.gate.index import LineIndex
from vrepro.search.gate.needs import needs_of
from vrepro.search.gate.platforms import Imports, bears_on_any_run, is_shut_off, needs_hardware
from vrepro.search.gate.routes import Routes
from vrepro.search.gate.setups import DRY, NAME_PREFIX, Setup, models_of
from vrepro.search.gate.verdict import (
    about_diff,
    add_lines,
    never_entered,
    notes_on,
    point_at_causes,
    syntax_failure,
)
from vrepro.search.journal import Journal
from vrepro.search.lines.changed import by_file, lines_of_all
from vrepro.search.room import SweepRoom, search_width
from vrepro.search.sweep.cells import SweepCell, SweepSelection
from vrepro.search.sweep.conclusion import Conclusion
from vrepro.search.sweep.night import SweepPolicy, open_journal, store_sweep
from vrepro.search.sweep.schedule import Schedule
from vrepro.store.index import Index


class Diff:
    """What a checkout changes, by what could test it."""

    def __init__(self, checkout: Checkout) -> None:
        self.checkout, self.errors = checkout, list[SyntaxError]()
        self.lines = list(lines_of_all(checkout.texts, self.errors))
        loadable = set(filter(Imports(checkout).may_load, by_file(self.lines)))
        self.open_to_rocm = [
            line
            for line in self.lines
            if line.file in loadable and not is_shut_off(line.source, line.statement)
        ]
        others = [file for file in checkout.changed if file not in checkout.texts]
        self.native = list(filter(needs_hardware, others))
        self.untraced = [file for file in others if bears_on_any_run(file) and file not in self.native]

    @property
    def builds(self) -> dict[str, str]:
        """The checkout, and then its base."""
        specs = (str(self.checkout.root), str(Commit(str(self.checkout.root), self.checkout.base)))
        return dict(zip(specs, specs, strict=True))

    def blank(self, name: str = "gate", started: datetime | None = None) -> Sweep:
        return Sweep(
            id=name,
            purpose="gate",
            started=started or datetime.now(UTC),
            seconds=0,
            outcome="untested",
            builds=self.builds,
            against=list(self.builds)[1],
            cells=[],
            not_executed=by_file(self.lines),
        )

    def add_native(self, sweep: Sweep) -> None:
        fix = "it needs the hardware: run the gate with --profile full where there are AMD GPUs"
        sweep.untestable += (
            about_diff(f"a described GPU cannot test this file; {fix}", file) for file in self.native
        )

    def judged_unrun(self, profile: str | None) -> Sweep | None:
        """The document, if no run could add to it."""
        sweep, base = self.blank(), self.checkout.base[:9]
        if self.errors:
            sweep.changes, sweep.why_no_runs = (
                list(map(syntax_failure, self.errors)),
                "A file is no valid Python",
            )
        elif self.open_to_rocm or self.untraced or (self.native and profile == FULL):
            return None
        elif self.native:
            self.add_native(sweep)
            sweep.why_no_runs = "This diff is in native code, and needs the hardware"
        elif not self.checkout.changed:
            sweep.why_no_runs = f"Nothing differs from the base, {base}; --against names another"
        else:
            sweep.why_no_runs = f"This diff from {base} cannot reach ROCm, so nothing was run"
        sweep.settle()
        return sweep


@dataclass
class Gate:
    diff: Diff
    options: Options
    policy: SweepPolicy
    runner: Runner
    cache: Cache
    watcher: Watcher

    def __post_init__(self) -> None:
        checkout = self._checkout = self.diff.checkout
        # The base's recipes, so that both sides run the same scenario.
        recipes = Recipes(source_files_at(checkout.root, checkout.base, self.cache))
        self._models = models_of(recipes, self.options.get("hf_config"))
        self._index = LineIndex(self.cache, version_at(checkout.root, checkout.base), fresh=self.policy.fresh)
        self._routes = Routes(checkout)
        self._chooser = Chooser(checkout, self._models, self._index, self._routes, self._is_stored)
        self._earlier = (
            None if self.policy.fresh else Earlier(self.runner.store, f"{NAME_PREFIX}*", self._has_lines)
        )
        self._plan: Callable[[Setup, bool], Plan] = cache(self._make_plan)
        self._without_gpus: dict[Setup, str] = {}
        # Its miniatures have one rank or two, and take about as much as a dry run does.
        any_dry = self._plan(Setup(next(iter(self._models)), DRY), False)
        self._width = self.policy.width or search_width(self.runner.cluster, any_dry)
        if not self.options.get("hf_config"):
            self._chooser.fetch_usual_configs()

    def _make_plan(self, setup: Setup, is_base: bool) -> Plan:
        file, settings = self._models[setup.model].scenario(setup)
        options = self.options | Options(
            profile=setup.profile, build=list(self.diff.builds)[is_base], hf_config=None
        )
        options["settings"] = [*settings, *self.options.get("settings", ())]
        plan = pinned(plan_run(file, self.runner.cluster, **options))
        return replace(plan, failure_stands=True).with_hints(records_lines=True)

    def _has_lines(self, result: Result) -> bool:
        return (self.runner.store / result.id / LINES_FILE).exists()

    def _is_stored(self, setup: Setup) -> bool:
        return bool(self._earlier and self._earlier.matching(self._plan(setup, True)))

    def _twin(self, setup: Setup) -> Setup | None:
        """The same in the profile that the user asked for, if some node can run that."""
        if not (profile := self.options.get("profile")):
            return None
        twin = self._chooser.in_profile(setup, profile)
        if lacking := self.runner.cluster.lacks(self._plan(twin, False).needs):
            self._without_gpus[twin] = lacking
        return None if lacking else twin

    def _learn(self, setup: Setup, result: Result, lines: Lines, is_base: bool) -> None:
        text = self._checkout.text_in_base if is_base else self._checkout.text
        # A run that could not be tested may be possible next time, so it is no knowledge of this base.
        base = "" if result.verdict == "untestable" else self._checkout.base
        if setup.profile != FULL and not setup.imported:
            self._index.add(setup, base, result.verdict == "pass", result.seconds, lines, text)

    def _driver(self, journal: Journal) -> Driver:
        store, policy = self.runner.store, self.policy
        return Driver(
            self.runner.run,
            store,
            journal,
            self._earlier,
            width=self._width,
            budget=Budget(seconds=policy.seconds, is_strict=True),
            watcher=self.watcher,
        )

    def fill_index(self) -> list[Result]:
        """Runs the base on each model that has a config, unless the index has that run."""
        setups = {str(setup): setup for setup in self._chooser.unindexed()}
        plans = {key: self._plan(setup, True) for key, setup in setups.items()}
        learn, store = self._learn, self.runner.store

        class Survey(Schedule):
            def take(self, key: str, result: Result) -> None:
                super().take(key, result)
                learn(setups[key], result, read_lines(store / result.id), True)

        with open_journal(store, "gate", {}, fresh=True) as journal:
            driver = self._driver(journal)
            usual, room = dict.fromkeys(plans, 0.0), SweepRoom(self.runner.cluster, self._width)
            survey = Survey(plans, usual, lambda *_: False, 0, driver.seconds_left, lambda: None, room)
            driver.drive("index", survey)
        return [trial.result for trial in driver.trials]

    def run(self) -> tuple[Sweep, list[Result]]:
        diff, store = self.diff, self.runner.store
        exploration = Exploration(
            needs_of([*diff.open_to_rocm, *self._routes.stale_uses()], self._routes),
            self._chooser,
            self._plan,
            self._learn,
            store,
            twin=self._twin,
            has_deadline=self.policy.seconds is not None,
        )
        with open_journal(store, "gate", {}, fresh=True) as journal:
            driver = self._driver(journal)
            driver.drive("gate", exploration)
            sweep = diff.blank(journal.folder.name, journal.start.at)
            self._compare(sweep, exploration)
            add_lines(sweep, exploration, diff.lines)
            if not (driver.ran_out or exploration.found_failure):  # Else the search was cut short.
                sweep.untestable += never_entered(exploration, self._chooser, diff.open_to_rocm)
            sweep.skipped += notes_on(exploration, self._chooser)
            self._add_gaps(sweep, ran_out=driver.ran_out)
            sweep.settle()
            return store_sweep(journal, sweep, self.runner), [trial.result for trial in driver.trials]

    def _compare(self, sweep: Sweep, exploration: Exploration) -> None:
        """As `sweep --against` does, for the set-ups that count."""
        head, base = self.diff.builds
        counting = [one for one in exploration.comparisons.values() if one.counts]
        if exploration.found_failure:  # The others were stopped.
            counting = [one for one in counting if one.head and one.base]
        cells, ours, theirs = {}, {}, {}
        for one in counting:
            cell = SweepCell(
                self._models[one.setup.model].scenario(one.setup)[0], self._plan(one.setup, False), head
            )
            cells[cell.key] = cell
            ours[cell.key], theirs[cell.setting] = _listed(one.head), _listed(one.base)
        with contextlib.closing(Index(self.runner.store)) as index:
            selection = SweepSelection(against=base, options=self.options)
            conclusion = Conclusion(
                selection, cells, self.runner, self.policy.known, History(index), {}, theirs
            )
            conclusion.fill(sweep, ours, (), None)
        point_at_causes(sweep, counting, self.diff.lines, self.runner.store)

    def _add_gaps(self, sweep: Sweep, *, ran_out: bool) -> None:
        has_hardware = any(cell.profile == FULL for cell in sweep.cells)
        if not has_hardware:
            self.diff.add_native(sweep)
        untraced = [*self.diff.untraced, *(self.diff.native if has_hardware else ())]
        sweep.skipped += (f"the lines of {file}, which no trace shows" for file in untraced)
        sweep.untestable += (about_diff(f"{setup} {why}") for setup, why in self._without_gpus.items())
        reasons = {
            "the time was up before all set-ups had run; raise --max-time": ran_out,
            "no set-up could be run; give a model's config with --hf-config": not (sweep.cells or ran_out),
            "the checkout was edited while the gate ran; run it again": self._checkout.was_edited(),
        }
        sweep.untestable += (about_diff(reason) for reason, holds in reasons.items() if holds)


def _listed(result: Result | None) -> list[Result]:
    return [result] if result else []
