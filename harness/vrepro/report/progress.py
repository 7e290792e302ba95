"""A search's progress on standard error: a line for each run, and a spinner for each that is under way."""

import time
from collections.abc import Callable
from typing import Self

from rich.console import Group
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from vrepro.report.figures import duration
from vrepro.report.terminal import VERDICT_STYLES, console
from vrepro.runs.job import QUEUED
from vrepro.search.driver import How, Strategy, Trial, Watcher
from vrepro.text import printable


class SearchProgress(Watcher):
    def __init__(self, label: Callable[[str], str] = str, *, quiet: bool = False) -> None:
        """`label` turns a run's key into a few words."""
        self._console, self._label = console(stderr=True, quiet=quiet), label
        self._running: list[tuple[str, float]] = []
        self._phases: dict[str, tuple[str, str]] = {}
        self._seconds: list[float] = []
        self._spinner = Spinner("dots")
        self._live = Live(
            console=self._console, get_renderable=self._render, transient=True, refresh_per_second=4
        )

    def _render(self) -> Group:
        mark = self._spinner.render(time.time())
        rows = [
            [f"  {mark} {self._label(key)}", *self._phases.get(key, ()), duration(time.time() - since)]
            for key, since in list(self._running)
        ]
        return Group(*(Text(printable("  ".join(row))) for row in rows))

    def started(self, key: str) -> None:
        self._running.append((key, time.time()))
        if self._console.is_terminal:
            self._live.start()

    def phase(self, key: str, name: str, detail: str) -> None:
        is_new = self._phases.get(key, ("", ""))[0] != name
        if name == QUEUED and is_new and not self._console.is_terminal:
            self._console.print(printable(f"     {self._label(key)}  queued {detail}"))
        self._phases[key] = name, detail

    def _ended(self, key: str) -> None:
        self._running.remove(next(run for run in self._running if run[0] == key))
        if not self._running:
            self._live.stop()

    def dropped(self, key: str, why: str) -> None:
        self._ended(key)
        self._console.print(printable(f"     {self._label(key):<10} {why}"), style="dim")

    def switched_to_upstream(self, why: str) -> None:
        self._console.print(printable(f"Under the bundled backend: {why}"))
        self._console.print("Going on under upstream; --backend upstream starts there.", style="bold")

    def name_of(self, trial: Trial) -> str:
        return self._label(trial.key)

    def remarks(self, trial: Trial, strategy: Strategy) -> list[str]:
        return [trial.result.failure.title[:100]] if trial.result.failure else []

    def took(self, trial: Trial, strategy: Strategy, how: How) -> None:
        result = trial.result
        self._seconds.append(result.seconds)
        if how == "ran":
            self._ended(trial.key)
        took = duration(result.seconds) if how == "ran" else how
        self._console.print(
            Text.assemble(
                printable(f"{len(self._seconds):>4} {self.name_of(trial):<10} "),
                (f"{result.verdict:<10}", VERDICT_STYLES[result.verdict]),
                printable(f" {took:>8}  {'; '.join(self.remarks(trial, strategy))}".rstrip()),
            )
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()
