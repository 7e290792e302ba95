"""The summary of a run. Text from logs and scenarios is never read as markup or control codes."""

import shlex
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from vrepro.records import Result
from vrepro.report import figures
from vrepro.report.fault_location import rerun_outcome
from vrepro.text import printable

VERDICT_STYLES = {"pass": "bold green", "fail": "bold red", "untestable": "bold yellow"}
TONE_STYLES = {"good": "bold green", "bad": "bold red", "note": "bold yellow"}
_MARKS = {True: "ok", False: "MISSED", None: "unknown"}
_LABEL_WIDTH = 15
_STACK_LINES = 12


def console(*, stderr: bool = False, quiet: bool = False) -> Console:
    plain: dict[str, Any] = {"markup": False, "highlight": False, "emoji": False, "soft_wrap": True}
    return Console(stderr=stderr, quiet=quiet, force_terminal=False if quiet else None, **plain)


def print_rows(output: Console, rows: dict[str, str | None]) -> None:
    for label, value in rows.items():
        for number, line in enumerate(value.splitlines() if value else []):
            heading = f"  {label if number == 0 else '':<{_LABEL_WIDTH}}"
            output.print(Text.assemble((heading, "dim"), printable(line)))


def headline(result: Result) -> Text:
    build = str(result.build)
    setting = f"  {result.profile}, {result.backend}, vLLM {build}, {result.seconds:.0f} s"
    verdict = (result.verdict.upper(), VERDICT_STYLES[result.verdict])
    return Text.assemble(verdict, "  ", (result.scenario, "bold"), printable(setting))


def _fault_rows(result: Result, folder: Path, whole: bool) -> dict[str, str | None]:
    rows: dict[str, str | None] = {}
    if location := result.fault_location:
        rows = {
            "kernel": location.kernel,
            "Python stack": "\n".join(location.stack if whole else location.stack[-_STACK_LINES:]),
            "rerun": f"{rerun_outcome(location)}\n{folder / location.rerun}",
        }
    if result.has_fault_on_real_gpus and (not location or location.outcome == "untestable"):
        address = " --address ADDRESS" if result.ray_node else ""
        command = f"vrepro locate {shlex.quote(str(folder))}{address}"
        rows["next"] = f"`{command}` reruns it once with serialized launches, to name the kernel"
    return rows


def result_rows(result: Result, *, whole: bool) -> dict[str, str | None]:
    """What was measured and what ran. A run's page shows the same."""
    rows = {"servers": figures.servers(result)} | figures.measured(result)
    held = sum(check.passed is True for check in result.checks)
    shown = [check for check in result.checks if whole or check.passed is False]
    lines = [f"{_MARKS[check.passed]}  {figures.check_line(check)}" for check in shown]
    rows["checks"] = "\n".join([f"{held} of {len(result.checks)} hold", *lines]) if result.checks else None
    rows["ops"] = ", ".join(f"{op}={'+'.join(names)}" for op, names in result.ops.items())
    if whole:
        rows["backends"] = "\n".join(f"{role}: {name}" for role, name in result.backends.items())
        rows["steps"] = "\n".join(
            f"{step.name}: {step.verdict}, {step.seconds or 0:.1f} s" for step in result.steps
        )
        rows["versions"] = ", ".join(" ".join(pair) for pair in figures.versions(result.build).items())
        rows["Ray job"] = result.ray_job_id
    rows["no effect"] = "\n".join(f"{knob}: {why}" for knob, why in result.ignored.items())
    rows["kernels"] = "\n".join(f"{job}: {', '.join(names)}" for job, names in result.kernels.items())
    unshown = f"{len(result.deviations)}; `vrepro show {result.id}` lists them" if result.deviations else None
    rows["deviations"] = "\n".join(result.deviations) if whole else unshown
    rows["hardware"] = str(result.hardware)
    rows["not checked"] = "\n".join(result.hardware.unchecked)
    return rows


def print_summary(output: Console, result: Result, folder: Path, *, whole: bool = False) -> None:
    failure = result.failure
    rows: dict[str, str | None] = {"cause": figures.cause(result)}
    if failure and whole:
        rows["signature"] = failure.signature
    if failure:
        rows[""] = "\n".join(failure.excerpt.splitlines()[0 if whole else -8 :])
    rows |= _fault_rows(result, folder, whole) | result_rows(result, whole=whole)
    rows["other tries"] = "\n".join(
        f"{attempt.verdict} on {attempt.node}: {attempt.title or attempt.id}" for attempt in result.attempts
    )
    rows["evidence"] = str(folder)
    output.print(headline(result))
    print_rows(output, rows)


def print_columns(output: Console, table: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for number, row in enumerate(table):
        line = "  ".join(text.ljust(width) for text, width in zip(row, widths, strict=True))
        output.print(printable(line.rstrip()), style="" if number else "bold")
