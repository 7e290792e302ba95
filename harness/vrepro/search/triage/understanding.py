"""What was understood of a report, and from where: the answer of `--until read`."""

import json
from datetime import UTC, datetime
from typing import Any

from vrepro.options import Options
from vrepro.scenario import dump_yaml
from vrepro.search.triage.reading import Report
from vrepro.search.triage.result import Triage, Understood, WorkaroundRun
from vrepro.search.triage.workarounds import distinct_workarounds


def understood(report: Report) -> list[Understood]:
    def shown(value: Any) -> str:
        return "on" if value is True else value if isinstance(value, str) else json.dumps(value)

    return [
        Understood(name=name, value=shown(value), source=str(report.sources[name]))
        for name, value in report.settings.items()
    ]


def as_reported(report: Report, options: Options) -> dict[str, Any]:
    """The scenario for real hardware."""
    if report.scenario.get("build") and not options.get("build"):
        return report.scenario
    return report.scenario | {"build": report.builds.likeliest[0]}


def only_read(report: Report, options: Options) -> Triage:
    why = report.builds.why(report.machine, is_described=True)
    return Triage(
        name=report.scenario["name"],
        started=datetime.now(UTC),
        outcome="not_run",
        summary="The report was read, and nothing was run.",
        reported=report.reported,
        build=report.builds.first,
        scenario_text=dump_yaml(as_reported(report, options)),
        understood=understood(report),
        workarounds=[
            WorkaroundRun(change=change, outcome="not_run") for change in distinct_workarounds(report)
        ],
        notes=[*report.notes, *filter(None, [why])],
    )
