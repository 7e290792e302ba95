"""`vrepro import`: a pasted command or bug report becomes a scenario."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from vrepro.cli.input_file import opened
from vrepro.cli.options import RecipesOf

Variables = Annotated[
    list[str] | None,
    typer.Option("--var", metavar="NAME=VALUE", help="A variable that a script leaves open."),
]
Pick = Annotated[int | None, typer.Option(min=1, metavar="N", help="Which of several servers, from 1.")]


def import_paste(
    file: Annotated[
        str,
        typer.Argument(
            metavar="FILE", help="A command, script, bug report or recipe; '-' is standard input."
        ),
    ],
    mini: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Add a profile for a CPU, on this miniature: auto, glm, ..."),
    ] = None,
    variables: Variables = None,
    pick: Pick = None,
    build: RecipesOf = None,
) -> None:
    """Turn a pasted command into a scenario, on standard output. Nothing in it is run."""
    from vrepro import importer
    from vrepro.builds.cache import Cache
    from vrepro.importer.known import known_from_cache, known_of
    from vrepro.importer.miniature import mini_profile_notes
    from vrepro.importer.profiles import with_miniature
    from vrepro.importer.recipe_scenarios import PREFIX, named_recipe
    from vrepro.scenario import dump_yaml

    if file.startswith(PREFIX):
        sys.stdout.buffer.write(dump_yaml(named_recipe(file, build)).encode())
        return
    with opened(file) as source:
        data = source.read(importer.MAX_BYTES + 1)
    with Cache(lambda text: print(text, file=sys.stderr)) as cache:
        known = (lambda _: known_of(build, cache)) if build else known_from_cache
        given = importer.parse_variables(variables or ())
        imported = importer.import_paste(data, importer.Choices(given, pick, Path(file).name, known=known))
    scenario = with_miniature(imported.scenario, imported.machine, mini) if mini else imported.scenario
    for note in [*imported.notes, *(mini_profile_notes(scenario) if mini else ())]:
        print(f"note: {note}", file=sys.stderr)
    sys.stdout.buffer.write(dump_yaml(scenario).encode())  # a scenario is UTF-8 in any locale
