"""`vrepro matrix` and `minimize`."""

from typing import Annotated, Literal

import typer

from vrepro.cli import options
from vrepro.errors import ExitCode

_MINIMIZE_EXIT_CODES = {
    "minimal": ExitCode.PASSED,
    "not_reproduced": ExitCode.FAILED,
    "unfinished": ExitCode.UNTESTABLE,
    "untestable": ExitCode.UNTESTABLE,
}


def matrix(
    scenario: options.ScenarioArgument,
    vary: Annotated[
        list[str],
        typer.Option(metavar="KEY=A,B", help="backend, build, profile, or any key that --set takes."),
    ],
    one_at_a_time: Annotated[
        bool,
        typer.Option("--one-at-a-time", help="Start from each key's first value, and change one key a cell."),
    ] = False,
    repeat: Annotated[int, typer.Option(min=1, metavar="N", help="Runs of each cell.")] = 1,
    form: Annotated[Literal["text", "markdown"], typer.Option("--format")] = "text",
    max_time: options.MaxTime = None,
    parallel: options.Parallel = None,
    build: options.Build = None,
    profile: options.Profile = None,
    backend: options.Backend = None,
    patches: options.Patches = None,
    settings: options.Settings = None,
    hf_config: options.HfConfig = None,
    address: options.Address = None,
    results: options.Results = options.DEFAULT_RESULTS,
    as_json: options.Json = False,
) -> None:
    """Run a scenario with knobs varied, and count the failures of each setting. At most 256 cells.

    Exits 1 if any run failed, else 125 if a cell could not be tested.
    """
    from vrepro.cli.running import announce, seconds_of
    from vrepro.cluster.cluster import Cluster
    from vrepro.report.matrix import matrix_markdown, print_matrix
    from vrepro.report.progress import SearchProgress
    from vrepro.report.terminal import console
    from vrepro.runs import Runner
    from vrepro.scenario import load_scenario
    from vrepro.search.driver import Budget, default_width
    from vrepro.search.matrix.cells import cell_values, parse_axes, plan_cells
    from vrepro.search.matrix.sampling import run_matrix

    axes, budget = parse_axes(vary), Budget(seconds=seconds_of(max_time))
    cells, file = cell_values(axes, one_at_a_time=one_at_a_time, repeat=repeat), load_scenario(scenario)
    with Cluster(address) as cluster, SearchProgress() as progress:
        plans = plan_cells(
            file,
            cluster,
            axes,
            cells,
            profile=profile,
            backend=backend,
            build=build,
            patches=patches or (),
            settings=options.all_settings(settings, hf_config),
        )
        announce(plans[cells[0]], f"[{len(cells)} cells × {repeat}] ")
        width = parallel or default_width(cluster, plans[cells[0]])
        table = run_matrix(
            list(axes),
            plans,
            Runner(cluster, results),
            repeat=repeat,
            width=width,
            budget=budget,
            watcher=progress,
        )
    if form == "text" or as_json:
        print_matrix(console(stderr=as_json), table)
    if as_json or form == "markdown":
        print(table.model_dump_json(indent=1) if as_json else matrix_markdown(table))
    if any(cell.failed for cell in table.cells):
        raise typer.Exit(ExitCode.FAILED)
    raise typer.Exit(ExitCode.PASSED if all(cell.tested for cell in table.cells) else ExitCode.UNTESTABLE)


def minimize(
    scenario: options.ScenarioArgument,
    tries: Annotated[
        int, typer.Option(min=1, metavar="N", help="Give up if it passes this often at first.")
    ] = 8,
    max_runs: options.MaxRuns = 200,
    max_time: options.MaxTime = None,
    parallel: options.Parallel = None,
    build: options.Build = None,
    profile: options.Profile = None,
    backend: options.SearchBackend = None,
    patches: options.Patches = None,
    settings: options.Settings = None,
    hf_config: options.HfConfig = None,
    address: options.Address = None,
    results: options.Results = options.DEFAULT_RESULTS,
    as_json: options.Json = False,
) -> None:
    """Shrink a failing scenario, and print the smallest that fails in the same way.

    After a kill, the same command goes on. Exits 1 if it does not fail, and 125 if the budget ran out.
    """
    import sys

    from vrepro.cli.running import announce, seconds_of
    from vrepro.cluster.cluster import Cluster
    from vrepro.report.minimize import findings, minimized_yaml
    from vrepro.report.progress import SearchProgress
    from vrepro.runs import Plan, Runner, plan_run
    from vrepro.scenario import load_scenario
    from vrepro.search.backends import also_tries_upstream
    from vrepro.search.driver import Budget, default_width
    from vrepro.search.minimize.reduction import Reduction, run_minimize
    from vrepro.text import printable

    file, budget = load_scenario(scenario), Budget(max_runs, seconds_of(max_time))
    with Cluster(address) as cluster:

        def under(backend: str | None) -> Plan:
            return plan_run(
                file,
                cluster,
                profile=profile,
                backend=backend,
                build=build,
                patches=patches or (),
                settings=options.all_settings(settings, hf_config),
            )

        plan = under(backend)
        upstream = (
            under("upstream")
            if also_tries_upstream(plan, backend, options.all_settings(settings, hf_config))
            else None
        )
        announce(plan)
        reduction, width = Reduction(plan, tries, upstream), parallel or default_width(cluster, plan)
        with SearchProgress(reduction.describe) as progress:
            answer = run_minimize(
                reduction, Runner(cluster, results), width=width, budget=budget, watcher=progress
            )
    if as_json or not (answer.scenario and sys.stdout.isatty()):
        print(printable("\n".join(findings(answer))), file=sys.stderr)
    if as_json:
        print(answer.model_dump_json(indent=1))
    elif answer.scenario:
        sys.stdout.buffer.write(minimized_yaml(answer).encode())  # a scenario is UTF-8 in any locale
    raise typer.Exit(_MINIMIZE_EXIT_CODES[answer.outcome])
