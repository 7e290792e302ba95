"""`vrepro show` and `export`."""

import tempfile
from pathlib import Path
from typing import Annotated, Literal

import typer

from vrepro.cli import options


def show(
    run: options.RunArgument = "latest",
    results: options.Results = options.DEFAULT_RESULTS,
    log: Annotated[bool, typer.Option("--log", help="Print its logs instead.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show a stored run."""
    from vrepro.report.terminal import console, print_summary
    from vrepro.store.folders import find_run, read_result
    from vrepro.text import printable

    folder = find_run(run, results)
    result = read_result(folder)
    if as_json:
        print(result.model_dump_json(indent=1))
    elif log:
        for path in sorted(folder.glob("*.log")):
            print(f"==> {path.name} <==")
            with path.open(encoding="utf-8", errors="replace") as lines:
                for line in lines:
                    print(printable(line.rstrip("\n")))
    else:
        print_summary(console(), result, folder, whole=True)


def export(
    run: options.RunArgument = "latest",
    form: Annotated[
        Literal["script", "markdown"], typer.Option("--format", help="A bash script, or a bug report.")
    ] = "script",
    results: options.Results = options.DEFAULT_RESULTS,
) -> None:
    """Print a stored run as a script that needs no vrepro, or as a bug report."""
    from vrepro.export.bug_report import bug_report
    from vrepro.export.script import bash_script
    from vrepro.store.folders import find_run, read_result, read_scenario
    from vrepro.store.masking import masked_copy

    write = bash_script if form == "script" else bug_report
    with tempfile.TemporaryDirectory() as name:
        masked_copy(find_run(run, results), folder := Path(name))
        result = read_result(folder)
        print(write(result, read_scenario(folder).with_rules(result.by_version)), end="")
