"""Progress by phase on standard error: a spinner on a terminal, and plain lines in a log."""

import time
from typing import Self

from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from vrepro.report.terminal import console
from vrepro.text import printable


class LiveProgress:
    def __init__(self, *, quiet: bool = False) -> None:
        self._console = console(stderr=True, quiet=quiet)
        self._line = ""
        self._began = self._shown_since = time.time()
        self._spinner = Spinner("dots")
        self._live = Live(
            console=self._console, get_renderable=self._render, transient=True, refresh_per_second=4
        )

    def __call__(self, phase: str, detail: str, began: float) -> None:
        self._finish_phase(began)
        self._line, self._began, self._shown_since = (
            printable(f"{phase:<14} {detail}".rstrip()),
            began,
            time.time(),
        )
        if not self._console.is_terminal:
            self._console.print(f"  {self._line}")

    def _finish_phase(self, ended: float) -> None:
        if self._line and self._console.is_terminal:
            self._console.print(f"  {self._line:<64} {max(0, ended - self._began):6.1f} s", style="dim")

    def _render(self) -> Spinner:
        self._spinner.text = Text(f"{self._line:<64} {time.time() - self._shown_since:6.1f} s")
        return self._spinner

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()
