"""Why each run was made: the night, gate or search that it is part of."""

from collections import defaultdict
from typing import NamedTuple

from vrepro.report.documents import Documents
from vrepro.report.site.overview import status_of


class Origin(NamedTuple):
    label: str
    page: str
    """The name of its page among the searches."""
    has_regressed: bool = False
    """The run passed, but its sweep found a metric worse."""


def origins_of_runs(documents: Documents) -> dict[str, list[Origin]]:
    """A search may reuse the runs of a night or of another search, so a run can have several."""
    found: dict[str, list[Origin]] = defaultdict(list)

    def note(runs: list[str], origin: Origin) -> None:
        for run in dict.fromkeys(runs):
            found[run].append(origin)

    for name, sweep in documents.sweeps.items():
        label = "gate, the change" if sweep.purpose == "gate" else sweep.purpose
        for cell in sweep.cells:
            note(cell.runs, Origin(label, name, status_of(sweep, cell) == "regressed"))
            note(cell.against.runs if cell.against else [], Origin("gate, the base", name))
    for name, triage in documents.triages.items():
        note([run.id for run in triage.runs], Origin("triage", name))
    for name, answer in documents.bisects.items():
        note([run.id for run in answer.runs], Origin("bisect", name))
    for name, table in documents.matrices.items():
        note([run for cell in table.cells for run in cell.runs], Origin("matrix", name))
    return dict(found)
