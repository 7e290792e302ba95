"""The geometry of the small plots: inline SVG, which follows the theme and links to the runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from vrepro.judge.intervals import share_interval
from vrepro.store.index import Entry

WIDTH, HEIGHT = 270, 130
_LEFT, _RIGHT, _TOP, _BOTTOM = 54, 260, 10, 106
_LEAST_SPAN = 0.04  # of the largest value, so that noise does not look like a cliff
_TITLES = {
    "accuracy": "Accuracy, with 95% interval",
    "kv_cache_gib": "KV cache, GiB",
    "throughput": "Throughput, tokens/s",
    "boot_seconds": "Boot, s",
}


@dataclass(frozen=True)
class Dot:
    entry: Entry
    label: str
    x: float
    y: float
    bar: tuple[float, float] | None


@dataclass(frozen=True)
class Plot:
    title: str
    dots: list[Dot]
    ticks: list[tuple[float, str]]
    baseline: float | None
    left: int = _LEFT
    right: int = _RIGHT


def _label(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"


def _plot(metric: str, entries: Sequence[Entry], baseline: float | None) -> Plot:
    values = [getattr(entry, metric) for entry in entries]
    intervals = [
        share_interval(value * entry.questions, entry.questions)
        if metric == "accuracy" and entry.questions
        else None
        for entry, value in zip(entries, values, strict=True)
    ]
    shown = [
        *values,
        *(end for interval in intervals for end in interval or ()),
        *([] if baseline is None else [baseline]),
    ]
    padding = max(0.0, _LEAST_SPAN * (max(shown) or 1) - (max(shown) - min(shown))) / 2
    low, high = max(0.0, min(shown) - padding), max(shown) + padding
    high = min(high, 1.0) if metric == "accuracy" else high
    low = 0.0 if metric in ("throughput", "boot_seconds") else low  # these wander

    def y(value: float) -> float:
        return round(_BOTTOM - (value - low) / (high - low or 1) * (_BOTTOM - _TOP), 1)

    step = (_RIGHT - _LEFT) / len(entries)
    dots = [
        Dot(
            entry,
            _label(value),
            round(_LEFT + (at + 0.5) * step, 1),
            y(value),
            (y(ends[0]), y(ends[1])) if ends else None,
        )
        for at, (entry, value, ends) in enumerate(zip(entries, values, intervals, strict=True))
    ]
    ticks = [(y(value), _label(round(value, 3))) for value in (low, (low + high) / 2, high)]
    return Plot(_TITLES[metric], dots, ticks, None if baseline is None else y(baseline))


def plots_of(entries: Sequence[Entry], baseline: Entry | None) -> Iterator[Plot]:
    for metric in _TITLES:
        if measured := [entry for entry in entries if getattr(entry, metric) is not None]:
            yield _plot(metric, measured, getattr(baseline, metric, None))
