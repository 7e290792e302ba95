"""`vrepro triage`."""

import sys
from typing import Annotated, Literal, Unpack

import typer

import vrepro
from vrepro.cli import options
from vrepro.cli.import_paste import Pick, Variables
from vrepro.cli.input_file import opened
from vrepro.errors import ExitCode
from vrepro.options import Options

EXIT_CODES = {
    "reproduced": ExitCode.PASSED,
    "not_run": ExitCode.PASSED,
    "other_failure": ExitCode.FAILED,
    "not_reproduced": ExitCode.FAILED,
    "untestable": ExitCode.UNTESTABLE,
}
_Build = Annotated[
    str | None, typer.Option(metavar="SPEC", help="Reproduce on this, not on the report's version.")
]
_Profile = Annotated[
    str | None, typer.Option(metavar="NAME", help="Try only this: dry, dry-compile, mini or full.")
]


@options.with_run_options(build=_Build, profile=_Profile, backend=None, patches=None)
def triage(
    report: Annotated[
        str, typer.Argument(metavar="REPORT", help="A file, a GitHub issue's URL, or '-' for standard input.")
    ],
    repo: Annotated[
        str | None, typer.Option("--repo", metavar="REPO", help="Also search this path's or URL's commits.")
    ] = None,
    variables: Variables = None,
    pick: Pick = None,
    trust: Annotated[
        bool, typer.Option("--trust", help="Let the report load code: its image, plugins and remote code.")
    ] = False,
    until: Annotated[
        Literal["read", "reproduce", "fix", "culprit", "shrink"],
        typer.Option(help="The last stage. With `read`, nothing is run."),
    ] = "shrink",
    max_time: Annotated[
        str, typer.Option(metavar="TIME", help="Stop after this time, and print what is known.")
    ] = "30m",
    fresh: options.Fresh = False,
    as_json: options.Json = False,
    **shared: Unpack[Options],
) -> None:
    """Reproduce a bug report, find its fix and its culprit, and print a comment to post.

    After a kill, or when the time is up, the same command resumes. Exits 0 when the reported failure is
    reproduced, 1 when it is not, and 125 when nothing could be tested.
    """
    from vrepro.importer import MAX_BYTES, parse_variables
    from vrepro.text import printable

    source: str | bytes = report
    if report == "-":
        with opened(report) as stream:
            source = stream.read(MAX_BYTES + 1)
    answer = vrepro.triage(
        source,
        repo=repo,
        variables=parse_variables(variables or ()),
        pick=pick,
        trust=trust,
        until=until,
        max_time=max_time,
        fresh=fresh,
        progress=True,
        **shared,
    )
    if answer.unfinished:
        print("The time is up; the same command resumes from here.", file=sys.stderr)
    if answer.command:
        print(printable(f"saved: {answer.command}"), file=sys.stderr)
    print(answer.model_dump_json(indent=1) if as_json else answer.markdown.rstrip("\n"))
    raise typer.Exit(EXIT_CODES[answer.outcome])
