"""`vrepro matrix` and `minimize`."""

from typing import Annotated, Literal, Unpack

import typer

import vrepro
from vrepro.cli import options
from vrepro.errors import ExitCode
from vrepro.options import Options

_MINIMIZE_EXIT_CODES = {
    "minimal": ExitCode.PASSED,
    "not_reproduced": ExitCode.FAILED,
    "unfinished": ExitCode.UNTESTABLE,
    "untestable": ExitCode.UNTESTABLE,
}


@options.with_run_options()
def matrix(
    scenario: options.ScenarioArgument,
    vary: Annotated[
        list[str],
        typer.Option(metavar="KEY=A,B", help="backend, build, profile, or any key that --set takes."),
    ],
    one_at_a_time: Annotated[
        bool,
        typer.Option("--one-at-a-time", help="Start from each key's first value, and change one key a cell."),
    ] = False,
    repeat: Annotated[int, typer.Option(min=1, metavar="N", help="Runs of each cell.")] = 1,
    form: Annotated[Literal["text", "markdown"], typer.Option("--format")] = "text",
    max_time: options.MaxTime = None,
    parallel: options.Parallel = None,
    as_json: options.Json = False,
    **shared: Unpack[Options],
) -> None:
    """Run a scenario with settings varied, and count the failures of each combination. At most 256 cells.

    Exits 1 if any run failed, else 125 if a cell could not be tested.
    """
    from vrepro.report.matrix import matrix_markdown, print_matrix
    from vrepro.report.terminal import console
    from vrepro.search.matrix.cells import parse_axes

    table = vrepro.matrix(
        scenario,
        vary=parse_axes(vary),
        one_at_a_time=one_at_a_time,
        repeat=repeat,
        max_time=max_time,
        parallel=parallel,
        progress=True,
        **shared,
    )
    if form == "text" or as_json:
        print_matrix(console(stderr=as_json), table)
    if as_json or form == "markdown":
        print(table.model_dump_json(indent=1) if as_json else matrix_markdown(table))
    if any(cell.failed for cell in table.cells):
        raise typer.Exit(ExitCode.FAILED)
    raise typer.Exit(ExitCode.PASSED if all(cell.tested for cell in table.cells) else ExitCode.UNTESTABLE)


@options.with_run_options(backend=options.SearchBackend)
def minimize(
    scenario: options.ScenarioArgument,
    tries: Annotated[
        int, typer.Option(min=1, metavar="N", help="Give up if it passes this often at first.")
    ] = 8,
    max_runs: options.MaxRuns = 200,
    max_time: options.MaxTime = None,
    parallel: options.Parallel = None,
    as_json: options.Json = False,
    **shared: Unpack[Options],
) -> None:
    """Shrink a failing scenario, and print the smallest that fails in the same way.

    After a kill, the same command resumes. Exits 1 if it does not fail, and 125 if the budget ran out.
    """
    import sys

    from vrepro.report.minimize import findings, minimized_yaml
    from vrepro.text import printable

    answer = vrepro.minimize(
        scenario,
        tries=tries,
        max_runs=max_runs,
        max_time=max_time,
        parallel=parallel,
        progress=True,
        **shared,
    )
    if as_json or not (answer.scenario and sys.stdout.isatty()):
        print(printable("\n".join(findings(answer))), file=sys.stderr)
    if as_json:
        print(answer.model_dump_json(indent=1))
    elif answer.scenario:
        sys.stdout.buffer.write(minimized_yaml(answer).encode())  # a scenario is UTF-8 in any locale
    raise typer.Exit(_MINIMIZE_EXIT_CODES[answer.outcome])
