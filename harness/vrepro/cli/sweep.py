"""`vrepro sweep`."""

import sys
from pathlib import Path
from typing import Annotated, Unpack

import typer

import vrepro
from vrepro.cli import options
from vrepro.errors import ExitCode
from vrepro.options import Options

EXIT_CODES = {"no_worse": ExitCode.PASSED, "worse": ExitCode.FAILED, "untested": ExitCode.UNTESTABLE}


@options.with_run_options(build=None, backend=None)
def sweep(
    scenarios: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SCENARIO]...",
            help="Names, files or folders. By default, all that `list` shows except the tag 'models'.",
            autocompletion=options.scenario_names,
        ),
    ] = None,
    tags: Annotated[
        list[str] | None,
        typer.Option("--tag", metavar="TAG", help="Only scenarios with this tag. May be repeated."),
    ] = None,
    builds: Annotated[
        list[str] | None,
        typer.Option("--build", metavar="SPEC", help="As for `run`, or 'latest'. May be repeated."),
    ] = None,
    against: Annotated[
        str | None,
        typer.Option(metavar="SPEC", help="A gate: compare with this build, and not with earlier nights."),
    ] = None,
    backends: Annotated[
        list[str] | None,
        typer.Option(
            "--backend",
            metavar="NAME",
            help="May be repeated. By default, a bundled scenario runs under both.",
        ),
    ] = None,
    known: options.Known = None,
    retries: Annotated[
        int,
        typer.Option(min=0, max=20, metavar="N", help="More runs of a new failure, or of a change in speed."),
    ] = 1,
    bisect: Annotated[bool, typer.Option("--bisect", help="Find the culprit of each change.")] = False,
    repo: Annotated[
        str | None, typer.Option("--repo", metavar="REPO", help="Where --bisect finds commits.")
    ] = None,
    max_time: Annotated[
        str | None, typer.Option(metavar="TIME", help="Stop every run after this time, such as 8h.")
    ] = None,
    parallel: options.Parallel = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Do not resume a sweep that was killed.")] = False,
    webhook: Annotated[
        str | None,
        typer.Option(envvar="VREPRO_WEBHOOK", metavar="URL", help="Post here when something has changed."),
    ] = None,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write JUnit XML here.")] = None,
    as_json: options.Json = False,
    **shared: Unpack[Options],
) -> None:
    """Run many scenarios, and say what changed since the last sweep.

    Exits 1 for a failure or regression that is not in known-bugs.yaml, and 125 if something could not run.
    """
    from vrepro.report.gate import gate_markdown
    from vrepro.report.sweep import print_sweep
    from vrepro.report.terminal import console

    night = vrepro.sweep(
        scenarios or (),
        tags=tags or (),
        builds=builds or (),
        against=against,
        backends=backends or (),
        known=known or (),
        retries=retries,
        bisect=bisect,
        repo=repo,
        max_time=max_time,
        parallel=parallel,
        fresh=fresh,
        webhook=webhook,
        junit=junit,
        progress=True,
        **shared,
    )
    if against:
        print(gate_markdown(night), end="", file=sys.stderr if as_json else sys.stdout)
    else:
        print_sweep(console(stderr=as_json), night)
    if as_json:
        print(night.model_dump_json(indent=1))
    raise typer.Exit(EXIT_CODES[night.outcome])
