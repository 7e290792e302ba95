"""`vrepro report`, `history`, `baseline` and `prune`: the commands over a whole store."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from vrepro.cli import options
from vrepro.errors import InputError

if TYPE_CHECKING:
    from vrepro.store.index import Entry, Index

OneScenario = Annotated[
    str | None,
    typer.Argument(metavar="[SCENARIO]", help="Only this scenario's.", autocompletion=options.scenario_names),
]


def _name_problems(problems: list[str]) -> None:
    import sys

    from vrepro.text import printable

    for problem in problems:
        print(printable(f"vrepro: skipped: {problem}"), file=sys.stderr)


def _require_store(results: Path) -> None:
    if not results.is_dir():
        raise InputError(f"there is no folder {results}; give the store with --results")


def _open_index(results: Path, scenario: str | None) -> "Index":
    from vrepro.store.index import Index
    from vrepro.text import suggestion

    _require_store(results)
    index = Index(results)
    _name_problems(index.problems())
    if scenario and scenario not in index.scenarios():
        raise InputError(f"{results} holds no run of '{scenario}'; {suggestion(scenario, index.scenarios())}")
    return index


def _print_entries(entries: list["Entry"], as_json: bool) -> None:
    import json

    from vrepro.report.terminal import console, print_columns

    if as_json:
        return print(json.dumps([entry._asdict() for entry in entries], indent=1))
    rows = [["run", "verdict", "build", "setting", "KV GiB", "accuracy", "tokens/s", "cause"]]
    for entry in entries:
        numbers = [
            "" if value is None else f"{value:.5g}"
            for value in (entry.kv_cache_gib, entry.accuracy, entry.throughput)
        ]
        setting = f"{entry.profile}, {entry.backend}, {entry.hardware}"
        rows.append([entry.id, entry.verdict, entry.build, setting, *numbers, (entry.title or "")[:100]])
    return print_columns(console(), rows)


def report(
    form: Annotated[
        Literal["html", "markdown", "junit"],
        typer.Option("--format", help="Write the site, or print the last sweep."),
    ] = "html",
    results: options.Results = options.DEFAULT_RESULTS,
    as_json: options.Json = False,
) -> None:
    """Write the stored results as a static site, in results/report/."""
    import json

    from vrepro.report.documents import Documents
    from vrepro.report.gate import markdown_of
    from vrepro.report.junit import junit_xml
    from vrepro.report.site.pages import write_site

    _require_store(results)
    if form == "html":
        page, problems = write_site(results)
        _name_problems(problems)
        return print(json.dumps({"index": str(page), "skipped": problems}) if as_json else page)
    documents = Documents(results, _open_index(results, None).quoted_secrets())
    _name_problems(documents.problems)
    if not (night := documents.last_sweep):
        raise InputError(f"{results} holds no sweep; run `vrepro sweep` first")
    text = markdown_of(night) if form == "markdown" else junit_xml(results, night)
    return print(json.dumps({form: text}) if as_json else text.rstrip("\n"))


def history(
    scenario: OneScenario = None,
    limit: Annotated[int, typer.Option(min=1, max=10**9, metavar="N", help="List only the newest N.")] = 30,
    results: options.Results = options.DEFAULT_RESULTS,
    as_json: options.Json = False,
) -> None:
    """List stored runs, oldest first."""
    _print_entries(_open_index(results, scenario).entries(scenario, limit), as_json)


def baseline(
    scenario: OneScenario = None,
    run: Annotated[
        str | None,
        typer.Option("--accept", metavar="RUN", help="Make this run, or a scenario's last, the baseline."),
    ] = None,
    known: options.Known = None,
    results: options.Results = options.DEFAULT_RESULTS,
    as_json: options.Json = False,
) -> None:
    """Show the runs that sweeps compare against, or accept one."""
    from vrepro.nights.known import load_known_bugs
    from vrepro.store.baselines import accept
    from vrepro.store.folders import find_run, read_result

    if run:
        result = read_result(folder := find_run(run, results))
        if not load_known_bugs(known or ()).allows_as_baseline(result):
            raise InputError(
                f"{folder.name} did not pass ({result.verdict}), so it cannot be a baseline; "
                "accept a run that passed, or list its failures in known-bugs.yaml"
            )
        accept(folder, "user")
        scenario, results = result.scenario, folder.parent
    baselines = _open_index(results, scenario).baselines().values()
    _print_entries([entry for entry in baselines if scenario in (None, entry.scenario)], as_json)


def prune(
    days: Annotated[
        float, typer.Option(min=0, max=36500, metavar="N", help="Keep what is younger than this many days.")
    ] = 90,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    results: options.Results = options.DEFAULT_RESULTS,
    as_json: options.Json = False,
) -> None:
    """Delete old results. Baselines and each scenario's last night and last pass are kept."""
    import json

    from vrepro.nights.retention import expired, remove
    from vrepro.report.site.pages import REPORT_FOLDER, write_site

    _require_store(results)
    folders = expired(results, days)
    for folder in [] if dry_run else folders:
        remove(folder)
    if folders and not dry_run and (results / REPORT_FOLDER).is_dir():
        write_site(results)
    if as_json:
        return print(json.dumps({"removed": list(map(str, folders))}))
    verb = "would remove" if dry_run else "removed"
    return print("\n".join([*(f"{verb} {folder}" for folder in folders), f"{verb} {len(folders)} folders"]))
