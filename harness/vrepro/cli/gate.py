"""`vrepro gate`."""

import sys
from pathlib import Path
from typing import Annotated, Unpack

import typer

import vrepro
from vrepro.cli import options
from vrepro.cli.sweep import EXIT_CODES
from vrepro.errors import ExitCode
from vrepro.options import Options

AlsoIn = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Also run the chosen set-ups in this profile; 'full' takes real GPUs."),
]


@options.with_run_options(build=None, backend=None, patches=None, profile=AlsoIn)
def gate(
    checkout: Annotated[Path, typer.Argument(metavar="CHECKOUT", help="A clone of vLLM, with its edits.")],
    against: Annotated[
        str | None, typer.Option(metavar="REV", help="The base. By default, the merge base with main.")
    ] = None,
    known: options.Known = None,
    max_time: Annotated[str | None, typer.Option(metavar="TIME", help="Stop every run by then: 20m.")] = None,
    parallel: options.Parallel = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Use no index, and no earlier result.")] = False,
    fill_index: Annotated[
        bool, typer.Option("--fill-index", help="Judge nothing; run the base on each model, for later gates.")
    ] = False,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write JUnit XML here.")] = None,
    annotations: Annotated[
        bool,
        typer.Option(
            "--annotations/--no-annotations",
            envvar="GITHUB_ACTIONS",
            help="Print GitHub's annotations to standard error.",
        ),
    ] = False,
    as_json: options.Json = False,
    **shared: Unpack[Options],
) -> None:
    """Run the lines that a checkout changes, and compare it with its base.

    Exits 1 if something got worse, and 125 if a changed function of ROCm's own code was never entered.
    """
    from vrepro.report.gate import gate_annotations, gate_markdown

    if fill_index:
        raise typer.Exit(_fill_index(checkout, against, max_time, parallel, shared, as_json))
    judged = vrepro.gate(
        checkout,
        against=against,
        known=known or (),
        max_time=max_time,
        parallel=parallel,
        fresh=fresh,
        junit=junit,
        progress=True,
        **shared,
    )
    print(gate_markdown(judged), end="", file=sys.stderr if as_json else sys.stdout)
    if annotations:
        print(gate_annotations(judged), end="", file=sys.stderr)
    if as_json:
        print(judged.model_dump_json(indent=1))
    raise typer.Exit(EXIT_CODES[judged.outcome])


def _fill_index(
    checkout: Path,
    against: str | None,
    max_time: str | None,
    parallel: int | None,
    shared: Options,
    as_json: bool,
) -> ExitCode:
    import json

    from vrepro.api.gate import fill_index

    runs = fill_index(checkout, against, max_time, parallel, shared)
    passed = sum(run.verdict == "pass" for run in runs)
    document = {"runs": [run.model_dump(mode="json") for run in runs]}
    print(
        json.dumps(document, indent=1) if as_json else f"The index got {len(runs)} set-ups; {passed} passed."
    )
    return ExitCode.UNTESTABLE if runs and not passed else ExitCode.PASSED
