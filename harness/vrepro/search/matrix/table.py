"""What a matrix found: the document of `matrix --json`, also kept beside its journal."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from statistics import median

from vrepro.judge.intervals import share_interval
from vrepro.records import Record, Result
from vrepro.redaction import redact
from vrepro.scenario.secrets import masked
from vrepro.search.matrix.cells import Values

MATRIX_FORMAT = 1
MATRIX_FILE = "matrix.json"
METRICS = ("kv_cache_gib", "accuracy", "throughput", "boot_seconds")


class Failures(Record):
    signature: str
    title: str
    count: int


class Cell(Record):
    values: dict[str, str]
    runs: list[str]
    tested: int
    failed: int
    interval: tuple[float, float]
    """Of the failure rate, at 95%."""
    failures: list[Failures]
    untestable: list[str]
    """Why, for each such run."""
    metrics: dict[str, float]
    """Medians."""


class Matrix(Record):
    format: int = MATRIX_FORMAT
    scenario: str
    profile: str
    started: datetime
    cells: list[Cell]
    warnings: list[str]
    hardware: list[str]
    marked_nodes: dict[str, str] = {}


def shown(keys: Sequence[str], values: Values) -> dict[str, str]:
    return {key: masked(value, key.rpartition(".")[2]) for key, value in zip(keys, values, strict=True)}


def cell_of(keys: Sequence[str], values: Values, results: Sequence[Result]) -> Cell:
    failures = [result.failure for result in results if result.failure and result.verdict == "fail"]
    titles = {failure.signature: failure.title for failure in failures}
    tested = sum(result.verdict != "untestable" for result in results)
    measured = {
        name: [value for one in results if (value := getattr(one.metrics, name)) is not None]
        for name in METRICS
    }
    return Cell(
        values=shown(keys, values),
        runs=[result.id for result in results],
        tested=tested,
        failed=len(failures),
        interval=share_interval(len(failures), tested),
        failures=[
            Failures(signature=signature, title=titles[signature], count=count)
            for signature, count in Counter(failure.signature for failure in failures).most_common()
        ],
        untestable=[
            result.failure.title for result in results if result.failure and result.verdict == "untestable"
        ],
        metrics={name: median(found) for name, found in measured.items() if found},
    )


def warnings_of(
    keys: Sequence[str], results: Mapping[Values, Sequence[Result]], identities: Mapping[Values, str]
) -> Iterator[str]:
    """Warns of each knob that had no effect, since its rows would mislead."""
    runs = [result for its_runs in results.values() for result in its_runs]
    builds: dict[tuple[str, str], dict[str, None]] = {}
    for result in runs:
        for case in result.ignored.items():
            builds.setdefault(case, {})[str(result.build)] = None
    for (knob, why), on in builds.items():
        yield f"{knob} had no effect on {', '.join(on)}: {why}"
    for at, key in enumerate(keys):
        pairs = [
            (one, other)
            for one in results
            for other in results
            if one[at] < other[at] and (*one[:at], *one[at + 1 :]) == (*other[:at], *other[at + 1 :])
        ]
        if same := next(((one, other) for one, other in pairs if identities[one] == identities[other]), None):
            yield redact(f"{key}={same[0][at]} and {key}={same[1][at]} make the same run")
        chosen = [
            [result.backends for result in (*results[one][:1], *results[other][:1])] for one, other in pairs
        ]
        names_a_backend = key != "backend" and key.lower().endswith("backend")
        if (
            names_a_backend
            and chosen
            and all(len(pair) == 2 and pair[0] and pair[0] == pair[1] for pair in chosen)
        ):
            yield f"{key} had no effect: the same backends were chosen for each of its values"
