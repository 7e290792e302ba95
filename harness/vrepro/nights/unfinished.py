"""What can be said of a night that has left no summary: it is under way, was killed, or is damaged."""

import contextlib
from datetime import datetime
from pathlib import Path

from vrepro.errors import InputError
from vrepro.judge.failures import failures_of
from vrepro.nights.summary import Sweep, remark_on, tested
from vrepro.records import Result, hardware_in
from vrepro.store.folders import JOURNAL_FILE, read_records, read_result


def unfinished_sweep(folder: Path, started: datetime) -> Sweep:
    store, lines = folder.parent.parent, read_records(folder / JOURNAL_FILE)
    tries: dict[str, list[Result]] = {}
    for line in lines:
        with contextlib.suppress(InputError, KeyError, TypeError):
            result = read_result(store / line["run"])
            tries.setdefault(line["key"], []).append(result)
    failures = {
        (key, one.signature): remark_on(result, one)
        for key, results in tries.items()
        for result in results
        for one in failures_of(result)
    }
    cells = [
        tested(runs, asked=runs[-1].night and runs[-1].night.build, dry=runs[-1].is_dry)
        for runs in tries.values()
    ]
    return Sweep(
        id=folder.name,
        started=started,
        seconds=0,
        outcome="untested",
        builds={cell.asked or cell.build: cell.asked or cell.build for cell in cells},
        cells=cells,
        unfinished=list(failures.values()),
        hardware=hardware_in(run for runs in tries.values() for run in runs),
    )
