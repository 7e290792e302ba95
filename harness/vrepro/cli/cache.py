"""`vrepro clean`."""

from typing import Annotated

import typer

from vrepro.cli import options


def clean(
    days: Annotated[
        float, typer.Option(min=0, metavar="N", help="Keep what was used within this many days.")
    ] = 14,
    everything: Annotated[bool, typer.Option("--all", help="Remove all that no run is using.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    as_json: options.Json = False,
) -> None:
    """Prune this machine's cache of builds. Results are never touched."""
    import json

    from vrepro.builds.cache import prune
    from vrepro.paths import cache_root

    entries = list(prune(0 if everything else days, dry_run=dry_run))
    gone = [entry for entry in entries if not entry.in_use]
    freed = sum(entry.size for entry in gone)
    if as_json:
        in_use = [str(entry.path) for entry in entries if entry.in_use]
        print(json.dumps({"removed": [str(entry.path) for entry in gone], "in_use": in_use, "bytes": freed}))
        return
    verb = "would remove" if dry_run else "removed"
    for entry in entries:
        print(f"{'kept, in use:' if entry.in_use else verb} {entry.path.relative_to(cache_root())}")
    print(f"{verb} {freed / 1e6:,.0f} MB from {cache_root()}")
    if not everything:
        print(f"kept what was used in the last {days:g} days; --all removes that too")
