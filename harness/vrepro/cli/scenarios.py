"""`vrepro list`, `check` and `schema`."""

from typing import Annotated

import typer

from vrepro.cli import options


def list_scenarios(as_json: options.Json = False) -> None:
    """List the shipped scenarios, and those in ./scenarios."""
    import json
    import sys

    from vrepro.errors import InputError
    from vrepro.paths import known_paths
    from vrepro.scenario import load_scenario
    from vrepro.text import printable

    rows = []
    for name, path in known_paths().items():
        try:
            file = load_scenario(str(path))
        except InputError as error:
            print(f"vrepro: skipped {printable(str(error).splitlines()[0])}", file=sys.stderr)
            continue
        scenario = file.resolve()
        about = {"about": scenario.about, "tags": scenario.tags}
        rows.append({"name": name, "profiles": file.profiles, **about, "path": str(path)})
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
    as_json: options.Json = False,
) -> None:
    """Check every profile of a scenario, and run nothing."""
    import json

    from vrepro.scenario import dump_yaml, load_scenario
    from vrepro.scenario.files import gather_inputs
    from vrepro.scenario.load import FULL
    from vrepro.scenario.secrets import split_secrets

    file = load_scenario(scenario)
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
