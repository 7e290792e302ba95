"""Arranges a store's runs for the site: the grid of nights, and each series' trends."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from vrepro.report.site.plots import Plot, plots_of
from vrepro.search.sweep.summary import Sweep
from vrepro.store.index import Entry, Series

_POINTS = 60


@dataclass(frozen=True)
class Square:
    status: str
    """A verdict, `flaky` or `regressed`."""
    entry: Entry


@dataclass(frozen=True)
class Trend:
    series: Series
    plots: list[Plot]


def _square(tries: list[Entry], regressed: set[str | None]) -> Square:
    entry = min(tries, key=lambda entry: ("fail", "pass", "untestable").index(entry.verdict))
    if {"pass", "fail"} <= {one.verdict for one in tries}:
        return Square("flaky", entry)
    is_worse = entry.verdict == "pass" and any(one.id in regressed for one in tries)
    return Square("regressed" if is_worse else entry.verdict, entry)


def grid(entries: Sequence[Entry], sweeps: Sequence[Sweep]) -> dict[tuple[str, str, str], list[list[Square]]]:
    """By scenario, profile and backend: for each sweep, a square for each build."""
    columns = {sweep.id: at for at, sweep in enumerate(sweeps)}
    regressed = {
        remark.run
        for sweep in sweeps
        for remark in (*sweep.known, *(one for one in sweep.changes if one.is_bad))
    }
    rows: dict[tuple[str, str, str], list[dict[str | None, list[Entry]]]] = defaultdict(
        lambda: [{} for _ in sweeps]
    )
    for entry in entries:
        if entry.sweep in columns:
            row = rows[entry.scenario, entry.profile, entry.backend]
            row[columns[entry.sweep]].setdefault(entry.asked_build, []).append(entry)
    return {
        name: [[_square(tries, regressed) for tries in night.values()] for night in rows[name]]
        for name in sorted(rows)
    }


def trends(entries: Sequence[Entry], baselines: Mapping[Series, Entry]) -> list[Trend]:
    """Of the newest content of each scenario. Where there are nights, other runs are left out."""
    by_series: dict[Series, list[Entry]] = defaultdict(list)
    for entry in entries:
        by_series[entry.series].append(entry)
    has_nights = {series for series, runs in by_series.items() if any(run.sweep for run in runs)}
    oldest_first = sorted(by_series, key=lambda series: (series in has_nights, by_series[series][-1].started))
    found = []
    for _, series in sorted({series[:4]: series for series in oldest_first}.items()):
        runs = [run for run in by_series[series] if run.sweep or series not in has_nights]
        if plots := list(plots_of(runs[-_POINTS:], baselines.get(series))):
            found.append(Trend(series, plots))
    return found
