"""Arguments and options that several commands share."""

import functools
import inspect
import os
from collections.abc import Callable
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any

import typer

from vrepro.errors import ExitCode

DEFAULT_RESULTS = Path("results")


def scenario_names(incomplete: str) -> list[str]:
    from vrepro.paths import known_paths

    files = (str(path) for path in Path(incomplete + "_").parent.glob("*.y*ml"))
    return [*known_paths(), *files]


def run_ids() -> list[str]:
    store = Path(os.environ.get("VREPRO_RESULTS") or DEFAULT_RESULTS)
    return ["latest", *sorted(folder.name for folder in store.glob("[0-9]*"))[-50:]]


ScenarioArgument = Annotated[
    str,
    typer.Argument(
        metavar="SCENARIO",
        help="A scenario's name or file, or recipe:ORG/NAME[@GPU].",
        autocompletion=scenario_names,
    ),
]
RunArgument = Annotated[
    str,
    typer.Argument(
        metavar="RUN",
        help="A run's id or folder, a scenario (its last run), or 'latest'.",
        autocompletion=run_ids,
    ),
]
Build = Annotated[
    str | None, typer.Option(metavar="SPEC", help="A release, 'current', PATH, REPO@REV or image:NAME.")
]
RecipesOf = Annotated[
    str | None, typer.Option("--build", metavar="SPEC", help="The build whose recipes and flags are read.")
]
Profile = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="Such as full, mini or dry. By default, the largest that can run here.",
        autocompletion=lambda: ["full", "mini", "mini-gpu", "dry", "dry-compile"],
    ),
]
Backend = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="'bundled' or 'upstream'.", autocompletion=lambda: ["bundled", "upstream"]
    ),
]
SearchBackend = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="'bundled' or 'upstream'. By default the scenario's, then upstream if bundled shows nothing.",
        autocompletion=lambda: ["bundled", "upstream"],
    ),
]
Patches = Annotated[
    list[Path] | None, typer.Option("--patch", metavar="FILE", help="Apply to a copy of the build.")
]
Aiter = Annotated[
    str | None, typer.Option(metavar="REV", help="Use this revision of AITER; 'pinned' is the build's pin.")
]
AiterRepo = Annotated[str | None, typer.Option(metavar="REPO", help="A path or URL, for AITER's revisions.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key: flags.block-size=64.")
]
HfConfig = Annotated[
    str | None,
    typer.Option(
        metavar="FOLDER", help="A folder or Hub name with the config, or a folder of ORG--NAME folders."
    ),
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
MaxRuns = Annotated[int, typer.Option(min=1, metavar="N", help="The most runs, also over resumptions.")]
MaxTime = Annotated[
    str | None, typer.Option(metavar="TIME", help="Start no run after this time, such as 8h.")
]
Known = Annotated[
    list[Path] | None, typer.Option(metavar="FILE", help="Known bugs. By default ./known-bugs.yaml.")
]
Parallel = Annotated[
    int | None,
    typer.Option(
        min=1, max=64, metavar="N", help="Runs at once. By default, as many as GPUs, cores and memory allow."
    ),
]
Fresh = Annotated[bool, typer.Option("--fresh", help="Count no result from before this search.")]

EXIT_CODES = {"pass": ExitCode.PASSED, "fail": ExitCode.FAILED, "untestable": ExitCode.UNTESTABLE}
# The command line's form of each key of `vrepro.Options`.
_RUN_OPTIONS: dict[str, Any] = {
    "build": Build,
    "profile": Profile,
    "backend": Backend,
    "patches": Patches,
    "aiter": Aiter,
    "aiter_repo": AiterRepo,
    "settings": Settings,
    "hf_config": HfConfig,
    "address": Address,
    "results": Results,
}


def with_run_options(**changed: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command those options in its `**options`. `changed` holds other forms, or None to drop one."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def without_unset(**given: Any) -> None:
            command(
                **{key: value for key, value in given.items() if value is not None or key not in _RUN_OPTIONS}
            )

        *own, _ = inspect.signature(command).parameters.values()
        shared = [
            Parameter(
                key,
                Parameter.KEYWORD_ONLY,
                default=DEFAULT_RESULTS if key == "results" else None,
                annotation=form,
            )
            for key, form in (_RUN_OPTIONS | changed).items()
            if form
        ]
        without_unset.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
        return without_unset

    return decorate
