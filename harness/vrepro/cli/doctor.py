"""`vrepro doctor`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vrepro.cli import options
from vrepro.errors import ExitCode, InputError
from vrepro.options import Options

if TYPE_CHECKING:
    from vrepro.cluster.cluster import Cluster
    from vrepro.node.health.checks import HealthCheck
    from vrepro.node.health.doctor import NodeReport
    from vrepro.runs.full_doctor import Stage

_STYLES = {"ok": "green", "skipped": "dim", "warning": "yellow", "error": "bold red"}
_REPORT_FILE = Path("vrepro-doctor.json")


def doctor(
    scenario: Annotated[
        str | None, typer.Argument(metavar="[SCENARIO]", help="Also check its model, flags and variables.")
    ] = None,
    profile: options.Profile = None,
    address: options.Address = None,
    full: Annotated[
        bool, typer.Option("--full", help="Also run torch, each GPU, AITER, our kernels and a miniature.")
    ] = False,
    only: Annotated[
        list[str] | None, typer.Option(metavar="STAGE", help="Run only this stage of --full.")
    ] = None,
    output: Annotated[
        Path, typer.Option(metavar="FILE", help="Where --full writes its report.")
    ] = _REPORT_FILE,
    build: options.Build = None,
    aiter: options.Aiter = None,
    settings: options.Settings = None,
    as_json: options.Json = False,
) -> None:
    """Check this machine, or every node of a cluster. Exits 1 if something would break a run.

    With --build and no stages, it also lists what of that build the described GPU cannot serve.
    """
    import json

    from rich.text import Text

    from vrepro.builds.cache import Cache
    from vrepro.builds.spec import Image, parse_spec
    from vrepro.cluster.cluster import Cluster
    from vrepro.importer.recipe_scenarios import find_scenario
    from vrepro.node.health.build_scan import findings_of, scan_build
    from vrepro.redaction import redact
    from vrepro.report.terminal import console
    from vrepro.runs import plan_run
    from vrepro.runs.doctor import examine_nodes
    from vrepro.runs.full_doctor import stages_named
    from vrepro.scenario import parse_scenario
    from vrepro.text import printable

    terminal = console(stderr=as_json)

    def show(finding: "HealthCheck", node: str = "") -> None:
        level = (f"  {finding.level:<8}", _STYLES[finding.level])
        terminal.print(Text.assemble(level, printable(f"{finding.check:<16} {node}{finding.says}")))
        if finding.fix:
            terminal.print(printable(f"{'':<27}fix: {finding.fix}"), style="dim")

    stages = stages_named(only or ()) if full or only else []
    given = Options(build=build, aiter=aiter, settings=settings or ())
    file = (
        find_scenario(scenario, build) if scenario else parse_scenario("{name: doctor, steps: [{idle: 0}]}")
    )
    with Cluster(address) as cluster:
        planned = plan_run(file, cluster, **given | {"profile": profile}).scenario
        nodes = examine_nodes(cluster, planned)
        for node in nodes:
            terminal.print(printable(node.node), style="bold")
            for finding in node.findings:
                show(finding)
        if stages:
            _run_stages(stages, cluster, nodes, given, output, show)
            terminal.print(printable(f"Attach {output} to a report. Secrets in it are masked."))
    findings, gaps = [finding for node in nodes for finding in node.findings], None
    if build and planned.build and not stages and not isinstance(parse_spec(planned.build), Image):
        terminal.print(printable(f"vLLM {redact(planned.build)}, on a described GPU"), style="bold")
        with Cache(lambda detail: terminal.print(printable(f"  {detail}"), style="dim")) as cache:
            gaps = scan_build(planned.build, cache)
        for finding in findings_of(gaps):
            findings.append(finding)
            show(finding)
    is_well = all(finding.level != "error" for finding in findings)
    if as_json:
        document = {"ok": is_well, "nodes": [node.model_dump() for node in nodes]}
        print(json.dumps(document | ({"build": gaps} if gaps else {}), indent=1))
    raise typer.Exit(ExitCode.PASSED if is_well else ExitCode.FAILED)


def _run_stages(
    stages: Sequence["Stage"],
    cluster: "Cluster",
    reports: list["NodeReport"],
    given: Options,
    output: Path,
    show: Callable[["HealthCheck", str], None],
) -> None:
    """Adds to the findings. The file is written after every stage, as the next may hang the node."""
    import contextlib
    import tempfile
    import threading
    from concurrent.futures import ThreadPoolExecutor

    from vrepro.cluster.nodes import Node
    from vrepro.report.doctor import report_text
    from vrepro.report.live import LiveProgress
    from vrepro.runs.full_doctor import StageReport, run_stages

    done: dict[str, list[StageReport]] = {report.node: [] for report in reports}
    lock, cancel = threading.Lock(), threading.Event()

    def write() -> None:
        try:
            output.write_text(report_text(reports, done))
        except OSError as error:
            raise InputError(f"cannot write {output}: {error.strerror}; name another --output") from error

    def examine(node: Node) -> None:
        report = next((one for one in reports if cluster.is_embedded or one.node == node.name), None)
        if not report:  # It joined the cluster just now.
            return
        is_alone = len(reports) == 1
        with LiveProgress() if is_alone else contextlib.nullcontext(lambda *_: None) as progress:
            for stage in run_stages(stages, cluster, node, Path(store), progress, cancel, **given):
                with lock:
                    report.findings.append(stage.finding)
                    done[report.node].append(stage)
                    show(stage.finding, "" if is_alone else f"{node.name}: ")
                    write()

    write()
    with tempfile.TemporaryDirectory() as store, ThreadPoolExecutor(len(reports)) as pool:
        try:
            list(pool.map(examine, cluster.workers()))
        finally:
            cancel.set()
