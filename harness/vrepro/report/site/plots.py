"""The geometry of the plots: inline SVG with a position for each night, which links to its run."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

from rich.cells import cell_len

from vrepro.judge.intervals import share_interval
from vrepro.report.site.overview import Square
from vrepro.store.index import Entry

TOP, BOTTOM, LABELS_TOP, LABEL_DEGREES = 10, 96, 118, 60
_AXIS, _LEAST_WIDTH, _LEAST_STEP = 68, 170, 17
_CHARACTER_WIDTH, _LINE_HEIGHT = 6.2, 12  # of the labels' monospaced font
_LEAST_SPAN = 0.04  # of the largest value, so that noise does not look like a cliff
_LONGEST_NAME = 21
_TITLES = {
    "accuracy": "Accuracy",
    "kv_cache_gib": "KV cache, GiB",
    "kv_cache_tokens": "KV cache, tokens",
    "throughput": "Throughput, tokens/s",
    "boot_seconds": "Boot, s",
}


@dataclass(frozen=True)
class Position:
    square: Square
    status: str
    entry: Entry | None
    x: float
    y: float | None
    """None for a night that did not measure it."""
    bar: tuple[float, float] | None
    value: str
    label: str


@dataclass(frozen=True)
class Plot:
    title: str
    positions: list[Position]
    lines: list[str]
    """The points of each unbroken stretch."""
    edits: list[float]
    ticks: list[tuple[float, str]]
    baseline: tuple[float, float, float] | None
    """Its ends, and its height."""
    left: float
    right: float
    height: int

    @property
    def width(self) -> float:
        return self.right + _AXIS

    @property
    def is_of_nights(self) -> bool:
        return self.positions[0].square.is_of_a_night


def _label(value: float) -> str:
    return (
        f"{value:,.0f}" if 1000 <= value < 1e7 else f"{value / 1e6:,.1f}M" if value >= 1e7 else f"{value:.4g}"
    )


def _caption(square: Square) -> str:
    """The build and the day. A long branch does without its commit, and any long name without its middle."""
    name = square.build if len(square.build) <= _LONGEST_NAME else square.build.split()[0]
    if len(name) > _LONGEST_NAME:
        name = f"{name[: _LONGEST_NAME // 2]}…{name[-(_LONGEST_NAME // 2) :]}"
    return f"{name} {square.when.split()[0]}"


def _length(caption: str) -> float:
    return _CHARACTER_WIDTH * cell_len(caption)


def _measuring(square: Square, metric: str) -> Entry | None:
    """A try that crashed may have measured it too, but one that passed says more."""
    tries = [entry for entry in square.tries if getattr(entry, metric) is not None]
    return min(tries, key=lambda entry: entry.verdict != "pass", default=None)


def _range(metric: str, shown: Sequence[float]) -> tuple[float, float]:
    padding = max(0.0, _LEAST_SPAN * (max(shown) or 1) - (max(shown) - min(shown))) / 2
    low, high = max(0.0, min(shown) - padding), max(shown) + padding
    is_timing = metric in ("throughput", "boot_seconds")  # These wander.
    return 0.0 if is_timing else low, min(high, 1.0) if metric == "accuracy" else high


def _plot(metric: str, squares: Sequence[Square], baseline: Entry | None) -> Plot | None:
    entries = [_measuring(square, metric) for square in squares]
    if not (values := {entry.id: getattr(entry, metric) for entry in entries if entry}):
        return None
    asked = ((one.id, one.questions) for one in entries if one and metric == "accuracy")
    intervals = {run: share_interval(values[run] * count, count) for run, count in asked if count}
    base = getattr(baseline, metric, None)
    ends = [end for interval in intervals.values() for end in interval]
    low, high = _range(metric, [*values.values(), *ends, *([] if base is None else [base])])

    def y(value: float) -> float:
        return round(BOTTOM - (value - low) / (high - low or 1) * (BOTTOM - TOP), 1)

    step, positions = max(_LEAST_STEP, _LEAST_WIDTH / len(squares)), []
    captions, slant = list(map(_caption, squares)), math.radians(LABEL_DEGREES)
    overhangs = (_length(text) * math.cos(slant) - (at + 0.5) * step for at, text in enumerate(captions))
    left = max(0, math.ceil(max(overhangs) + _LINE_HEIGHT))
    for at, (square, entry, caption) in enumerate(zip(squares, entries, captions, strict=True)):
        x, interval = round(left + (at + 0.5) * step, 1), intervals.get(entry.id) if entry else None
        if entry:
            value, bar = values[entry.id], (y(interval[0]), y(interval[1])) if interval else None
            status = square.status_in(metric)
            positions.append(Position(square, status, entry, x, y(value), bar, _label(value), caption))
        else:
            first = next(iter(square.tries), None)
            positions.append(Position(square, square.status, first, x, None, None, "no value", caption))
    stored = [(one.x, one.entry.content) for one in positions if one.entry]
    # A line between single runs would show a trend where there is only a search's order.
    of_nights = (one for one in positions if one.square.is_of_a_night)
    stretches = groupby(of_nights, lambda one: one.y is not None and one.entry and one.entry.series)
    held = [x for x, content in stored if baseline and content == baseline.content]
    labels = dict.fromkeys(one.accuracy_label for one in entries if one and metric == "accuracy")
    return Plot(
        title=" on ".join(filter(None, [_TITLES[metric], "; ".join(filter(None, labels))])),
        positions=positions,
        lines=[
            " ".join(f"{one.x},{one.y}" for one in stretch) for is_drawn, stretch in stretches if is_drawn
        ],
        edits=[x - step / 2 for (_, before), (x, after) in pairwise(stored) if before != after],
        ticks=[(y(value), _label(round(value, 3))) for value in (low, (low + high) / 2, high)],
        baseline=(held[0] - step / 2, held[-1] + step / 2, y(base)) if held and base is not None else None,
        left=left,
        right=round(left + step * len(squares), 1),
        height=math.ceil(LABELS_TOP + max(map(_length, captions)) * math.sin(slant) + _LINE_HEIGHT / 2),
    )


def plots_of(squares: Sequence[Square], baselines: Sequence[Entry]) -> Iterator[Plot]:
    """`baselines` are in the order of their acceptance."""
    shown = [square.tries[0] for square in squares if square.tries]
    fitting = (one for one in reversed(baselines) if shown and one.series[:4] == shown[-1].series[:4])
    baseline = next((one for one in fitting if one.line in (None, shown[-1].line)), None)
    yield from filter(None, (_plot(metric, squares, baseline) for metric in _TITLES))
