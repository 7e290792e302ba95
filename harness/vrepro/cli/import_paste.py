"""`vrepro import`: a pasted command or bug report becomes a scenario."""

import sys
from typing import Annotated

import typer

from vrepro.cli.input_file import opened


def import_paste(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="A command, script or bug report; '-' is standard input.")
    ],
    mini: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Add a profile for a CPU, on this miniature: glm, llama, ..."),
    ] = None,
) -> None:
    """Turn a pasted command into a scenario, on standard output. Nothing in it is run."""
    from vrepro.scenario import dump_yaml, paste
    from vrepro.scenario.paste.miniature import with_mini_profile

    with opened(file) as source:
        data = source.read(paste.MAX_BYTES + 1)
    imported = paste.import_paste(data)
    scenario = with_mini_profile(imported.scenario, mini) if mini else imported.scenario
    for note in imported.notes:
        print(f"note: {note}", file=sys.stderr)
    sys.stdout.buffer.write(dump_yaml(scenario).encode())  # a scenario is UTF-8 in any locale
