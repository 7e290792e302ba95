"""Carries out a matrix, a round of all cells at a time, so that a short budget still covers each."""

from collections import Counter
from collections.abc import Mapping, Sequence

from vrepro.digests import digest
from vrepro.records import Result, hardware_in
from vrepro.runs import Plan, Runner
from vrepro.runs.identity import run_identity
from vrepro.search.driver import Budget, Driver, Strategy, Watcher
from vrepro.search.journal import Journal
from vrepro.search.matrix.cells import Values
from vrepro.search.matrix.table import MATRIX_FILE, Matrix, cell_of, shown, warnings_of


class Rounds(Strategy):
    def __init__(self, plans: Mapping[str, Plan], repeat: int) -> None:
        self.results: dict[str, list[Result]] = {key: [] for key in plans}
        self._plans, self._repeat = plans, repeat

    def plan(self, key: str) -> Plan:
        return self._plans[key]

    def take(self, key: str, result: Result) -> None:
        self.results[key].append(result)

    def choose(self, running: Sequence[str]) -> str | None:
        busy = Counter(running)
        key = min(self._plans, key=lambda key: len(self.results[key]) + busy[key])
        return key if len(self.results[key]) + busy[key] < self._repeat else None

    def is_settled(self) -> bool:
        return all(len(results) >= self._repeat for results in self.results.values())


def run_matrix(
    keys: Sequence[str],
    plans: Mapping[Values, Plan],
    runner: Runner,
    *,
    repeat: int = 1,
    width: int = 1,
    budget: Budget | None = None,
    watcher: Watcher | None = None,
) -> Matrix:
    """A killed matrix goes on; a finished one is run anew."""
    first = next(iter(plans.values()))
    identities = {values: run_identity(plan) for values, plan in plans.items()}
    labels = {
        values: " ".join([f"#{number}", *(f"{key}={value}" for key, value in shown(keys, values).items())])
        for number, values in enumerate(plans, 1)
    }
    rounds = Rounds({labels[values]: plan for values, plan in plans.items()}, repeat)
    name = f"matrix-{first.scenario.name}-{digest([*labels.values(), *identities.values()])}"
    with Journal(
        runner.store, name, {"command": "matrix", "scenario": first.scenario.name}, fresh=True
    ) as journal:
        driver = Driver(runner.run, runner.store, journal, None, width=width, budget=budget, watcher=watcher)
        driver.drive("matrix", rounds)
        results = {values: rounds.results[label] for values, label in labels.items()}
        matrix = Matrix(
            scenario=first.scenario.name,
            profile=", ".join(dict.fromkeys(plan.profile for plan in plans.values())),
            started=journal.start.at,
            cells=[cell_of(keys, values, runs) for values, runs in results.items()],
            warnings=[
                *warnings_of(keys, results, identities),
                *(["the time ran out; the same command goes on from here"] if driver.ran_out else []),
            ],
            hardware=hardware_in(trial.result for trial in driver.trials),
            marked_nodes=runner.cluster.bad_nodes.reasons,
        )
        driver.finish(MATRIX_FILE, matrix, "finished")
    return matrix
