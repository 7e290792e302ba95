"""Writes the site, and the last sweep as Markdown and JUnit XML beside it. No link leaves its folder."""

import contextlib
import functools
import shlex
from collections import defaultdict
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
from filelock import FileLock

from vrepro.digests import digest
from vrepro.errors import InputError
from vrepro.judge.verdict import format_number
from vrepro.nights.summary import Sweep
from vrepro.records import Result
from vrepro.report import bisect, figures, gate, markdown, matrix, sweep
from vrepro.report.documents import Documents
from vrepro.report.fault_location import rerun_outcome
from vrepro.report.junit import junit_xml
from vrepro.report.site import evidence, overview, plots
from vrepro.report.site.folder import SiteFolder
from vrepro.report.site.logs import view_of
from vrepro.report.site.origins import origins_of_runs
from vrepro.report.terminal import result_rows
from vrepro.runs.identity import provenance
from vrepro.search.bisect.build_range import short
from vrepro.search.sweep.cells import DEFAULT_BUILD
from vrepro.search.triage.result import COMMENT_FILE, Triage
from vrepro.store.folders import RESULT_FILE, SCENARIO_FILE
from vrepro.store.index import Entry, Index

REPORT_FOLDER = "report"
_TEMPLATES = Path(__file__).with_name("templates")
_NIGHTS_ON_INDEX, _GATES_ON_INDEX, _POSITIONS_OF_A_SCENARIO = 21, 5, 60


def _page_name(name: str) -> str:
    return quote(name, safe="") + ".html"


@functools.lru_cache(1 << 16)
def _page_address(name: str) -> str:
    return quote(_page_name(name))


def _rerun_command(result: Result, scenario: Path | str) -> str:
    build = [] if result.build.spec == DEFAULT_BUILD else ["--build", result.build.spec]
    return shlex.join(["vrepro", "run", str(scenario), *build])


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    words = {"sweep_words": sweep, "gate_words": gate, "bisect_words": bisect, "matrix_words": matrix}
    environment.globals |= words | {"figures": figures, "overview": overview, "size": plots}
    environment.globals |= {"rerun_outcome": rerun_outcome, "result_rows": result_rows}
    environment.filters |= {"page": _page_address, "short": short, "shell": shlex.join}
    environment.filters |= {"number": format_number, "rerun_command": _rerun_command}
    environment.filters["moment"] = lambda time: f"{time:%Y-%m-%d %H:%M} UTC" if time else ""
    environment.tests["link"] = markdown.is_link
    return environment


class _Site:
    def __init__(self, index: Index, documents: Documents) -> None:
        self._store, self._documents = index.store.absolute(), documents
        self._entries = {entry.id: entry for entry in index.entries()}
        self._baselines = list(index.baselines().values())
        self._baselines.sort(key=lambda entry: entry.accepted or "")
        self._folder = SiteFolder(self._store / REPORT_FOLDER)
        self._by_scenario: dict[str, list[Entry]] = defaultdict(list)
        for entry in self._entries.values():
            self._by_scenario[entry.scenario].append(entry)
        self._environment = _environment()
        self._environment.globals |= {"stored": self._entries, "scenarios": self._by_scenario}
        self._origins = origins_of_runs(documents)
        self._environment.globals |= {"documents": documents, "origins": self._origins}
        self._look = digest([provenance().checks, str(self._store)])

    def _page(self, kind: str, name: str, template: str, /, **values: Any) -> None:
        text = self._environment.get_template(template).render(root="../" if kind else "", **values)
        self._folder.write(f"{kind or '.'}/{_page_name(name)}", text)

    def _run_page(self, run: str, night: Sweep | None, sections: list[sweep.ReportSection]) -> None:
        """`sections` holds what its sweep said of it."""
        folder, copy = self._store / run, self._folder.path / "runs" / run
        linked = [
            getattr(one, "since", None) in self._entries
            for part in sections
            for group in part.groups
            for one in group.remarks
        ]
        searches = len(self._documents.bisects) if sections else 0
        said = [night and sweep.headline(night), sections, linked, searches, self._origins.get(run)]
        stamp = digest([self._look, str((folder / RESULT_FILE).stat().st_mtime_ns), repr(said)])
        has_files, has_page = (self._folder.keep(f"runs/{name}", stamp) for name in (run, _page_name(run)))
        if has_files and has_page:
            return
        result, files = evidence.publish(folder, copy)
        if result.attempts:  # Prune may take those, so this page is never taken as fresh.
            self._folder.keep(f"runs/{run}")
        logs = (name for name in files if name.endswith((".log", ".txt")) and "/" not in name)
        views = {name: view for name in logs if (view := view_of(copy / name, result.failure))}
        at_fault = {one.log for one in result.servers if one.failure and one.failure == result.failure}
        views = dict(sorted(views.items(), key=lambda pair: (pair[0] not in at_fault, not pair[1].marked)))
        self._page(
            "runs", run, "run.html", result=result, run=run, night=night, sections=sections, files=files,
            logs=views, scenario_file=copy / SCENARIO_FILE,
        )  # fmt: skip

    def _run_pages(self) -> None:
        sweeps = self._documents.sweeps.values()
        sides = ((night, side) for night in sweeps for cell in night.cells for side in (cell, cell.against))
        cells = {run: (night, side) for night, side in sides if side for run in side.runs}
        outlines = {night.id: sweep.outline(night) for night in sweeps}
        for run in list(self._entries):
            night, cell = cells.get(run, (None, None))
            sections = sweep.only_about(outlines[night.id], cell) if night and cell else []
            with contextlib.suppress(InputError, FileNotFoundError):  # pruned meanwhile
                self._run_page(run, night, sections)

    def _search_pages(self) -> None:
        documents, nights = self._documents, self._documents.nights
        around = {
            night.id: (nights[at - 1] if at else None, nights[at + 1 : at + 2])
            for at, night in enumerate(nights)
        }
        for name, night in documents.sweeps.items():
            before, after = around.get(night.id, (None, []))
            self._page(
                "searches", name, "sweep.html", night=night, before=before, after=next(iter(after), None)
            )
        for name, answer in documents.bisects.items():
            self._page("searches", name, "bisect.html", answer=answer, started=documents.started(name))
        for name, table in documents.matrices.items():
            self._page("searches", name, "matrix.html", table=table)
        for name, triage in documents.triages.items():
            self._triage_page(name, triage)

    def _triage_page(self, name: str, triage: Triage) -> None:
        """An older triage has only the scenario and the command that were made for its own machine."""
        command = triage.posted_command or shlex.join(
            SCENARIO_FILE if word == triage.scenario else word for word in shlex.split(triage.command or "")
        )
        files = {SCENARIO_FILE: triage.posted_scenario or triage.scenario_text, COMMENT_FILE: triage.markdown}
        self._folder.keep(f"searches/{name}")
        for file, text in files.items():
            if text:
                self._folder.write(f"searches/{name}/{file}", text)
        self._page("searches", name, "triage.html", triage=triage, folder=name, files=files, command=command)

    def _trends(
        self, histories: dict[overview.Setting, list[overview.Square]], most: int
    ) -> dict[overview.Setting, list[plots.Plot]]:
        found = {
            setting: list(plots.plots_of(squares[-most:], self._baselines))
            for setting, squares in histories.items()
        }
        return {setting: its_plots for setting, its_plots in found.items() if its_plots}

    def write(self, problems: list[str]) -> None:
        self._run_pages()
        self._search_pages()
        nights = self._documents.nights
        columns = overview.columns(nights, self._entries)
        histories = overview.histories(columns, list(self._entries.values()))
        for name, runs in self._by_scenario.items():
            its_own = {setting: squares for setting, squares in histories.items() if setting.scenario == name}
            trends = self._trends(its_own, _POSITIONS_OF_A_SCENARIO)
            self._page("scenarios", name, "scenario.html", name=name, entries=runs[::-1], trends=trends)
        recent = {night.id for night in nights[-_NIGHTS_ON_INDEX:]}
        shown = [column for column in columns if column.night.id in recent]
        current = {one: histories[one] for one in overview.rows(shown)} or histories
        gates = [one for one in reversed(self._documents.sweeps.values()) if one.purpose == "gate"]
        self._page("", "nights", "nights.html")
        self._page(
            "",
            "index",
            "index.html",
            columns=shown,
            gates=gates[:_GATES_ON_INDEX],
            trends=self._trends(current, _NIGHTS_ON_INDEX),
            problems=problems,
        )
        self._folder.write("style.css", (_TEMPLATES / "style.css").read_text())
        if last := self._documents.last_sweep:
            self._folder.write("report.md", gate.markdown_of(last))
            self._folder.write("junit.xml", junit_xml(self._store, last))
        self._folder.finish()


def write_site(store: Path) -> tuple[Path, list[str]]:
    """The first page, and why each file that was left out could not be read."""
    try:
        (store / REPORT_FOLDER).mkdir(parents=True, exist_ok=True)
        # Sweeps that share a store would otherwise remove each other's new pages.
        with FileLock(store / REPORT_FOLDER / ".lock"), contextlib.closing(Index(store)) as index:
            documents = Documents(store, index.quoted_secrets())
            problems = [*index.problems(), *documents.problems]
            _Site(index, documents).write(problems)
    except OSError as error:
        fix = "make it writable, or free some space"
        raise InputError(f"cannot write the report in {store}: {error}; {fix}") from error
    return store / REPORT_FOLDER / "index.html", problems
