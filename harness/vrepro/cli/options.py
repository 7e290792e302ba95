"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

DEFAULT_RESULTS = Path("results")

ScenarioArgument = Annotated[str, typer.Argument(metavar="SCENARIO", help="A scenario's name, or its file.")]
RunArgument = Annotated[
    str, typer.Argument(metavar="RUN", help="A run's id or folder, a scenario (its last run), or 'latest'.")
]
Build = Annotated[str | None, typer.Option(metavar="SPEC", help="A release, 'current', PATH or REPO@REV.")]
Profile = Annotated[
    str | None, typer.Option(metavar="NAME", help="By default the largest that can run here.")
]
Backend = Annotated[str | None, typer.Option(metavar="NAME", help="'bundled' or 'upstream'.")]
Patches = Annotated[list[Path] | None, typer.Option("--patch", help="Apply to a copy of the build.")]
Aiter = Annotated[
    str | None, typer.Option(metavar="REV", help="Use this revision of AITER; 'pinned' is the build's pin.")
]
AiterRepo = Annotated[str | None, typer.Option(metavar="REPO", help="A path or URL, for AITER's revisions.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key: flags.block-size=64.")
]
Address = Annotated[
    str | None,
    typer.Option(envvar="RAY_ADDRESS", metavar="URL", help="A Ray cluster. By default, embedded Ray."),
]
Results = Annotated[
    Path, typer.Option(envvar="VREPRO_RESULTS", metavar="DIR", help="Where results are stored.")
]
Json = Annotated[
    bool, typer.Option("--json", help="Print one JSON document; progress goes to standard error.")
]
