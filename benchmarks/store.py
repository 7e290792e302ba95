"""`vrepro history` and `report` over many stored runs: copies of one run, as nights of 25 scenarios."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

from vrepro.nights.summary import SWEEP_FILE, Sweep, Tested
from vrepro.records import Night
from vrepro.store.folders import RESULT_FILE, read_result

VREPRO = str(Path(sys.executable).with_name("vrepro"))
SCENARIOS = 25


def fill(store: Path, sample: Path, runs: int) -> None:
    result = read_result(sample)
    others = {file.name: file.read_bytes() for file in sample.glob("*.*") if file.name != RESULT_FILE}
    for day in range(runs // SCENARIOS):
        started, cells = result.started + timedelta(days=day), []
        night = Night(sweep=f"sweep-{started:%Y%m%d}", build="latest")
        for name in (f"scenario-{number}" for number in range(SCENARIOS)):
            folder = store / f"{started:%Y%m%d-%H%M%S}-{name}-000000"
            folder.mkdir()
            copy = result.model_copy(
                update={"id": folder.name, "scenario": name, "started": started, "night": night}
            )
            for file, data in {**others, RESULT_FILE: copy.model_dump_json(indent=1).encode()}.items():
                (folder / file).write_bytes(data)
            cells.append(
                Tested(scenario=name, profile="mini", backend="bundled", build="1", runs=[copy.id], seconds=1)
            )
        sweep = Sweep(id=night.sweep, started=started, seconds=1, outcome="no_worse", builds={}, cells=cells)
        (store / "searches" / night.sweep).mkdir(parents=True)
        (store / "searches" / night.sweep / SWEEP_FILE).write_text(sweep.model_dump_json())


def timed(store: Path, *words: str) -> float:
    started = time.monotonic()
    subprocess.run([VREPRO, *words, "--results", store], check=True, stdout=subprocess.DEVNULL)
    return round(time.monotonic() - started, 2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the folder of a stored run, such as one of glm-boot")
    for count in (1000, 10_000):
        with tempfile.TemporaryDirectory() as name:
            fill(store := Path(name), parser.parse_args().run, count)
            row = {
                "runs": count,
                "first_report": timed(store, "report"),
                "next_report": timed(store, "report"),
            }
            row["history"] = timed(store, "history", "scenario-3")
            (store / "index.sqlite").unlink()
            print(json.dumps(row | {"history_with_no_index": timed(store, "history")}), flush=True)
