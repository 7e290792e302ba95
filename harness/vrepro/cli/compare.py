"""`vrepro compare`."""

from pathlib import Path
from typing import Annotated, Unpack

import typer

import vrepro
from vrepro.cli import options
from vrepro.options import Options

PatchesAfter = Annotated[
    list[Path] | None,
    typer.Option("--patch", metavar="FILE", help="Apply to --after, which then defaults to --before."),
]


@options.with_run_options(build=None, patches=PatchesAfter)
def compare(
    scenario: options.ScenarioArgument,
    before: Annotated[str | None, typer.Option(metavar="SPEC", help="By default `history.bad`.")] = None,
    after: Annotated[str | None, typer.Option(metavar="SPEC", help="By default `history.good`.")] = None,
    as_json: options.Json = False,
    **shared: Unpack[Options],
) -> None:
    """Run two builds; print a pull request's before/after table.

    Exits as the run after does, or with 125 if the run before could not be tested.
    """
    both = vrepro.compare(scenario, before=before, after=after, progress=True, **shared)
    print(both.model_dump_json(indent=1) if as_json else both.markdown)
    raise typer.Exit(
        options.EXIT_CODES[both.before.verdict if both.before.verdict == "untestable" else both.after.verdict]
    )
