"""`vrepro compare`."""

from pathlib import Path
from typing import Annotated

import typer

from vrepro.cli import options


def compare(
    scenario: options.ScenarioArgument,
    before: Annotated[str | None, typer.Option(metavar="SPEC", help="By default `history.bad`.")] = None,
    after: Annotated[str | None, typer.Option(metavar="SPEC", help="By default `history.good`.")] = None,
    patches: Annotated[
        list[Path] | None, typer.Option("--patch", help="Apply to --after, which then defaults to --before.")
    ] = None,
    profile: options.Profile = None,
    backend: options.Backend = None,
    settings: options.Settings = None,
    hf_config: options.HfConfig = None,
    address: options.Address = None,
    results: options.Results = options.DEFAULT_RESULTS,
    as_json: options.Json = False,
) -> None:
    """Run two builds; print a pull request's before/after table.

    Exits as the run after does, or with 125 if the run before could not be tested.
    """
    import json

    from vrepro.cli.running import EXIT_CODES, announce, run_with_progress
    from vrepro.cluster.cluster import Cluster
    from vrepro.report.comparison import comparison_markdown, differences
    from vrepro.report.terminal import console, headline
    from vrepro.runs import Runner
    from vrepro.runs.comparison import plan_comparison
    from vrepro.scenario import load_scenario

    file, runs = load_scenario(scenario), []
    with Cluster(address) as cluster:
        sides = plan_comparison(
            scenario,
            file,
            cluster,
            before=before,
            after=after,
            patches=patches or (),
            profile=profile,
            backend=backend,
            settings=options.all_settings(settings, hf_config),
        )
        for label, side in zip(("before", "after"), sides, strict=True):
            announce(side.plan, f"[{label}] ")
            runs.append(run_with_progress(Runner(cluster, results), side.plan))
            console(stderr=True).print(headline(runs[-1]))
    old, new = runs
    text = comparison_markdown(old, new, [side.command for side in sides])
    if as_json:
        both = {"before": old.model_dump(mode="json"), "after": new.model_dump(mode="json")}
        text = json.dumps(both | {"differences": differences(old, new), "markdown": text}, indent=1)
    print(text)
    raise typer.Exit(EXIT_CODES["untestable" if old.verdict == "untestable" else new.verdict])
