"""Writes the site, and the last sweep as Markdown and JUnit XML beside it."""

import contextlib
import os
import re
import shlex
from collections import defaultdict
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2

from vrepro.digests import digest_files
from vrepro.errors import InputError
from vrepro.paths import files_under
from vrepro.report import figures, gate, markdown, matrix, sweep
from vrepro.report.documents import Documents
from vrepro.report.fault_location import rerun_outcome
from vrepro.report.junit import junit_xml
from vrepro.report.site import overview, plots
from vrepro.search.bisect.build_range import short
from vrepro.store.folders import RESULT_FILE, read_result
from vrepro.store.index import Entry, Index
from vrepro.text import printable

REPORT_FOLDER = "report"
_TEMPLATES = Path(__file__).with_name("templates")
_NIGHTS_IN_GRID = 21
_LOG_HEAD, _LOG_TAIL = 16_000, 48_000


def _page_name(name: str) -> str:
    return quote(name, safe="") + ".html"


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.globals |= {"figures": figures, "sweep_words": sweep, "matrix_words": matrix, "size": plots}
    environment.globals["rerun_outcome"] = rerun_outcome
    environment.filters |= {"page": lambda name: quote(_page_name(name)), "short": short, "shell": shlex.join}
    environment.filters["build"] = lambda spec: re.split("[@/:]", spec)[-1][:9]
    environment.tests["link"] = markdown.is_link
    return environment


def _head_and_tail(path: Path) -> str:
    with path.open("rb") as file:
        data, size = file.read(_LOG_HEAD + _LOG_TAIL), file.seek(0, os.SEEK_END)
        if size > len(data):
            file.seek(-_LOG_TAIL, os.SEEK_END)
            data = (
                data[:_LOG_HEAD]
                + b"\n[%d bytes left out; see the whole file]\n" % (size - len(data))
                + file.read()
            )
    return printable(data.decode(errors="replace").replace("\r\n", "\n").replace("\r", "\n"))


class _Site:
    def __init__(self, store: Path, runs: set[str]) -> None:
        self.folder, self._store, self._runs = store / REPORT_FOLDER, store, runs
        self._environment = _environment()
        self._pages: dict[str, set[str]] = defaultdict(set)
        self._look = digest_files(_TEMPLATES, files_under(_TEMPLATES))
        for kind in ("runs", "scenarios", "searches"):
            (self.folder / kind).mkdir(parents=True, exist_ok=True)
            self._pages[kind] = set()
        self._is_same_look = (self.folder / f".look-{self._look}").exists()

    def write(self, name: str, text: str) -> None:
        """Another report may be writing the same file."""
        unfinished = self.folder / f".unfinished-{os.getpid()}"
        unfinished.write_text(text, encoding="utf-8", errors="replace")
        unfinished.rename(self.folder / name)

    def page(self, kind: str, name: str, template: str, /, **values: Any) -> None:
        self._pages[kind].add(_page_name(name))
        text = self._environment.get_template(template).render(
            root="../" if kind else "", stored=self._runs, **values
        )
        self.write(f"{kind or '.'}/{_page_name(name)}", text)

    def run_page(self, entry: Entry) -> None:
        folder, name = self._store / entry.id, _page_name(entry.id)
        with contextlib.suppress(FileNotFoundError):
            if (
                self._is_same_look
                and (self.folder / "runs" / name).stat().st_mtime > (folder / RESULT_FILE).stat().st_mtime
            ):
                return self._pages["runs"].add(name)
        with contextlib.suppress(InputError, FileNotFoundError):  # pruned meanwhile
            files = sorted(
                file.name for file in os.scandir(folder) if file.is_file() and not file.name.startswith(".")
            )
            logs = {name: _head_and_tail(folder / name) for name in files if name.endswith((".log", ".txt"))}
            self.page(
                "runs",
                entry.id,
                "run.html",
                result=read_result(folder),
                folder=entry.id,
                files=files,
                logs=logs,
            )
        return None

    def tidy(self) -> None:
        for kind in filter(None, self._pages):
            for path in (self.folder / kind).iterdir():
                if path.name not in self._pages[kind]:
                    path.unlink(missing_ok=True)
        for path in self.folder.glob(".look-*"):
            path.unlink(missing_ok=True)
        (self.folder / f".look-{self._look}").touch()


def _write(
    site: _Site, index: Index, entries: list[Entry], documents: Documents, problems: list[str]
) -> None:
    trends, by_scenario = (
        overview.trends(entries, {key[0]: one for key, one in index.baselines().items()}),
        defaultdict(list),
    )
    for entry in entries:
        by_scenario[entry.scenario].append(entry)
        site.run_page(entry)
    for name, runs in by_scenario.items():
        its_trends = [trend for trend in trends if trend.series.scenario == name]
        site.page("scenarios", name, "scenario.html", name=name, entries=runs[::-1], trends=its_trends)
    for name, night in documents.sweeps.items():
        site.page("searches", name, "sweep.html", night=night, bisects=documents.bisects)
    for name, answer in documents.bisects.items():
        site.page("searches", name, "bisect.html", answer=answer)
    for name, table in documents.matrices.items():
        site.page("searches", name, "matrix.html", table=table)
    nights = documents.nights[-_NIGHTS_IN_GRID:]
    site.page(
        "",
        "index",
        "index.html",
        nights=nights,
        grid=overview.grid(entries, nights),
        trends=trends,
        scenarios=by_scenario,
        bisects=documents.bisects,
        matrices=documents.matrices,
        problems=problems,
    )
    site.write("style.css", (_TEMPLATES / "style.css").read_text())
    if last := documents.last_sweep:
        site.write("report.md", gate.markdown_of(last))
        site.write("junit.xml", junit_xml(index.store, last))
    site.tidy()


def write_site(store: Path) -> tuple[Path, list[str]]:
    """The first page, and why each file that was left out could not be read."""
    with contextlib.closing(Index(store)) as index:
        entries, documents = index.entries(), Documents(store)
        problems = [*index.problems(), *documents.problems]
        try:
            site = _Site(store, {entry.id for entry in entries})
            _write(site, index, entries, documents, problems)
        except OSError as error:
            raise InputError(
                f"cannot write the report in {store}: {error}; make it writable, or free some space"
            ) from error
    return site.folder / "index.html", problems
