"""`run` and `compare`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Unpack

from pydantic import Field

from vrepro.api.common import ScenarioLike, announce, checked, file_of, open_runner, say
from vrepro.cluster.cluster import Cluster
from vrepro.errors import InputError
from vrepro.options import Options
from vrepro.records import FaultLocation, Record, Result
from vrepro.report.comparison import comparison_markdown, differences
from vrepro.report.live import LiveProgress
from vrepro.report.terminal import headline
from vrepro.runs import Plan, fault_rerun, plan_run
from vrepro.runs.comparison import plan_comparison


class Comparison(Record):
    before: Result
    after: Result
    differences: dict[str, tuple[Any, Any]]
    """Versions, flags, variables and backends, each with its value before and after."""
    markdown: str


def deciding_run(runs: Sequence[Result]) -> Result:
    """One failure fails them all."""
    return min(runs, key=lambda result: ("fail", "untestable", "pass").index(result.verdict))


def locate(cluster: Cluster, folder: Path, result: Result, plan: Plan, progress: bool) -> FaultLocation:
    say(progress, f"{result.scenario}: rerunning the memory fault once, with serialized launches")
    with LiveProgress(quiet=not progress) as live:
        return fault_rerun.locate_fault(cluster, folder, result, plan, live)


@checked
def run(
    scenario: ScenarioLike,
    *,
    repeat: Annotated[int, Field(ge=1, le=10_000)] = 1,
    locate_fault: bool = False,
    on_result: Callable[[Result], object] | None = None,
    progress: bool = False,
    **options: Unpack[Options],
) -> Result:
    """Runs one scenario. Of several repeats it returns the worst; `on_result` is called with each."""
    file, results = file_of(scenario, options.get("build")), []
    with open_runner(options) as runner:
        plan = plan_run(file, runner.cluster, **options)
        for number in range(1, repeat + 1):
            announce(progress, plan, f"[{number}/{repeat}] " if repeat > 1 else "")
            with LiveProgress(quiet=not progress) as live:
                results.append(result := runner.run(plan, live))
            if locate_fault and result.has_fault_on_real_gpus:
                locate(runner.cluster, runner.store / result.id, result, plan, progress)
                locate_fault = False  # One rerun serves all repeats.
            if on_result:
                on_result(result)
    return deciding_run(results)


@checked
def compare(
    scenario: ScenarioLike,
    *,
    before: str | None = None,
    after: str | None = None,
    progress: bool = False,
    **options: Unpack[Options],
) -> Comparison:
    """Runs two builds, by default those of the scenario's `history`. `patches` apply to the second."""
    if options.get("build"):
        raise InputError("compare runs two builds; give 'before' and 'after' in place of 'build'")
    file, results = file_of(scenario, before), []
    name = str(scenario if isinstance(scenario, str | Path) else file.document["name"])
    with open_runner(options) as runner:
        sides = plan_comparison(name, file, runner.cluster, before, after, options)
        for label, side in zip(("before", "after"), sides, strict=True):
            announce(progress, side.plan, f"[{label}] ")
            with LiveProgress(quiet=not progress) as live:
                results.append(runner.run(side.plan, live))
            say(progress, headline(results[-1]).plain)
    old, new = results
    markdown = comparison_markdown(old, new, [side.command for side in sides])
    return Comparison(before=old, after=new, differences=differences(old, new), markdown=markdown)
