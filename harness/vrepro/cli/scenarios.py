"""`vrepro list`, `check` and `schema`."""

from typing import Annotated

import typer

from vrepro.cli import options


def list_scenarios(
    recipes: Annotated[bool, typer.Option("--recipes", help="List vLLM's recipes for AMD instead.")] = False,
    build: options.RecipesOf = None,
    as_json: options.Json = False,
) -> None:
    """List the shipped scenarios, and those in ./scenarios."""
    import json
    import sys

    from vrepro.errors import InputError
    from vrepro.importer.recipe_scenarios import amd_recipes
    from vrepro.paths import known_paths
    from vrepro.scenario import load_scenario
    from vrepro.text import printable

    files, paths = (amd_recipes(build), {}) if recipes else ({}, known_paths())
    for name, path in paths.items():
        try:
            files[name] = load_scenario(str(path))
        except InputError as error:
            print(f"vrepro: skipped {printable(str(error).splitlines()[0])}", file=sys.stderr)
    rows = []
    for name, file in files.items():
        scenario = file.resolve()
        about = {"about": scenario.about, "tags": scenario.tags}
        rows.append({"name": name, "profiles": file.profiles, **about, "path": str(paths.get(name, name))})
    if as_json:
        print(json.dumps(rows, indent=1))
        return
    for row in rows:
        print(printable(f"{row['name']}  [{', '.join(row['profiles'])}]"))
        print(printable("    " + " ".join(str(row["about"]).split())))


def check(
    scenario: options.ScenarioArgument,
    profile: Annotated[str | None, typer.Option(metavar="NAME", help="Print this profile, resolved.")] = None,
    backend: options.Backend = None,
    settings: options.Settings = None,
    build: options.RecipesOf = None,
    as_json: options.Json = False,
) -> None:
    """Check every profile of a scenario, and run nothing."""
    import json

    from vrepro.importer.recipe_scenarios import find_scenario
    from vrepro.scenario import dump_yaml
    from vrepro.scenario.files import gather_inputs
    from vrepro.scenario.load import FULL
    from vrepro.scenario.secrets import split_secrets

    file = find_scenario(scenario, build)
    resolved = split_secrets(file.resolve(profile or FULL, settings or (), backend))[0]
    for name in file.profiles:
        gather_inputs(file.resolve(name))  # It refuses files that cannot be read.
    if as_json:
        print(json.dumps(resolved.to_document(), indent=1))
    elif profile or backend or settings:
        print(dump_yaml(resolved.to_document()), end="")
    else:
        print(f"{resolved.name} is valid; profiles: {', '.join(file.profiles)}")


def schema() -> None:
    """Print the JSON Schema of scenario files, for editors."""
    from vrepro.scenario.json_schema import json_schema

    print(json_schema(), end="")
